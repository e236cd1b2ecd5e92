import type { ErrorBody } from "../../errors/error.ts";
import type { SlurmSettings } from "../../policy/schema.ts";
import type { GpuCandidate } from "./offer.ts";

/** A run, as a host is told to start it and as the host reports it. */

/** By path, the hash of the snapshot's file that each replaced. An empty folder's path ends in a slash. */
export type OwnPaths = Record<string, string | null>;

/** What a job made or changed in its working folder, and what it deleted there. */
export interface OwnFiles {
  own: OwnPaths;
  deleted: OwnPaths;
}

/** A job's files, as a source for a working folder. `kept_by` is the run for which the host may keep more of them. */
export interface JobFiles extends OwnFiles {
  output_dir: string;
  kept_by: string | null;
}

export interface FolderSpec {
  job: string;
  /** The run that it is made for. */
  owner: string;
  layout: string;
  /** Folders with the same value can be used again for each other's jobs. */
  project: string;
  /** Where the host has the project's roots and ignored files. */
  base: string;
  inputs: JobFiles[];
  earlier: JobFiles | null;
  /** Small data roots are copied, because a shell cannot write or search through a link as Python can. */
  copies_data: boolean;
  exclude: string[];
}

/** What a cluster's runner has worked out for a run. */
export interface Batch {
  /** For sbatch. */
  options: string[];
  clusters?: string;
  /** The cluster counts no GPUs, so the job has all that its machines show. */
  takes_whole_nodes: boolean;
  /** Slurm is asked to tell the batch script this long before the time is up. */
  warning_sec?: number;
  /** What the policy's `--signal` has the script get at its time limit, and how long it then has. */
  limit_signal?: string;
  limit_grace_sec?: number;
  /** What the GPUs are checked for at the start. */
  gpu_check?: { min_vram_gb: number; names: string[] };
  /** Runs with the same pool share Slurm jobs, of which there are at most `most_jobs`. */
  pool?: string;
  most_jobs?: number;
  needs_all_its_time?: boolean;
  /** The time that one run needs, where the options ask for more. */
  own_minutes?: number;
}

/** What a host is told to run. Paths are the host's. It is kept in the run's directory, so it holds no secret. */
export interface RunSpec {
  id: string;
  kind: "job" | "reservation" | "setup";
  /** Shown to every user of the host as the holder of the GPUs. */
  label: { job_id: string; project_key: string; name: string };
  python: string;
  argv: string[];
  cwd: string;
  env: Record<string, string>;
  gpu_count: number;
  /** In order of preference. */
  gpu_candidates: GpuCandidate[];
  time_limit_sec: number | null;
  write_roots: string[];
  cache_roots: string[];
  output_dir: string | null;
  /** Where these go instead of the run's directory. */
  files: { log?: string; metrics?: string };
  workspace: string | null;
  guard: { live_project: string; main_checkout?: string; allow_network: boolean; allow_subprocesses: boolean } | null;
  /** The guard does without Landlock. */
  confinement?: "python";
  /** A program that must exist, or the run is refused. */
  command?: string;
  /** The policy's own variables, which may move a cache. */
  cache_env?: Record<string, string>;
  /** A secret of the broker's, which a run on the broker's own machine must not inherit. */
  withheld_variable?: string;
  /** The folders of the built environments that it uses. */
  environments?: string[];
  /** For a chore on a cluster's login host: what is loaded first. */
  modules?: string[];
  /** For a chore that builds an environment, in place of `argv`: its recipe. */
  build?: object;
  /** For a job: how its working folder, `cwd`, is made. */
  folder?: FolderSpec;
  /** For a job: the attempt's number. */
  attempt?: number;
  /** For a job: `argv` for an attempt that the node itself starts after this one. */
  resume_argv?: string[];
  /** For a job: what only its script gets when it is to end. Without it, every process gets TERM. */
  checkpoint_signal?: string;
  /** From the first signal to KILL, unless a stop says otherwise. */
  grace_sec?: number;
  stall_sec?: number;
  /** Its job goes on elsewhere if the host is silent past the time limit. */
  may_be_left?: boolean;
  /** For a job: what a Python that then waits for the next job imports, and how long it waits. */
  waiting?: { preload: string[]; idle_sec: number };
  /** It takes the GPUs of the run `id` if that succeeds within `wait_sec`, and is refused otherwise. */
  follows?: { id: string; wait_sec: number };
  /** It takes this much of its first candidate. */
  share_vram_gb?: number;
  /** For a node that chooses the GPUs itself: the least memory, memory that was too little, and the allowed names. */
  gpu_wishes?: { minVramGb: number; aboveVramGb: number; names: string[] };
  /** How many machines it runs on, each with `gpu_count` GPUs. Default 1. */
  node_count?: number;
  /** Runs with the same key have the same secrets, and may follow each other in one allocation. */
  series?: { key: string; meetsLimit: boolean };
  /** Added by a cluster's runner. */
  slurm?: SlurmSettings;
  batch?: Batch;
  /** For a reservation. Absent in one from the first release. */
  loop_format?: 2;
  /** For a model's reservation: it ends when it has been unused for `idle_sec`, or once it is old and has a pause. */
  model?: { idle_sec: number; retire_after_sec: number };
  /** For a reservation. One with a `path` is a server. */
  workloads?: Record<
    string,
    { argv: string[]; ready_path?: string; path?: string; max_requests?: number; left_behind: string[] } | {
      refusal: Pick<ErrorBody, "code" | "message" | "hint">;
    }
  >;
}

