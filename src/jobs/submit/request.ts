import { join } from "node:path";
import { sum } from "../../base/collections.ts";
import { statOf } from "../../base/paths.ts";
import { utf8 } from "../../base/text.ts";
import { BrokerError, invalidArgument, policyDenied } from "../../errors/error.ts";
import { findTarget, type Target } from "../../nodes/target.ts";
import type { Policy } from "../../policy/parse.ts";
import { isInside, type Place, toPlace } from "../../policy/place.ts";
import { tomlLine } from "../../policy/toml.ts";
import { checkEnvAllowed, policyVariables, variableMarks } from "../../policy/variables.ts";
import { recipeFor } from "../../workspace/environment/build.ts";
import { ignoredLockWarning } from "../../workspace/environment/recipe.ts";
import { treeOnDisk, uploadedTree } from "../../workspace/snapshot/code_tree.ts";
import type { Snapshot } from "../../workspace/snapshot/store.ts";
import { checkAcceptsUploads } from "../../workspace/snapshot/uploads.ts";
import type { JobContext } from "../context.ts";
import { patternReader } from "../metrics/read_patterns.ts";
import { type JobRequest, needOf, totalGpus } from "../request.ts";
import { type ConductInput, conductInputOf, conductOf } from "./conduct.ts";
import { checkEntry, entryFiles, type EntryInput, resolveEntry } from "./entry.ts";
import { checkUnder, resolveInputs } from "./inputs.ts";

/** What callers say about a job, whether it is launched alone or in a sweep. */
export interface JobInput extends ConductInput, EntryInput {
  /** The caller's own code, in place of the project's folder. */
  upload?: Snapshot;
  args?: string[];
  name?: string;
  note?: string;
  metric_patterns?: string[];
  host?: string;
  gpu_index?: number;
  gpu_count?: number;
  node_count?: number;
  min_vram_gb?: number;
  env?: Record<string, string>;
  inputs?: string[];
  time_limit_sec?: number;
}

export type CommonRequest = Omit<JobRequest, "args" | "commandWords" | "log" | "outputDir" | "queue" | "role">;

const MAX_ARGUMENTS = 1000;
const MAX_ARGUMENT_BYTES = 128 * 1024;

/** A command's words after the first are arguments like any others. */
export function argumentsOf({ command = [], args = [] }: Pick<JobInput, "command" | "args">): string[] {
  return [...command.slice(1), ...args];
}

export function commandWordsOf({ command }: Pick<JobInput, "command">): JobRequest["commandWords"] {
  return command && command.length - 1;
}

export function checkArguments(args: string[]): void {
  // Each takes one more byte, for the NUL that ends it.
  const bytes = sum(args.map((arg) => utf8(arg).length));
  if (
    args.length > MAX_ARGUMENTS || bytes > MAX_ARGUMENT_BYTES ||
    args.some((arg) => utf8(arg).length >= MAX_ARGUMENT_BYTES)
  ) {
    const message = `The job has ${args.length} arguments of ${bytes} bytes; the limit is 1,000 and 128 KiB in all.`;
    throw new BrokerError("LIMIT_EXCEEDED", message, { hint: "Put the data in a file, and pass its path." });
  }
}

export function checkGpuCount({ settings }: Policy, count: number): void {
  if (count > (settings.max_gpus ?? Infinity)) {
    throw policyDenied(`${count} GPUs are more than max_gpus = ${settings.max_gpus}.`, tomlLine("max_gpus", count));
  }
}

/** Checked at submission, and again at the start, when the policy may be another. */
export function checkAllowed(
  policy: Policy,
  request: Pick<
    JobRequest,
    "entry" | "env" | "gpuCount" | "nodeCount" | "timeLimitSec" | "inputs" | "environment" | "uploadedFrom"
  >,
): void {
  const { settings } = policy;
  if (request.uploadedFrom) checkAcceptsUploads(policy);
  checkEntry(policy, request.entry);
  checkEnvAllowed(settings, request.env);
  if (request.environment && !settings.environment) {
    const lines = `[environment]\n${tomlLine("file", request.environment.settings.file)}`;
    throw policyDenied("The job was submitted with an [environment], which the policy no longer has.", lines);
  }
  checkGpuCount(policy, totalGpus(request));
  if ((request.timeLimitSec ?? 0) > (settings.max_job_sec ?? Infinity)) {
    const message = `A time limit of ${request.timeLimitSec} s is more than max_job_sec = ${settings.max_job_sec}.`;
    throw policyDenied(message, tomlLine("max_job_sec", request.timeLimitSec));
  }
  for (const input of request.inputs) checkUnder(policy, "write_roots", input);
}

