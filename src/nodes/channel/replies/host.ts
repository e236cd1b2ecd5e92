import type { SyncedEntry } from "./files.ts";

/** What a host says about itself, its GPUs and its space. */

export interface HostFacts {
  state: string;
  home: string;
  user: string;
  pid: number;
}

export interface RawReading {
  outputs: SmiOutput[];
  load_avg: number;
  visible_devices: string | null;
  memory_kib: { MemTotal: number; MemAvailable?: number };
  /** The leases of the GPUs that were asked about. */
  holders: Record<string, Holder | undefined>;
}

export interface SmiOutput {
  text: string;
  exit_code: number;
}

/** The record in a GPU's lease. It is empty when the holder has a /tmp of its own. */
export interface Holder {
  run_id?: string;
  job_id?: string;
  project_key?: string;
  name?: string;
  user?: string;
  heartbeat_age_sec?: number | null;
  share_vram_gb?: number;
  /** For a shared GPU: all who have a share, this holder among them. */
  shares?: Holder[];
}

export interface HostProcess {
  boot_id: string;
  pid: number;
  start_time: number;
  ppid: number;
  pgid: number;
  owner: string;
  command: string;
  run_id: string | null;
  /** False where nvidia-smi may have meant another process, in an outer pid namespace. */
  same_as_listed: boolean;
}

export interface Checkup {
  confinement: string;
  free_bytes: Record<string, number>;
  kills_at_logout: boolean;
  loses_shared_memory_at_logout: boolean;
}

export interface Held {
  listed_at: number;
  job_ids: string[];
  has_live_runs: boolean;
  copies: SyncedEntry[];
}

export interface HostSpace {
  /** Bytes that were freed, or would be. */
  freed: Partial<Record<FreedKind, number>>;
  kept: Kept[];
  /** All else in gpubroker's folder: what is in use, and what is other projects'. */
  other_bytes: number;
  /** On the disk, afterwards. */
  free_bytes: number;
}

/** Files of which the host has the only copy. */
export interface Kept {
  kind: "not_home" | "fetch_exclude" | "deleted_at_home";
  bytes: number;
  count: number;
  /** The largest. */
  paths: string[];
}

export type FreedKind = "copies" | "runs" | "spares" | "snapshots" | "environments";
