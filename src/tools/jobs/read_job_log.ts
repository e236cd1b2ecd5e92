import { z } from "zod";
import { TIMED_OUT, within } from "../../base/async.ts";
import { isFullId } from "../../base/ids.ts";
import { findServerLog } from "../../inference/server_log.ts";
import { buildOf, placementOf } from "../../jobs/attempt.ts";
import { attemptWithLog, type LogPage, logSource, readLog } from "../../jobs/report/log.ts";
import { findJob } from "../../jobs/store.ts";
import { unreachable } from "../../nodes/channel/channel.ts";
import { findSweep, fullIdOf, isSweepId } from "../../sweeps/store.ts";
import { tellingRun } from "../../sweeps/view.ts";
import { id } from "../parameters.ts";
import { defineTool } from "../tool.ts";

export interface JobLog extends LogPage {
  job_id: string;
  attempt?: number;
  of_build?: true;
  server_running?: boolean;
}

export const readJobLog = defineTool({
  name: "read_job_log",
  description: "The end of a job's log, or a page from offset, without colour codes or progress-bar redraws.",
  returns:
    "`job_id`, `attempt` (each has a log of its own), `text`, `next_offset`, `size` (bytes), and `searched_from` if time ran out before a search reached the start. `of_build` is true while the text is the output of the environment's build; the job's own log then starts at offset 0 again. With a `reservation_id` or a model's name as `job_id`, the log is the model server's, and `server_running` says whether it can still grow",
  scope: "read",
  changes: false,
  input: z.strictObject({
    job_id: id.describe("For a sweep: a run that failed, else one that runs, else the best"),
    tail_lines: z.int().positive().default(50).describe("Default 50"),
    offset: z.int().nonnegative().optional().describe("Read forward from this byte; pass next_offset to go on"),
    contains: z.string().max(1000).optional().describe("Only lines with this text"),
  }),
  subjects: { job_id: { kinds: ["work", "reservation"], use: "read" } },
  async run({ job_id, tail_lines, offset, contains }, { broker, deadline }): Promise<JobLog> {
    const { db } = broker;
    const ref = await broker.policy.ref();
    const fullId = await fullIdOf(db, ref, job_id);
    const query = { tailLines: tail_lines, offset, contains, deadline: Date.now() + 0.8 * (deadline - Date.now()) };
    const server = isFullId(fullId, "job") || isSweepId(fullId) ? null : await findServerLog(broker, job_id);
    if (server) return { job_id: server.id, ...await readLog(server.source, query), server_running: !server.isOver };
    const latest = isSweepId(fullId)
      ? await tellingRun(db, await findSweep(db, ref, fullId))
      : await findJob(db, ref, fullId);
    const job = await attemptWithLog(db, latest);
    const [placement, build] = [placementOf(job), buildOf(job)];
    const page = await within(readLog(logSource(broker, job), query, placement?.tree), deadline);
    if (page === TIMED_OUT) {
      throw unreachable((placement ?? build)!.target.id, "the log did not arrive within sync_timeout_sec.");
    }
    return { job_id: job.jobId, attempt: job.number, ...page, of_build: build ? true : undefined };
  },
});
