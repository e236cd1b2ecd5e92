import type { ErrorCode } from "../errors/codes.ts";
import type { ErrorBody } from "../errors/error.ts";
import type { Overuse } from "../nodes/gpus/shares.ts";
import type { RunStart } from "../nodes/runners/run.ts";
import type { Target } from "../nodes/target.ts";
import type { Place } from "../policy/place.ts";
import type { ProjectRef } from "../policy/source.ts";
import type { Conflict } from "../workspace/sync/fetch.ts";
import type { Cadence } from "./cadence.ts";
import type { Metrics } from "./metrics/summary.ts";
import type { JobRequest } from "./request.ts";

export const ACTIVE_LIFECYCLES = ["queued", "launch_outcome_unknown", "running", "stopping"] as const;
export const FINAL_LIFECYCLES = ["succeeded", "failed", "cancelled", "process_gone_unknown_outcome"] as const;
export type Lifecycle = typeof ACTIVE_LIFECYCLES[number] | typeof FINAL_LIFECYCLES[number];

/** Why gpubroker ended an attempt, or its record. */
export type StopReason =
  | "requested"
  | "pruned"
  | "time_limit"
  | "stalled"
  | "dependency_failed"
  | "abandoned"
  | "host_silent";

/** Committed before the host hears of the run, and enough to find it again without the policy. */
export interface Placement {
  /** New for every try, because a host starts an id at most once, and a forbidden one never. */
  runId: string;
  target: Target;
  hostState: string;
  hostHome: string;
  /** The working directory. */
  tree: string;
  /** Absent for a run that the first release started, which has no folder of its own. */
  folder?: { owner: string; exclude: string[] };
  /** It runs in a built environment, and not with a Python that the node had. */
  hasEnvironment?: boolean;
  /** It has GPUs, and a torch in that environment that cannot use them. */
  hasCpuTorch?: boolean;
  /** The uuid of the GPU of which it has a share. */
  sharedGpu?: string;
  /** The runs that made the files of its input jobs, as a hash. */
  inputsKey?: string;
  /** It is a restart, and an input job has run again since the attempt before it began. */
  hasNewerInputs?: boolean;
  /** An input job whose own inputs have run again since it did. */
  outdatedInput?: string;
  workspace: string | null;
  /** The write roots that come home from the workspace. */
  roots: Place[];
  /** As the host spells them. */
  writable: string[];
  leftBehind: string[];
  /** It was sent ahead, to take these GPUs from a run that was about to end. */
  followsOn?: string[];
  /** Epoch ms. Until then, other processes leave it to its launcher, whom the host will tell of its end. */
  watchedUntil?: number;
  /** The file that notes this launch outside the store. */
  launchNote?: string;
  /** It was read from that note, after the store had forgotten the launch. */
  isRecovered?: true;
}

/** The run that builds an attempt's environment. Its log stands for the attempt's, until that has one. */
export interface BuildRun {
  target: Target;
  runId: string;
}

/** In `wants`: the next GPU that the project's `max_gpus` allows, wherever it is. */
export const PROJECT_LIMIT = "*";
/** In `wants`: the next GPU that its owner's quota allows. */
export const OWNER_LIMIT = "@";

/** How renting for a waiting job stands. */
export interface RentNote {
  /** What the job waits for. */
  text: string;
  /** Set while nothing can be rented for it. */
  stop?: { code: ErrorCode; hint: string; needsHuman: boolean };
}

export interface Waiting {
  stage: "waiting";
  lifecycle: "queued";
  waitingFor: string;
  /** What later jobs must leave alone: GPUs by uuid, a node's other places, `PROJECT_LIMIT` or `OWNER_LIMIT`. */
  wants: string[];
  build?: BuildRun;
  /** It may rent, and all that it lacks is a GPU. */
  wantsRental?: true;
  rentNote?: RentNote;
  /** A rental has had GPUs for it, and could not start it for a fault of the job or the policy. */
  rentalFault?: { node: string; error: ErrorBody };
  /** It is set aside, and neither starts nor keeps a keeper alive until it is resumed. */
  paused?: true;
  /** It is not tried again until a job or sweep that it depends on has ended. */
  parked?: true;
}

export interface Placed {
  stage: "placed";
  /** "queued" here means that the run waits in its node's own queue. */
  lifecycle: typeof ACTIVE_LIFECYCLES[number];
  placement: Placement;
  started: RunStart | null;
  waitingFor?: string;
  graceSec?: number;
  stopReason?: StopReason;
  /** When its host ends it at the latest, in epoch seconds by the broker's clock. */
  deadline?: number;
  /** Since when its GPUs have been idle, in epoch seconds by the host's clock. */
  idleSince?: number;
  /** The worst that it, or a job beside it, has been seen to take of their shared GPU. */
  overuse?: Overuse;
  /** Since when its host has not been reached, in epoch seconds. */
  silentSince?: number;
  /** Why its host cannot be reached. */
  unreachable?: ErrorBody;
  /** Why the run could not be followed, although its host answers. */
  trouble?: ErrorBody;
}

export interface Ending {
  lifecycle: typeof FINAL_LIFECYCLES[number];
  terminalStatus: "success" | "failure" | "signaled" | "launcher_error" | "not_started" | "unknown";
  exitCode: number | null;
  signal: number | null;
  /** Epoch seconds, by the host's clock where it ran. */
  endedAt: number;
  error?: ErrorBody;
  /** It was ended from outside, although its error's code does not say so. */
  isInterrupted?: true;
  stopReason?: StopReason;
  /** Why a success may be none. */
  warning?: string;
  logTail: string;
  logSize: number;
}

export interface Over extends Ending {
  stage: "over";
  placement: Placement | null;
  started: RunStart | null;
  outputs: "home" | "pending" | "conflict" | "lost";
  conflicts?: Conflict[];
  /** While outputs are pending: how far they are, or what keeps them. */
  transfer?: { done: number; total: number };
  outputsError?: ErrorBody;
  /** About files that are not where one would look for them. */
  outputWarnings?: string[];
  acknowledged?: boolean;
  overuse?: Overuse;
  /** The build that failed, for an attempt that never ran. */
  build?: BuildRun;
}

/** Where an attempt is in its life. Only `transition` makes one phase from another. */
export type Phase = Waiting | Placed | Over;

export interface Attempt extends ProjectRef {
  /** The order of submission. */
  seq: number;
  /** The order of the queue, before `seq`. */
  position: number;
  /** It stands in the queue just ahead of the attempt with this `seq`. */
  aheadOf?: number;
  id: string;
  jobId: string;
  number: number;
  owner: string;
  sweepId: string | null;
  createdAt: number;
  /** Until then, some process is busy starting it. */
  claimedUntil: number;
  request: JobRequest;
  phase: Phase;
  cadence: Cadence;
  metrics: Metrics;
  /** Set on an attempt that is newer than the store, which could not take it for this reason. It is never stored. */
  unsaved?: ErrorBody;
  /** Its number in the queue, from 1, where that was looked up. It is never stored. */
  numberInLine?: number;
}

export function isDone({ phase }: Attempt): boolean {
  return phase.stage === "over" && phase.outputs !== "pending";
}

export function placementOf({ phase }: Attempt): Placement | null {
  return phase.stage === "waiting" ? null : phase.placement;
}

export function buildOf({ phase }: Attempt): BuildRun | null {
  return phase.stage === "placed" ? null : phase.build ?? null;
}
