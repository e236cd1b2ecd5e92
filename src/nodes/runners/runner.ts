import type { Settings } from "../../policy/schema.ts";
import type { EndQuery } from "../channel/replies/end.ts";
import type { Finding } from "../finding.ts";
import type { SurveyCache } from "../gpus/survey_cache.ts";
import type { Needs, NodeOffer } from "./offer.ts";
import type { RunSpec, RunState } from "./run.ts";

export interface Capabilities {
  /** The host that gpubroker logs in to is the one with the GPUs, so nvidia-smi there describes them. */
  seesGpus: boolean;
  /** A run can ask for a GPU by its index. */
  pinGpu: boolean;
  /** GPUs can be held for inference. */
  reserve: boolean;
  /** The processes on its GPUs can be listed and signalled. */
  processes: boolean;
  /** It may end a run at a time limit of its own. */
  limitsTime: boolean;
  /** It takes a run while no GPU is free, and keeps it in a queue of its own. */
  queues: boolean;
  /** A run can wait there for the GPUs of one that is about to end. */
  handsOnGpus: boolean;
  /** It can tell of a run's end without being asked again. */
  reportsEnds: boolean;
}

/** The GPUs that the policy lets the project use on a node. */
export interface Capacity {
  gpuCount: number;
  gpusFree: number;
  /** The model and memory of the largest. Unknown ones are "unknown" and 0. */
  model: string;
  vramGb: number;
  utilization: number | null;
  loadAvg: number | null;
  warnings: string[];
}

/** The GPUs and the queue of a node that does not show each GPU. */
export interface ClusterView {
  partition: string | null;
  types: { name: string; vram_gb: number | null; gpu_count: number; gpus_free: number }[];
  /** Everyone's. */
  pending_jobs: number;
}

export interface OfferOptions {
  /** What earlier jobs are waiting for. */
  spokenFor: Set<string>;
  surveys: SurveyCache;
  /** Epoch ms at which the run was asked for, if it is tried more than once. */
  askedAt?: number;
  /** Only the GPUs of this run are wanted, once it has ended. For nodes with `handsOnGpus`. */
  endingRun?: string;
}

export interface FileRange {
  offset: number;
  length: number;
  /** One of many large reads, which must not hold up other requests. Default: false. */
  isBulk?: boolean;
}

export interface FilePart {
  bytes: Uint8Array;
  /** The size of the whole file. */
  size: number;
}

/** Answers for one node. Code outside `nodes/` asks it, and never what kind of node that is. */
export interface Runner {
  readonly capabilities: Capabilities;
  /** The most runs of this store that the node takes at once, the policy's key for it, and what a job then waits for. */
  readonly runLimit?: { count: number; key: string; place: string };
  /** What is loaded before anything runs there. */
  readonly modules?: string[];
  capacity(settings: Settings, age: "recent" | "fresh"): Promise<Capacity>;
  /** Given by the nodes without `seesGpus`. */
  clusterView?(): Promise<ClusterView>;
  offer(needs: Needs, options: OfferOptions): Promise<NodeOffer>;
  /** The refusal that stands in for an offer which is slow to come. It keeps the job's place in line. */
  offerMeanwhile(needs: Needs, settings: Settings): NodeOffer;
  /** What `doctor` checks of the node's GPUs, by name. */
  checks(settings: Settings): Record<string, () => Promise<Finding>>;
  /**
   * Idempotent on `spec.id`. If it throws, the run may or may not have started. `secrets` are never written down.
   * With `end`, a node with `reportsEnds` tells the connection's `ends` when the run is over.
   */
  start(spec: RunSpec, secrets: Record<string, string>, end?: EndQuery): Promise<RunState>;
  inspect(ids: string[]): Promise<RunState[]>;
  /** Atomically reports the run, or makes sure that it never starts. */
  reportOrForbid(id: string): Promise<RunState>;
  /** An id that is unknown here can never start afterwards. With `hasStarted`, its record may only be out of sight. */
  stop(id: string, graceSec: number, known?: { hasStarted: boolean }): Promise<void>;
  /** A part of a run's `log` or `metrics`, or of a file that the host has named. */
  readFile(id: string, file: string, range: FileRange): Promise<FilePart>;
  /** Tells the node that the run's files are home, so that it may prune them. */
  markFetched(id: string): Promise<void>;
  /** Hints only; `inspect` is the truth. */
  changes(signal: AbortSignal): AsyncIterable<void>;
}
