import { keyOf } from "../base/hash.ts";
import type { ErrorCode } from "../errors/codes.ts";
import type { Needs } from "../nodes/runners/offer.ts";
import type { Access } from "../nodes/target.ts";
import type { Place } from "../policy/place.ts";
import type { EnvironmentSettings } from "../policy/schema.ts";
import type { EnvironmentNeed } from "../workspace/environment/build.ts";
import type { Role } from "./cadence.ts";
import type { Ranking } from "./metrics/summary.ts";

/** What a job runs. Paths are relative to the project, with links resolved. */
export interface Entry {
  /** A script, a module's file, or a word of the policy's allowed_commands. */
  file: string;
  /** Run with `-m`, with `base` on the import path. */
  module?: { name: string; base: string };
  /** `file` is one of allowed_commands, and no file of the project. */
  isCommand?: boolean;
  /** For a shell script: the shell and its options. */
  shell?: string[];
}

/** A job whose files another starts with. */
export interface InputJob {
  jobId: string;
  /** False for one that had failed at submission, and whose files are wanted as it left them. */
  mustSucceed: boolean;
  /** Its success was still to come at submission. */
  isAwaited?: boolean;
}

export const PRIORITIES = ["low", "normal", "high"] as const;
export const CHECKPOINT_SIGNALS = ["TERM", "USR1", "USR2", "INT"] as const;
export const TIME_LIMIT_ACTIONS = ["fail", "succeed", "restart"] as const;

/** What sets an attempt apart that gpubroker itself has made after an interruption. */
export interface Restart {
  /** How many restarts there have been since a caller last asked for an attempt, this one included. */
  count: number;
  /** How many of the attempts before it, in a row, ended soon after their start. */
  quickEndings: number;
  /** Epoch ms. */
  notBefore: number;
  cause: ErrorCode;
  /** Where the attempt before it ran. */
  from: string;
  /** Set if that node, or these GPUs of it, may be at fault. Others are then tried first. */
  suspectGpus?: string[];
  /** The job has run out of this much GPU memory. */
  aboveVramGb?: number;
}

/** All that was decided at submission. Any later process can start the job from this. */
export interface JobRequest {
  entry: Entry;
  args: string[];
  /** How many of the first `args` are words of its command, which new arguments do not replace. */
  commandWords?: number;
  host: string | null;
  gpuIndex: number | null;
  /** For each machine. */
  gpuCount: number;
  /** Given only for more than one machine. */
  nodeCount?: number;
  minVramGb: number | null;
  torchrun: boolean;
  env: Record<string, string>;
  inputs: Place[];
  /** In the order in which their files are laid, with the inputs of inputs first. */
  inputJobs?: InputJob[];
  warnings?: string[];
  name?: string;
  note?: string;
  metricPatterns?: string[];
  ranking?: Ranking;
  /** The policy's [environment] at submission, and the key of what that describes in the snapshot. */
  environment?: { settings: EnvironmentSettings; key: string };
  commit?: string | null;
  dirty?: boolean;
  timeLimitSec: number | null;
  queue: boolean;
  /** It may queue only because it has had to wait for its environment. */
  queuesAfterBuild?: boolean;
  role: Role;
  snapshotId: string;
  /** The checkout on another machine that the code was sent from. Without it, the code is that of the project's folder. */
  uploadedFrom?: string;
  codeHash: string;
  preparedAt: number;
  log: Place;
  outputDir: Place;
  access: Access;
  /** The submitter's variables that the job is given. */
  forwarded: string[];
  /** Their marks, so that only a process with the same values starts it. The first release kept none. */
  variableMarks?: string[];
  /** The nodes that its sweep has moved it off. */
  movedFrom?: string[];
  /** The ids of the jobs and sweeps that must succeed first. */
  after?: string[];
  priority?: typeof PRIORITIES[number];
  shareVramGb?: number;
  maxRestarts?: number;
  resumeArgs?: string[];
  checkpointSignal?: typeof CHECKPOINT_SIGNALS[number];
  graceSec?: number;
  onTimeLimit?: typeof TIME_LIMIT_ACTIONS[number];
  stallSec?: number;
  /** If no GPU is free, a machine is rented for it. */
  rent?: true | "interruptible";
  /** What the job's earlier attempts have cost. */
  earlierCostUsd?: number;
  restart?: Restart;
  /** The same for the runs of a sweep that differ only in the key that it averages over. */
  group?: string;
}

export const DEFAULT_GRACE_SEC = 10;
const CHECKPOINT_GRACE_SEC = 60;

