import { cleanLog, shorten } from "../base/text.ts";
import { type ErrorBody, errorBody } from "./error.ts";
import { OUTPUT_RULES, type Rule, SSH_CLIENT_NETWORK_SIGNS, SSH_RULES } from "./rules.ts";

export const ORIGINS = ["job", "host", "ssh"] as const;
export type Origin = typeof ORIGINS[number];

/** How much of a log's end is worth reading. */
export const DIAGNOSIS_BYTES = 128 * 1024;

const RANK_PREFIX = /^(\[(rank|default)\d+\]: ?|\(\w+ pid=\d+\) )+/;
const EXCEPTION = /^(?:[a-z_]\w*\.)*[A-Z_]\w*(?:Error|Exception|Interrupt|Violation)\b(?::|$)/;
const CHAINED = /^(The above exception was the direct cause|During handling of the above exception)/;
const TRACEBACK = /^Traceback \(most recent call last\)/;
/** Exceptions that only say that something else went wrong earlier, or in another process. */
const ECHO =
  /ChildFailedError|CalledProcessError|ProcessExitedException|BrokenProcessPool|BrokenPipeError|EOFError|ConnectionResetError|_queue\.Empty|exited unexpectedly|Engine.*(failed|dead)|(root cause|stack trace|see) above|Connection (closed|reset) by peer|DistBackendError|Ray\w+Error|Failed to (load|create) (model|llama_context)/i;
const WARNING =
  /\b\w*Warning:|^\W*(WARN(ING)?|W\d{4}|INFO|I\d{4})\b|^W: |^[\d:.\-T ,]+ [WI] |\[(WARN(ING)?|INFO)\]| - (WARNING|INFO) - /;
const HARMLESS = /this is not a failure|Ignore (the )?above|if you do not have a GPU/i;
const RECOVERED =
  /retrying (without|with (a )?(smaller|batch))|fall(ing|s)? ?back to|skipping (this )?batch|reducing batch size|trying batch size/i;
const FAILURE = /error|fail|fatal|abort|unable|cannot|could not|exception|denied|killed|terminate/i;
const CRASH =
  /^(.*: line \d+: +\d+ )?(Segmentation fault|Illegal instruction|Floating point exception)|^Fatal Python error: Segm/;
const PROGRESS = /\b(epoch|step|iter(ation)?)\b\W*\d|\bloss\b\W*\d/i;

interface Finding {
  rule: Rule;
  line: string;
}

function match(line: string, rules: Rule[]): Finding | null {
  if (HARMLESS.test(line)) return null;
  const rule = rules.find(({ signs, unless }) => signs.some((sign) => sign.test(line)) && !unless?.test(line));
  return rule ? { rule, line } : null;
}

function lastMatch(lines: string[]): Finding | null {
  for (const line of lines.toReversed()) {
    const found = match(line, OUTPUT_RULES);
    if (found) return found;
  }
  return null;
}

function sshCause(lines: string[]): Finding | null {
  for (const rule of SSH_RULES) {
    const line = lines.find((line) => match(line, [rule]));
    if (line) return { rule, line };
  }
  return null;
}

/** The last Python exception that is a cause in itself: its place, and the messages of its whole chain. */
function finalException(lines: string[]): { at: number; messages: string[] } | null {
  const at = lines.findLastIndex((line) => EXCEPTION.test(line) && !ECHO.test(line) && !WARNING.test(line));
  if (at < 0) return null;
  let start = at;
  for (let above = at; above >= 0; above--) {
    if (!TRACEBACK.test(lines[above])) continue;
    // A traceback further up belongs to this exception only if no other exception stands in between.
    if (start === at && lines.slice(above, at).some((line) => EXCEPTION.test(line))) break;
    start = above;
    if (!CHAINED.test(lines[above - 1] ?? "")) break;
  }
  // Indented lines quote source code, which may well mention an error that did not happen.
  return { at, messages: lines.slice(start, at + 1).filter((line) => !/^\s/.test(line)) };
}

