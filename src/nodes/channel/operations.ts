import type { RunSpec, RunState } from "../runners/run.ts";
import type { EndQuery, EndReply } from "./replies/end.ts";
import type { Built, EnvironmentState } from "./replies/environment.ts";
import type {
  Changes,
  Collected,
  LocalFile,
  MetricFiles,
  ScanFindings,
  Synced,
  SyncedEntry,
  Wanted,
} from "./replies/files.ts";
import type { Checkup, Held, Holder, HostFacts, HostProcess, HostSpace, RawReading } from "./replies/host.ts";
import type { Forwarded, ModelState, ReservationUse, TaskState } from "./replies/tasks.ts";

type Nothing = Record<string, never>;
type OfRun = { id: string };
type InWorkspace = { workspace: string };

/** A file from home, and the stamp of the host's copy that it may replace. */
type Incoming = InWorkspace & LocalFile & { replaces: string | null };

interface CleanRequest extends InWorkspace {
  project: string;
  remove: boolean;
  listed_at: number;
  is_busy: boolean;
  done_runs: string[];
  free_copies: string[];
  deleted_at_home: string[];
  environments: string[];
  exclude: string[];
}

/** Everything that a host can be asked, with its arguments and its result. `onhost/ops.py` has the same names. */
export interface Operations {
  // The host
  hello(args: Nothing): HostFacts;
  ping(args: Nothing): void;
  sees(args: { path: string; content: string }): boolean;
  checkup(args: { paths: string[] }): Checkup;
  count_cores(args: Nothing): { total: number; free: number };
  rental_timer(args: { is_use?: boolean }): { deadline: number; has_key: boolean; python: string } | null;
  prune(args: Nothing): void;
  list_held(args: InWorkspace & { project: string }): Held;
  clean(args: CleanRequest): HostSpace;

  // GPUs
  nvidia_smi(args: { queries: string[][]; uuids: string[]; timeout_sec: number }): RawReading;
  leases(args: { uuids: string[] }): Record<string, Holder | undefined>;
  processes(args: { pids: number[]; run_ids: string[] }): HostProcess[];
  signal_process(args: { process: HostProcess; signal: number }): boolean;

  // Runs
  start(args: { spec: RunSpec; secrets: Record<string, string> }): RunState;
  /** Answered when the run has ended. The reply's body has the files in `sizes`. Null if it has not ended in time. */
  report_end(args: OfRun & EndQuery): EndReply | null;
  inspect(args: { ids: string[] }): RunState[];
  report_or_forbid(args: OfRun): RunState;
  stop(args: OfRun & { grace_sec: number }): void;
  /** The reply's body has the bytes. */
  read(args: OfRun & { file: string; offset: number; length: number }): { size: number };
  mark_home(args: OfRun): void;
  find_runs(args: { job_id: string }): string[];

  // Slurm
  slurm_start(args: { spec: RunSpec; secrets: Record<string, string> }): RunState;
  /** `clusters` is for the runs whose own record does not name theirs. */
  slurm_inspect(args: { ids: string[]; clusters?: string }): RunState[];
  slurm_report_or_forbid(args: OfRun & { clusters?: string }): RunState;
  slurm_stop(args: OfRun & { grace_sec: number; has_started: boolean; clusters?: string }): void;
  sinfo(args: { partition?: string; clusters?: string; max_age_sec: number }): string;
  count_pending(args: { partition?: string; clusters?: string; max_age_sec: number }): number;
  test_submission(args: { options: string[] }): string;
  python_of_modules(args: { modules: string[] }): string;

  // Snapshots and working folders
  missing_blobs(args: { hashes: string[] }): string[];
  /** The request's body has the blobs, one after another. */
  put_blobs(args: { sizes: number[] }): void;
  has_tree(args: { key: string }): boolean;
  build_tree(args: { key: string; files: unknown[][]; links: unknown[][] }): void;
  has_layout(args: { key: string }): boolean;
  put_layout(args: { key: string; items: unknown[][]; head: object }): void;
  /** The request's body has the new blobs. False if the host lacks the `earlier` layout. */
  amend_layout(
    args: {
      key: string;
      earlier: string;
      blobs: unknown[][];
      blob_count: number;
      others: unknown[][];
      head: object;
      sizes: number[];
    },
  ): boolean;
  /** The script is the request's body, or else a file of the layout `key`. */
  scan(args: { python: string; hash: string; key?: string; modules?: string[] }): ScanFindings;
  make_spare(args: OfRun): void;
  collect(args: OfRun & { moment: "running" | "requeue" | "end"; again?: boolean }): Collected | null;
  find_metric_files(args: OfRun & { is_over: boolean; is_last_use: boolean }): MetricFiles;

  // Workspaces
  touched_paths(args: InWorkspace & { name: string; paths: string[] }): string[] | null;
  synced_files(
    args: InWorkspace & {
      roots: string[];
      paths: string[];
      since: number[] | null;
      with_job_folders: boolean;
      input_folders: string[];
    },
  ): Synced;
  held_files(args: InWorkspace & { paths: string[]; expected: number }): string[];
  drop_files(args: InWorkspace & { paths: string[]; roots: string[] }): void;
  drop_outdated(args: InWorkspace & OfRun & { path: string }): void;
  offer_files(args: InWorkspace & { files: { path: string; source: string }[] }): Wanted[];
  /** The request's body has the bytes from `offset` on. `hash` comes with the last piece. */
  receive_file(args: Incoming & { offset: number; hash: string | null }): boolean;
  receive_link(args: Incoming & { hash: string }): boolean;
  list_changes(
    args: InWorkspace & {
      paths: string[];
      roots: string[];
      run: string | null;
      exclude: string[];
      again_since: number | null;
    },
  ): Changes;
  /** The bytes come as chunks before the reply. */
  send_file(
    args: InWorkspace & { run: string | null; path: string; stamp: string; size: number; offset: number },
  ): { hash: string | null };
  /** An entry without a stamp makes the host forget that path. */
  note_synced(args: InWorkspace & { entries: (SyncedEntry | { path: string; stamp: null })[] }): void;

  // Environments
  find_python(args: { candidates: string[] }): string;
  environment_state(args: { key: string; wait_sec: number }): EnvironmentState;
  check_driver(args: Pick<Built, "torch">): void;
  has_installer(args: { name: string }): { is_there: boolean; machine: string };
  drop_installer_parts(args: { hashes: string[] }): void;

  // Inference
  renew(args: OfRun & { ttl_sec: number }): void;
  /** The request's body has the payload. */
  submit_task(args: OfRun & { task: string; workload: string }): void;
  /** The reply's body has the output. */
  task_result(
    args: OfRun & { task: string; wait_sec: number; offset: number; length: number; text_bytes: number },
  ): TaskState;
  cancel_task(args: OfRun & { task: string }): void;
  /** The request's body is an HTTP request. The server's answer comes as chunks before the reply, paced by credit. */
  forward(args: OfRun & { workload: string; max_requests: number }): Forwarded;
  await_model(args: OfRun & { workload: string; wait_sec: number }): ModelState;
  close_if_idle(args: OfRun & { idle_sec: number }): boolean;
  reservation_use(args: OfRun): ReservationUse;
}

export type Operation = keyof Operations;
export type ArgsOf<Op extends Operation> = Parameters<Operations[Op]>[0];
export type ResultOf<Op extends Operation> = ReturnType<Operations[Op]>;
