import { z } from "zod";
import { within } from "../../base/async.ts";
import { parseSince } from "../../base/since.ts";
import { invalidArgument } from "../../errors/error.ts";
import { ACTIVE_LIFECYCLES, FINAL_LIFECYCLES, type Lifecycle } from "../../jobs/attempt.ts";
import { isSameName } from "../../jobs/metrics/source.ts";
import { withNumberInLine } from "../../jobs/report/line.ts";
import { jobBrief } from "../../jobs/report/view.ts";
import { atStages, fillSummaries, movedProjectNote, rankedJobs, recentJobs, storedName } from "../../jobs/store.ts";
import { refresh } from "../../jobs/track/follow.ts";
import { asLastSeen } from "../../jobs/track/unsaved.ts";
import { rankedName } from "../../sweeps/ranking.ts";
import { findSweep } from "../../sweeps/store.ts";
import { fitting } from "../paging.ts";
import { cursor, id, since, word } from "../parameters.ts";
import { defineTool } from "../tool.ts";

/** The keeper keeps the store current. This is for when it has died, and must not wait for a dead host. */
const REFRESH_MS = 1500;
const RUNNING: Lifecycle[] = ["running", "stopping"];

export const listGpuJobs = defineTool({
  name: "list_gpu_jobs",
  description: "This project's jobs in brief, newest first, or best first by a metric.",
  returns:
    "`jobs[]`: `job_id`, `name`, `note`, `owner`, `attempt` (from the second on), `job_lifecycle`, `host`, `gpu_indices`, `script`, `args`, `code_hash`, `commit`, `dirty`, `metrics`, " +
    "`submitted_at`, `runtime_sec`, `sweep_id`, `waiting_for`, `exit_code`, `error_code`, `stop_reason`, `priority`, `share_vram_gb`, `cost_usd`, `outputs`; `note` if the history seems to be under the folder's earlier name",
  scope: "read",
  changes: false,
  input: z.strictObject({
    job_lifecycle: word([...ACTIVE_LIFECYCLES, ...FINAL_LIFECYCLES]).optional(),
    running: z.boolean().optional().describe("Only jobs that are running or stopping"),
    since: since.optional().describe('Only jobs that were active in this time, such as "12h"'),
    mine: z.boolean().optional().describe("Leave out other users' jobs"),
    sweep_id: id.optional(),
    sort_by: z.string().min(1).max(200).optional().describe("A metric; jobs without it are left out"),
    goal: word(["min", "max"]).optional().describe("Which end of sort_by is best. Default: the sweep's, else min"),
    limit: z.int().positive().default(20).describe("Default 20"),
    cursor,
  }),
  subjects: { sweep_id: { use: "see" } },
  async run(input, { broker, caller, deadline }) {
    if (input.running && input.job_lifecycle) {
      throw invalidArgument("Two kinds of job are asked for: running ones, and a lifecycle.", "Leave one of them out.");
    }
    const { db } = broker;
    const ref = await broker.policy.ref();
    const sweep = input.sweep_id === undefined ? undefined : await findSweep(db, ref, input.sweep_id);
    const isRanking = sweep?.metric && input.sort_by && isSameName(sweep.metric, input.sort_by);
    const goal = input.goal ?? (isRanking ? sweep.goal : "min");
    const placed = await atStages(db, ref, ["placed"]);
    await within(refresh(broker, placed), Math.min(deadline, Date.now() + REFRESH_MS));
    if (input.since) await fillSummaries(db);
    const filter = {
      ...ref,
      onlyOwner: input.mine ? caller.user : undefined,
      lifecycles: input.running ? RUNNING : input.job_lifecycle && [input.job_lifecycle],
      since: input.since ? parseSince(input.since)! : undefined,
      sweepId: sweep?.id,
    };
    const metric = isRanking ? rankedName(sweep) : input.sort_by && await storedName(db, filter, input.sort_by);
    const [limit, skip] = [Math.min(input.limit, 200), Number(input.cursor ?? 0)];
    const found = metric
      ? await rankedJobs(db, filter, { metric, goal, skip, limit: limit + 1 })
      : await recentJobs(db, filter, skip || Number.MAX_SAFE_INTEGER, limit + 1);
    const shown = await Promise.all(found.slice(0, limit).map((job) => withNumberInLine(db, asLastSeen(job))));
    const jobs = fitting(shown.map(jobBrief));
    const next = jobs.length < found.length
      ? (input.sort_by ? skip + jobs.length : found[jobs.length - 1].seq)
      : undefined;
    const note = next === undefined && !sweep && !metric ? await movedProjectNote(db, ref) : undefined;
    return { jobs, next_cursor: next?.toString(), note };
  },
});
