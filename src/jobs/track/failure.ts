import { constants } from "node:os";
import { isWithin } from "../../base/paths.ts";
import { cleanLog, formatBytes, shorten } from "../../base/text.ts";
import { containerRefusal } from "../../errors/container.ts";
import { diagnoseText, knownCause } from "../../errors/diagnose.ts";
import { type ErrorBody, errorBody } from "../../errors/error.ts";
import type { RunOutcome, RunStart } from "../../nodes/runners/run.ts";
import type { Placement } from "../attempt.ts";
import type { LogEvidence, LogSearch } from "./read_evidence.ts";

export interface Evidence extends LogEvidence {
  outcome: RunOutcome;
  started: RunStart | null;
  logSize: number;
  /** The job's code came from a checkout on another machine. */
  isUploaded?: boolean;
  placement: Pick<Placement, "tree" | "writable" | "leftBehind" | "sharedGpu">;
}

/** Tracebacks name the working folder. Whoever reads them wants the project's own file. */
export function withProjectPaths(log: string, tree: string | undefined): string {
  return tree ? log.replaceAll(`${tree}/`, "") : log;
}

/** The signal that a run died of, or 0. A shell passes on its command's as an exit code above 128. */
export function signalOf({ signal, exit_code }: RunOutcome): number {
  return signal ?? (exit_code !== null && exit_code > 128 && exit_code < 160 ? exit_code - 128 : 0);
}

function signalName(number: number): string {
  return Object.entries(constants.signals).find(([, value]) => value === number)?.[0] ?? `signal ${number}`;
}

/** A native library names the file of its own source in which the error arose. */
function withoutSourceFiles(line: string): string {
  return line.split(" ").filter((word) => !/\.(cc|cpp|c|h):\d/.test(word)).join(" ");
}

/** The kernel refuses native code without a word about the guard, so its refusals are known by their look. */
function kernelRefusal(lines: string[], firstError: string, { started, placement }: Evidence): ErrorBody | null {
  const denied =
    /Permission denied|File .{1,1000} cannot be opened|unable to open database file|readonly database|\bEACCES\b|errno = 13/i;
  // The audit hook answers for Python's own writes, so a plain PermissionError has another cause.
  const line = [firstError, ...lines.filter((line) => !/^\s/.test(line)).slice(-5)]
    .findLast((line) => denied.test(line) && !/PermissionError|publickey/.test(line));
  if (!line || started?.confinement !== "kernel") return null;
  const path = /(?:^|[\s'"‘(])(\/[^\s'"’):]+)/.exec(withoutSourceFiles(line))?.[1];
  if (path && placement.writable.some((root) => isWithin(path, root))) return null;
  // Native errors often name no path. The project's own last frame then shows which call it was.
  const frame = lines.findLastIndex((line) => /^\s+File "[^/<]/.test(line));
  const call = frame < 0 ? [] : [lines.slice(frame, frame + 2).map((part) => part.trim()).join(": ")];
  const what = path
    ? `a write to ${shorten(path, 300)}`
    : `a write${call.length ? ` by ${shorten(call[0], 300)}` : ""}`;
  return errorBody(
    "GUARD_VIOLATION",
    `The kernel refused ${what}, outside the working folder and the write roots (policy key: write_roots).`,
    {
      hint:
        "Write by a path in the project. If it is one, it leads to data or to a large ignored file or folder, which only " +
        "Python's own writes can replace: use another name. For a folder elsewhere, ask a human to add it to write_roots or cache_roots.",
      evidence: [...call, line].map((text) => shorten(text, 500)),
    },
  );
}

function hintForUnknown({ outcome, placement, isUploaded }: Evidence, search: LogSearch, lastWords: string): string {
  if (signalOf(outcome) === 9) {
    return "Someone killed it, or the host ran out of RAM. Check `dmesg` on the host, then retry.";
  }
  if (signalOf(outcome) === 15) return "It was ended from outside. Retry it. With max_restarts it goes on by itself.";
  const lacksFile = /No such file|FileNotFound/.test(lastWords);
  if (lacksFile && isUploaded) {
    const stayed = placement.leftBehind.length ? `, without: ${placement.leftBehind.join(", ")}` : "";
    return `Only the checkout's code was sent${stayed}. Have data put in the server's data_roots, ` +
      "or pass the id of the job that made it in inputs.";
  }
  if (lacksFile && placement.leftBehind.length) {
    return `This host has only a copy of the project, without: ${placement.leftBehind.join(", ")}. ` +
      "List data in data_roots, or pass the id of the job that made it in inputs.";
  }
  if (search.coveredBytes) {
    return `Only the start and the last ${
      formatBytes(search.coveredBytes)
    } of the log could be searched for the cause. ` +
      "`gpubroker diagnose FILE` searches all of a log that has come home.";
  }
  return "Read log_tail, or more with read_job_log. Correct the code, then retry, which runs the current code.";
}

/** Why a run that ended by itself failed. */
export function failureOf(evidence: Evidence): ErrorBody {
  const { outcome, placement } = evidence;
  if (outcome.oom_killer_ran) {
    return knownCause("HOST_OUT_OF_MEMORY", ["SIGKILL, and the kernel's out-of-memory killer ran"]);
  }
  const inProject = (text: string): string => withProjectPaths(text, placement.tree);
  const lines = inProject(cleanLog(evidence.log)).split("\n").filter((line) => line.trim());
  const search: LogSearch = evidence.search ?? diagnoseText(inProject(evidence.log), "job");
  // A process that died of a signal did not die of an error that it had worked on after.
  const isBesideThePoint = outcome.signal !== null && search.mayBeCaught;
  const firstError = isBesideThePoint ? "" : inProject(search.firstError ?? "");
  // A kill comes from outside, whatever the log said before it.
  const wasKilled = outcome.signal === 9 || outcome.signal === 15 || outcome.oom_killer_ran === false;
  if (!wasKilled && !isBesideThePoint) {
    if (search.cause) return { ...search.cause, message: inProject(search.cause.message), evidence: [firstError] };
    // torch says only that a file "cannot be opened", on a full disk as after a refusal.
    if (outcome.disk_full) {
      return knownCause("DISK_FULL", [
        "A disk that the job writes to was full",
        shorten(firstError || (lines.at(-1) ?? ""), 500),
      ]);
    }
    const refusal = (evidence.started?.confinement === "kernel" && containerRefusal(lines)) ||
      kernelRefusal(lines, firstError, evidence);
    if (refusal) return refusal;
  }
  const how = outcome.signal ? `was ended by ${signalName(outcome.signal)}` : `exited with code ${outcome.exit_code}`;
  const after = search.signal && !outcome.signal ? `, after one of its processes was ended by ${search.signal}` : "";
  const telling = firstError || lines.at(-1);
  return errorBody("JOB_FAILED", `The job ${how}${after}.`, {
    hint: hintForUnknown(evidence, search, [firstError, ...lines.slice(-5)].join("\n")),
    evidence: telling ? [shorten(telling, 500)] : [],
  });
}