/** Times are the host's, in epoch seconds. */
export interface RunStart {
  gpus: { uuid: string | null; index: number; vram_gb?: number | null; name?: string | null }[];
  confinement: "kernel" | "python" | "none";
  started_at: number;
  /** Own files of the earlier attempt that the host did not have. */
  missing_files?: number;
  /** Some files of its inputs that the host did not have, or that the code has too. */
  withheld_files?: string[];
  /** The host had no spare working folder for it. */
  is_new_folder?: boolean;
  /** Why the modules that the policy preloads could not be imported ahead. */
  preload_fault?: string | null;
  /** What the job's own Python has said about them. */
  preload_warning?: string;
  supervisor: { boot_id: string; pid: number; start_time: number };
}

export interface RunOutcome {
  reason: "exit" | "stopped" | "time_limit" | "terminated" | "lost" | "never_started" | "launch_error";
  exit_code: number | null;
  signal: number | null;
  ended_at: number;
  error?: Pick<ErrorBody, "code" | "message" | "hint">;
  /** The time limit that it met was its host's, as when a rental ends, and not its own. */
  is_cut_short?: boolean;
  /** The time limit that it met was its `stall_sec`. */
  is_stalled?: boolean;
  /** Given for a run that died of KILL, or whose shell says that its command did. */
  oom_killer_ran?: boolean;
  /** A disk that the run writes to was full when it ended. */
  disk_full?: boolean;
  /** What Slurm made of a run that did not simply succeed. The runner turns it into the two fields below. */
  slurm?: { state: string | null; said: string; requeued_as?: string };
  /** How the run ended, where that was the doing of the node's scheduler. */
  interruption?: { lifecycle: "failed" | "cancelled"; error: ErrorBody };
  /** The run that the node itself has put in this one's place. */
  successor?: string;
}

interface Sizes {
  log_size: number;
  metrics_size: number;
  metrics_stamp: string;
}

interface Alive extends Sizes {
  state: "alive";
  started: RunStart;
  age_sec: number;
  stopping: boolean;
  /** When the node ends it, whether or not a broker is there. */
  deadline: number | null;
  /** Since when its GPUs have been idle. */
  idle_since?: number | null;
  /** What it waits for while its node has suspended it. */
  held?: string;
}

export type RunState =
  & { id: string }
  & (
    /** The node has no record of the run. With `may_reappear`, the record may only be out of sight for a while. */
    | { state: "unknown"; has_processes: boolean; may_reappear?: boolean }
    /** Definite: the run has not started, and this request will never start it. */
    | { state: "refused"; error: Pick<ErrorBody, "code" | "message" | "hint"> }
    | { state: "pending"; reason: string }
    | Alive
    | { state: "over"; started: RunStart | null; outcome: RunOutcome } & Sizes
  );