/** Drops everything up to the last sign that the program carried on. */
function sinceLastRecovery(lines: string[]): string[] {
  const carriedOn = (line: string): boolean => RECOVERED.test(line) || (PROGRESS.test(line) && !FAILURE.test(line));
  const at = lines.findLastIndex(carriedOn);
  // One such line after an error may be buffered output, or another rank's. More of them show life.
  const isProof = at >= 0 && (RECOVERED.test(lines[at]) || lines.slice(Math.max(0, at - 3), at).some(carriedOn));
  return isProof ? lines.slice(at + 1) : lines;
}

function outputCause(all: string[]): Finding | null {
  const lines = sinceLastRecovery(all);
  const crash = lines.findLastIndex((line) => CRASH.test(line));
  const exception = finalException(lines);
  const errors = (from: number): string[] => lines.slice(from).filter((line) => !WARNING.test(line));
  if (exception && exception.at > crash) {
    const own = lastMatch(exception.messages.slice(-1));
    const chain = exception.messages.map((line) => match(line, OUTPUT_RULES)).filter((found) => found !== null);
    // Libraries wrap the guard's refusals in errors of their own.
    const cause = chain.find(({ rule }) => rule.code === "GUARD_VIOLATION") ?? own ?? chain.at(-1);
    // After the exception come the rest of its message, and whatever failed while shutting down.
    return cause ?? lastMatch(errors(exception.at + 1)) ?? nativeCauseAbove(lines, exception.at);
  }
  const found = lastMatch(errors(crash < 0 ? 0 : Math.max(0, crash - 5)));
  if (found || crash >= 0) return found;
  // Some programs report what is fatal as a warning, such as pip's retries.
  return lastMatch(lines.slice(-12));
}

/** A vague error from a native library often has its reason in the lines that the library printed just before. */
function nativeCauseAbove(lines: string[], at: number): Finding | null {
  if (!/cuda|cudnn|cublas|nccl|gpu|device|backend/i.test(lines[at]) || /assert|illegal|same device/i.test(lines[at])) {
    return null;
  }
  const above = lines.slice(Math.max(0, at - 60), at).filter((line) => !/^\s{2,}/.test(line));
  const found = lastMatch(above);
  return found && /VRAM|MISMATCH|GPU|ARCH/.test(found.rule.code) ? found : null;
}

/** Names the final cause in a program's output, or gives null when none is known. */
export function diagnose(text: string, origin: Origin): ErrorBody | null {
  const lines = cleanLog(text.slice(-DIAGNOSIS_BYTES)).split("\n")
    .map((line) => (line.length > 2000 ? `${line.slice(0, 1000)} ${line.slice(-1000)}` : line))
    .map((line) => line.replace(RANK_PREFIX, "").trimEnd())
    .filter((line) => line);
  const found = origin === "ssh"
    ? sshCause(lines) ?? networkCause(lines) ?? outputCause(lines)
    : outputCause(lines) ?? sshCause(lines.slice(-15));
  if (!found) return null;
  const { code, message, hint } = found.rule;
  const line = shorten(found.line.trim(), 500);
  const refusal = /gpubroker guard: (refused.*?\(policy key: \w+\))/.exec(found.line)?.[1];
  const missing = /No module named '?([\w.]+)/.exec(found.line)?.[1];
  const specific = refusal ? `The guard ${refusal}.` : missing && `The job's interpreter has no module ${missing}.`;
  return errorBody(code, specific || message, { hint, evidence: [line] });
}

function networkCause(lines: string[]): Finding | null {
  const line = lines.find((line) =>
    SSH_CLIENT_NETWORK_SIGNS.test(line) && !/^(Control ?socket|mux_client)/i.test(line)
  );
  return line ? { rule: SSH_RULES.at(-1)!, line } : null;
}

/** The error for a cause that is known from something other than text, such as an exit status. */
export function knownCause(code: Rule["code"], evidence: string[]): ErrorBody {
  const { message, hint } = [...OUTPUT_RULES, ...SSH_RULES].find((rule) => rule.code === code)!;
  return errorBody(code, message, { hint, evidence });
}
