import type { OwnPaths } from "../../runners/run.ts";

/** What a host says about the files in a working folder or a workspace. */

/** What a host says after taking a job's own files out of its working folder. */
export interface Collected {
  own: OwnPaths;
  deleted?: OwnPaths;
  /** Checkpoints of the user's checkout that the job read, in a folder that also has its own or its inputs' files. */
  old_checkpoints?: string[];
  /** Where the files that fetch_exclude names stay. */
  kept?: { folder: string; bytes: number } | null;
  clashes?: string[];
  /** The first few entries that could not be taken out, and how many there are. */
  left?: LeftOut[];
  left_count?: number;
  /** Those of them that the working folder is kept for. */
  unreadable?: string[];
  /** The largest file that the output folder's disk had no room for. */
  without_room?: [path: string, size: number] | null;
}

/** A file that may hold metrics, as the host sees it now. */
export interface MetricFile {
  /** `metrics`, `log`, `work/PATH` or `output/PATH`. */
  name: string;
  size: number;
  /** Size, time and inode, with colons between them. */
  stamp: string;
  written_at: number;
  /** How many bytes the file had before the job appended to it. */
  inherited?: number;
}

export interface MetricFiles {
  files: MetricFile[];
  /** The job is over, and made no files of its own. */
  is_empty: boolean;
}

export interface ScanFindings {
  syntax_error: { line: number; message: string } | null;
  shell_outs: { line: number; call: string }[];
}

export interface Changes {
  files: RemoteFile[];
  /** What the job has deleted, and may go here too once `files` have arrived. */
  deleted: SyncedEntry[];
  skipped: (LeftOut & { changed_at: number })[];
  excluded_bytes: number;
  now: number;
  folder: string;
  conflicts: SyncedEntry[];
  active_output_dirs: (string | null)[];
}

/** An entry that cannot come home as it is. */
export interface LeftOut {
  path: string;
  reason: string;
}

export interface RemoteFile {
  path: string;
  size: number;
  stamp: string;
  written_at: number;
  changed_at: number;
  executable: boolean;
  link: string | null;
  open: boolean;
  synced: SyncedEntry | null;
}

/** What was last synced for a path. The host keeps these. */
export interface SyncedEntry {
  path: string;
  /** The host's stamp of the file. */
  stamp: string;
  /** SHA-256, or "link:" and the target. */
  hash: string;
  /** This machine's stamp of its copy, which saves hashing it again. */
  source: string | null;
  /** Where the copy is, if a local file of other content has its name. */
  kept_as?: string;
  changed_at?: number;
}

export interface Wanted {
  path: string;
  /** Of what the host has under that name. */
  stamp: string | null;
  /** Null if that is not known to be safe at home. */
  synced: SyncedEntry | null;
  offset: number;
}

export interface Synced {
  /** The host's copies, with the stamp that each had at home when it was synced. */
  files: [path: string, source: string][];
  /** In the host's record. What is noted after it is listed next time, whatever is asked for. */
  position: number[];
  input_folders: string[];
}
/** A file at home, as a host is told of it. */
export interface LocalFile {
  path: string;
  source: string;
  size: number;
  executable: boolean;
  /** Epoch seconds. */
  written_at: number;
  link?: string;
}
