import type { Link } from "./channel/link.ts";
import type { EndReports } from "./end_reports.ts";
import type { GpuReader } from "./gpus/reader.ts";

/** What a process keeps for one address, whatever the policy says of the node there. */
export interface Connection {
  link: Link;
  gpus: GpuReader;
  ends: EndReports;
  /** Grows whenever a run on the node may have changed. */
  hints: { count: number };
}
