import type { RunState } from "../../runners/run.ts";
import type { Changes, Collected, MetricFiles } from "./files.ts";

/** What a host says, without being asked again, when a job that somebody waits for has ended. */

export interface EndQuery {
  wait_sec: number;
  /** For a host with a copy of the project: where the files are that come home. */
  fetch: { workspace: string; roots: string[]; output_dir: string; exclude: string[] } | null;
}

/** Each part is the answer to a request that the broker would otherwise make. */
export interface EndReply {
  state: RunState;
  metric_files: MetricFiles;
  collected?: Collected | null;
  /** What the job may have changed in the workspace. */
  changes?: Changes;
  /** The small files that came along: `log`, `metrics`, and `workspace/PATH` for those in `changes`. */
  sizes: [name: string, size: number][];
}
