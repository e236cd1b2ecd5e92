import { z } from "zod";
import { parseSince } from "../base/since.ts";
import { ROLES } from "../jobs/cadence.ts";
import { CHECKPOINT_SIGNALS, PRIORITIES, TIME_LIMIT_ACTIONS } from "../jobs/request.ts";
import { variableName } from "../policy/schema.ts";
import { type RequestKey, requestKey } from "../store/request_keys.ts";
import { list, table, text } from "./bounded.ts";
import type { SubjectRule, ToolContext } from "./tool.ts";

/** Parameters that several tools share. Some clients drop defaults and bounds, so descriptions state them. */

const TEN_YEARS_SEC = 315_360_000;
export const seconds = z.int().positive().max(TEN_YEARS_SEC);
export const id = z.string().trim().min(1).max(200);
/** The most that Linux takes. */
export const path = text(4096).min(1);
/** Why something is done, in the caller's own words. */
export const reason = text(65_536);
/** Their bytes are counted later, together with what a command or a sweep adds. */
export const argumentList = list(z.string(), {
  most: 1000,
  tooMany: { what: "arguments", hint: "Put the data in a file, and pass its path." },
});

/** Any case, with blanks around it. */
export function word<const Words extends readonly [string, ...string[]]>(words: Words): z.ZodType<Words[number]> {
  return z.preprocess((value) => typeof value === "string" ? value.trim().toLowerCase() : value, z.enum(words));
}

export const cursor = z.string().regex(/^\d{1,15}$/, "must be a next_cursor from an earlier result").optional()
  .describe("next_cursor of the previous page");
export const since = text(100).refine(
  (written) => parseSince(written) !== null,
  "must be a length such as 90m, 12h or 2d, or a past time such as 2026-01-31T18:00",
);
export const request_key = z.string().min(1).max(200).optional().describe("Makes the call safe to repeat");
export const handle = z.string().describe("From reserve_node");
export const wait_sec = z.number().nonnegative().optional();
export const hosts = list(id, { most: 10_000 }).optional().describe("Default: all");
export const gpu_count = z.int().positive().max(1024).optional().describe("GPUs on one host. Default 1");
export const min_vram_gb = z.number().nonnegative().optional().describe("Least memory per GPU");

export const grace_sec = z.number().nonnegative().max(3600).optional();

/** In any case, with or without SIG. */
function signalName(value: unknown): unknown {
  return typeof value === "string" ? value.trim().toUpperCase().replace(/^SIG/, "") : value;
}

const RENT_WORDS = new Map<unknown, unknown>([["true", true], ["false", false]]);
/** Published without a type, because some clients refuse a schema that has two. Those may send a word for a boolean. */
const rent = z.unknown().overwrite((given) => RENT_WORDS.get(given) ?? given)
  .refine(
    (given) => typeof given === "boolean" || given === "interruptible",
    'must be true, false or "interruptible"',
  ) as z.ZodType<boolean | "interruptible">;

export const jobParameters = {
  script_path: path.optional().describe("A .py or .sh file under script_roots"),
  module: path.optional().describe("Instead of script_path, as for python -m"),
  command: list(z.string(), { least: 1, most: 1001 }).optional().describe(
    "Instead of script_path: words, the first in allowed_commands. No shell",
  ),
  args: argumentList.optional().describe("{output_dir} is expanded"),
  name: z.string().trim().min(1).max(60, { abort: true }).regex(/^\P{Cc}*$/u, "must be one line").optional()
    .describe("A short label. A unique one works as an id"),
  note: z.string().trim().max(500).optional().describe("Why it is run"),
  host: id.optional().describe("Default: any with a free GPU"),
  gpu_index: z.int().nonnegative().optional().describe("One GPU of host"),
  gpu_count: z.int().nonnegative().max(1024).optional().describe("GPUs on one host; 0 for a CPU job. Default 1"),
  node_count: z.int().positive().max(1024).optional().describe(
    "Machines, on a cluster; each gets gpu_count. Default 1",
  ),
  min_vram_gb,
  torchrun: z.boolean().optional().describe("One rank per GPU"),
  env: table(variableName.max(256), text(32_768), { most: 1000 }).optional().describe("Names must be in allowed_env"),
  inputs: list(path, { most: 1000 }).optional().describe(
    "Jobs to wait for and whose files this job starts with, or paths under write roots to upload first",
  ),
  metric_patterns: list(text(500).min(1), { most: 20 }).optional().describe(
    'Templates for log lines, such as "step {step}: loss {loss}"',
  ),
  time_limit_sec: seconds.optional().describe("For each attempt. Default: max_job_sec"),
  on_time_limit: word(TIME_LIMIT_ACTIONS).optional().describe("Default fail"),
  after: list(id, { most: 1000 }).optional().describe("Jobs or sweeps that must succeed first"),
  priority: word(PRIORITIES).optional().describe("Orders the queue. Default normal"),
  share_vram_gb: z.number().min(0.1).max(10_000).optional().describe(
    "Take only this much of a GPU, beside other such jobs",
  ),
  max_restarts: z.int().nonnegative().max(1000).optional().describe(
    "After preemption, a reboot or a GPU fault; or out of memory, on a larger GPU. Default 0",
  ),
  resume_args: argumentList.optional().describe("Appended from the second attempt on"),
  checkpoint_signal: z.preprocess(signalName, z.enum(CHECKPOINT_SIGNALS)).optional().describe(
    "Tells the script to save and end. Default TERM",
  ),
  grace_sec: grace_sec.describe("From that signal to KILL. Default 10, or 60 with checkpoint_signal or max_restarts"),
  rent: rent.optional().describe(
    'true: if no GPU is free, rent the cheapest that fits, within the budget. "interruptible" allows bids, with max_restarts',
  ),
  stall_sec: seconds.optional().describe("End it after this long without log, metric, file or GPU activity"),
};

export const LAUNCH_SUBJECTS = {
  inputs: { kinds: ["input"], use: "read" },
  after: { use: "see" },
} satisfies Record<string, SubjectRule<unknown>>;

export const roleParameters = {
  job_role: word(ROLES).optional().describe("main needs smoke_job_id or smoke_skip_reason. Default one_off"),
  smoke_job_id: z.string().max(200).optional().describe("A smoke job that succeeded"),
  smoke_skip_reason: reason.optional().describe("Why no smoke job is needed"),
  smoke_cadence_representative: z.boolean().optional().describe("For gpu-mcp; no effect"),
  cadence_hint_sec: seconds.optional().describe("Sets next_poll_after"),
  expected_duration_sec: seconds.optional().describe("For gpu-mcp; no effect"),
};

/** When a wait of `waitSec` ends. Running out is not an error. */
export function waitDeadline({ deadline }: ToolContext, waitSec: number | undefined): number {
  return Math.min(deadline, Date.now() + (waitSec ?? 0) * 1000);
}

export async function keyOfCall(
  context: ToolContext,
  tool: string,
  asked: object = context.asked,
): Promise<RequestKey | null> {
  return requestKey({ project: (await context.policy()).project, owner: context.caller.user, tool }, asked);
}