function resolveHost(context: JobContext, targets: Target[], input: JobInput): string | null {
  const target = input.host === undefined ? null : findTarget(targets, input.host);
  if (input.gpu_count === 0 && (input.gpu_index !== undefined || input.min_vram_gb)) {
    throw invalidArgument("A job with gpu_count 0 has no GPU.", "Leave gpu_index and min_vram_gb out.");
  }
  if (input.gpu_index === undefined) return target?.id ?? null;
  const pinned = target ?? (targets.length === 1 ? targets[0] : null);
  if (!pinned) {
    throw invalidArgument("gpu_index needs a host.", "Name the host too, or leave both out to get any free GPU.");
  }
  if (!context.fleet.node(pinned).runner.capabilities.pinGpu) {
    throw invalidArgument(`${pinned.id} chooses the GPUs itself.`, "Leave gpu_index out.");
  }
  if ((input.gpu_count ?? 1) > 1) {
    throw invalidArgument("gpu_index names one GPU.", "Leave it out when gpu_count is above 1.");
  }
  return pinned.id;
}

/** Checks the input against the policy, and freezes the code. */
export async function prepareRequest(context: JobContext, policy: Policy, input: JobInput): Promise<CommonRequest> {
  const targets = await context.targets(policy);
  const { upload } = input;
  const tree = upload ? uploadedTree(context.db, policy.root, upload.manifest) : treeOnDisk(policy.root);
  const entry = await resolveEntry(policy, tree, input);
  const host = resolveHost(context, targets, input);
  const nodes = targets.filter(({ id }) => host === null || id === host).map((target) => context.fleet.node(target));
  const request = {
    entry,
    uploadedFrom: upload?.manifest.upload?.checkout,
    name: input.name,
    note: input.note,
    metricPatterns: input.metric_patterns,
    host,
    gpuIndex: input.gpu_index ?? null,
    gpuCount: input.gpu_count ?? 1,
    nodeCount: input.node_count === 1 ? undefined : input.node_count,
    minVramGb: input.min_vram_gb ?? null,
    torchrun: input.torchrun ?? false,
    env: input.env ?? {},
    ...await resolveInputs(context.db, policy, input.inputs ?? []),
    timeLimitSec: input.time_limit_sec ?? null,
    ...conductOf(policy, input, nodes),
    access: context.access,
    forwarded: policyVariables(policy.settings).present,
    variableMarks: variableMarks(policy.settings),
  };
  checkAllowed(policy, request);
  if (request.rent) context.checkMayRent(policy);
  patternReader(input.metric_patterns ?? []);
  const settings = policy.settings.environment;
  const { id, codeHash, commit, dirty } = upload ?? await context.snapshots.take(policy, entryFiles(policy, entry));
  const recipe = settings && await recipeFor(context, policy, needOf(settings, id, entry));
  const environment = settings && recipe ? { settings, key: recipe.key } : undefined;
  const lockWarning = settings && ignoredLockWarning(settings, await context.snapshots.manifest(id));
  const warnings = lockWarning ? [...request.warnings ?? [], lockWarning] : request.warnings;
  return { ...request, warnings, environment, snapshotId: id, codeHash, commit, dirty, preparedAt: Date.now() };
}

/** The input that would ask for the same job again. */
export function inputOf(request: JobRequest): JobInput {
  return {
    script_path: request.entry.module || request.entry.isCommand ? undefined : request.entry.file,
    command: request.entry.isCommand && !request.entry.module ? [request.entry.file] : undefined,
    name: request.name,
    note: request.note,
    metric_patterns: request.metricPatterns,
    module: request.entry.module?.name,
    host: request.host ?? undefined,
    gpu_index: request.gpuIndex ?? undefined,
    gpu_count: request.gpuCount,
    node_count: request.nodeCount,
    min_vram_gb: request.minVramGb ?? undefined,
    torchrun: request.torchrun,
    env: request.env,
    inputs: request.inputs,
    time_limit_sec: request.timeLimitSec ?? undefined,
    ...conductInputOf(request),
  };
}

export function defaultPlaces({ settings }: Policy, jobId: string): Pick<JobRequest, "log" | "outputDir"> {
  return { log: join(settings.output_roots[0], `${jobId}.log`), outputDir: join(settings.write_roots[0], jobId) };
}

/** A log that exists is never overwritten: the new one gets a name beside it. */
export function namedLog(policy: Policy, written: string, jobId: string): Place {
  const place = toPlace(written, policy.root);
  checkUnder(policy, "output_roots", place);
  if (!place.endsWith(".log")) throw invalidArgument("output_file must end in .log.", "Rename it, or leave it out.");
  const isTaken = !isInside(place) || statOf(join(policy.root, place), { follow: false });
  return isTaken ? ownLog(place, jobId) : place;
}

export function ownLog(log: Place, jobId: string): Place {
  const token = jobId.split("-").at(-1)!;
  return log.includes(token) ? log : log.replace(/log$/, `${token}.log`);
}

export function metricsFileOf(log: Place): Place {
  return log.replace(/log$/, "metrics.jsonl");
}