/** The signal that only the job's script gets. Undefined for a job that has said nothing of how it is ended. */
export function checkpointSignalOf(request: JobRequest): JobRequest["checkpointSignal"] {
  const { checkpointSignal, maxRestarts, graceSec, onTimeLimit = "fail", ranking } = request;
  const maySave = maxRestarts || graceSec !== undefined || onTimeLimit !== "fail" || ranking?.firstRung;
  // Across machines, the signal reaches the script only through the job's topmost process.
  return checkpointSignal ?? (maySave || request.nodeCount ? "TERM" : undefined);
}

/** The seconds from the first signal to KILL. */
export function graceOf(request: Pick<JobRequest, "graceSec" | "checkpointSignal" | "maxRestarts">): number {
  const { graceSec, checkpointSignal, maxRestarts } = request;
  return graceSec ?? (checkpointSignal || maxRestarts ? CHECKPOINT_GRACE_SEC : DEFAULT_GRACE_SEC);
}

export function hasRestartLeft({ restart, maxRestarts = 0 }: JobRequest): boolean {
  return (restart?.count ?? 0) < maxRestarts;
}

/** Whether the job goes on elsewhere if its host is silent past its time limit. */
export function mayLeaveSilentHost(request: JobRequest): boolean {
  return request.host === null && hasRestartLeft(request);
}

/** Whether the attempt may run on an interruptible rental. A job's last attempt never does, so that it can finish. */
export function allowsBids(request: JobRequest): boolean {
  return request.rent === "interruptible" && hasRestartLeft(request);
}

/** What lists call the job's program. */
export function scriptOf({ entry }: Pick<JobRequest, "entry">): string {
  return entry.module?.name ?? entry.file;
}

const LAUNCHER_MODULE = /^(torch\.distributed|accelerate|deepspeed|cProfile|profile|pdb|coverage|memray)(\.|$)/;

/** What decides whether two jobs ran the same program. A launcher such as accelerate counts with the script that it starts. */
export function programOf(request: Pick<JobRequest, "entry" | "args">): string {
  const { entry, args } = request;
  const name = scriptOf(request);
  if (!entry.isCommand && !(entry.module && LAUNCHER_MODULE.test(name))) return name;
  const started = args.filter((arg, at) => /\.(py|sh|ipynb)$/.test(arg) || args[at - 1] === "-m");
  // As in `python -m cProfile train.py`, one launcher may start another.
  const last = started.findIndex((word) => !LAUNCHER_MODULE.test(word));
  const words = last < 0 ? started : started.slice(0, last + 1);
  return [name, ...words].join(" ").slice(-300).toWellFormed();
}

export function totalGpus({ gpuCount, nodeCount = 1 }: Pick<JobRequest, "gpuCount" | "nodeCount">): number {
  return gpuCount * nodeCount;
}

/** What the attempt asks of a node. A job that has outgrown its share gets a whole GPU. */
export function needsOf({ gpuCount, nodeCount, gpuIndex, minVramGb, shareVramGb, restart }: JobRequest): Needs {
  const { aboveVramGb, suspectGpus: avoidedGpus } = restart ?? {};
  return {
    gpuCount,
    nodeCount,
    gpuIndex,
    minVramGb,
    shareVramGb: aboveVramGb ? undefined : shareVramGb,
    aboveVramGb,
    avoidedGpus,
  };
}

/** The same for requests that ask the same of the nodes. */
export function demandKeyOf(request: JobRequest): string {
  const { host, environment, variableMarks, access, queue } = request;
  const renting = request.rent ? [allowsBids(request), request.timeLimitSec] : [];
  return keyOf([needsOf(request), host, environment?.key, variableMarks, access, queue, ...renting], 16);
}

export function needOf(settings: EnvironmentSettings, snapshotId: string, entry: Entry): EnvironmentNeed {
  return { settings, snapshotId, entry: settings.file === "script" && !entry.isCommand ? entry.file : null };
}

export function environmentNeedOf({ environment, snapshotId, entry }: JobRequest): EnvironmentNeed | undefined {
  return environment && needOf(environment.settings, snapshotId, entry);
}

/** Whether its sweep, and no caller, asked for this attempt. */
export function isMoved({ movedFrom = [] }: JobRequest): boolean {
  return movedFrom.length > 0;
}

/** Whether a sweep's run has had its turn once, and so goes ahead of those that have not. */
export function isRepeat(request: JobRequest): boolean {
  return isMoved(request) || request.restart !== undefined;
}
