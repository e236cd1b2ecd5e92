import type { Command } from "commander";
import { statOf } from "../../../base/paths.ts";
import { readUpTo } from "../../../base/streams.ts";
import { didYouMean } from "../../../base/suggest.ts";
import { quote } from "../../../base/text.ts";
import { BrokerError, invalidArgument, messageOf } from "../../../errors/error.ts";
import { MAX_REQUEST_BYTES, tooLarge } from "../../../mcp/limits.ts";
import { viewWorkloads } from "../../../tools/shell/views.ts";
import { note } from "../../render/output.ts";
import { withSession } from "../../session.ts";
import { inferByModel } from "./by_model.ts";
import { inferByScript } from "./by_script.ts";

async function readStdin(): Promise<string> {
  const bytes = await readUpTo(Deno.stdin.readable, MAX_REQUEST_BYTES);
  if (!bytes) throw tooLarge();
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw invalidArgument("The input is not UTF-8.", "Save it as UTF-8.");
  }
}

/** A 64-bit seed or id would lose its last digits as a number. */
function keepLargeInteger(_key: string, value: unknown, { source = "" }: { source?: string } = {}): unknown {
  const { rawJSON } = JSON as unknown as { rawJSON(text: string): unknown };
  return /^-?\d{16,}$/.test(source) ? rawJSON(source) : value;
}

/** Whether the shell has put a pipe or a file on standard input. */
function hasRedirectedInput(): boolean {
  const info = statOf("/dev/stdin");
  return Boolean(info?.isFifo || (info?.isFile && info.size > 0));
}

function findWorkload<Workload extends { name: string }>(workloads: Workload[], name: string): Workload {
  const names = workloads.map(({ name }) => name);
  if (names.includes(name)) return workloads[names.indexOf(name)];
  throw new BrokerError("JOB_NOT_FOUND", `The policy has no workload ${quote(name)}.${didYouMean(name, names)}`, {
    hint: names.length ? `It has: ${names.join(", ")}.` : "Add a [workloads.NAME] table to it, and approve it.",
  });
}

function parseJson(text: string): unknown {
  try {
    return JSON.parse(text, keepLargeInteger);
  } catch (error) {
    throw new BrokerError("INVALID_ARGUMENT", `The payload is not valid JSON: ${messageOf(error)}`, {
      hint: "Correct it. If it is a prompt, add --text.",
    });
  }
}

export function define(command: Command): void {
  command.argument("<workload>", "one of the policy's")
    .argument("[input]", "a prompt, or a JSON object as the payload; default: standard input")
    .option("--payload <json>", "the payload, as any JSON")
    .option("--text", "the input is a prompt, even if it looks like JSON");
  withSession(command, async (session) => {
    const [workload, given] = command.args;
    const { payload: flagged, text: isText } = command.opts();
    if (given !== undefined && flagged !== undefined) command.error("error: give either an input or --payload");
    const { workloads, longest_ttl_sec } = await session.call(viewWorkloads);
    const { is_model, path } = findWorkload(workloads, workload);
    const isPiped = flagged === undefined && (given === "-" || (given === undefined && !Deno.stdin.isTerminal()));
    if (!isPiped && hasRedirectedInput()) {
      note("warning: standard input is not sent, because an input was given. To send both, join them in the pipe.");
    }
    const text: string = isPiped ? await readStdin() : flagged ?? given ?? "";
    if (!text.trim()) command.error("error: give a prompt or a payload, as an argument or on standard input");
    const isJson = flagged !== undefined || (!isText && /^\s*(\{|\[\s*["{[\d])/.test(text));
    const payload = isJson ? parseJson(text) : text;
    if (is_model) await inferByModel(session, { workload, path, payload, isPrompt: !isJson });
    else await inferByScript(session, workload, payload, longest_ttl_sec);
  });
}
