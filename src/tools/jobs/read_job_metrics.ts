import { z } from "zod";
import { within } from "../../base/async.ts";
import { quote, shorten } from "../../base/text.ts";
import type { Broker } from "../../broker/broker.ts";
import type { Attempt } from "../../jobs/attempt.ts";
import { type Point, thinned } from "../../jobs/metrics/curve.ts";
import { curvesOf } from "../../jobs/metrics/store.ts";
import { findName } from "../../jobs/metrics/summary.ts";
import { findJob, latestAttempt, runsOf } from "../../jobs/store.ts";
import { refresh } from "../../jobs/track/follow.ts";
import { bestRuns } from "../../sweeps/ranking.ts";
import { findSweep, fullIdOf, isSweepId } from "../../sweeps/store.ts";
import { list, text } from "../bounded.ts";
import { fitting, pageOf } from "../paging.ts";
import { cursor, id } from "../parameters.ts";
import { defineTool } from "../tool.ts";

export interface MetricSeries {
  job_id: string;
  name: string;
  points: Point[];
}

const SWEEP_RUNS = 5;
const REFRESH_MS = 3000;

/** The jobs that the texts name. A sweep stands for its best runs. */
export async function jobsNamed({ db, policy }: Broker, texts: string[]): Promise<Attempt[]> {
  const ref = await policy.ref();
  const jobs: Attempt[] = [];
  for (const text of texts) {
    const id = await fullIdOf(db, ref, text);
    const sweep = isSweepId(id) ? await findSweep(db, ref, id) : null;
    if (!sweep) jobs.push(await findJob(db, ref, id));
    else if (sweep.metric) jobs.push(...await bestRuns(db, sweep, SWEEP_RUNS));
    else jobs.push(...await runsOf(db, id, SWEEP_RUNS));
  }
  return [...new Map(jobs.map((job) => [job.jobId, job])).values()];
}

export const readJobMetrics = defineTool({
  name: "read_job_metrics",
  description: "Jobs' curves, over all their attempts. They are thinned, with the extremes and the last point kept.",
  returns:
    "`series[]`: `job_id`, `name`, `points` as `[step, value]`, where a value is null for NaN or infinity; `warnings`",
  scope: "read",
  changes: false,
  input: z.strictObject({
    job_ids: list(id, { least: 1, most: 100 }).describe("A sweep stands for its five best runs"),
    names: list(text(200).min(1), { most: 100 }).optional().describe("Default: all"),
    points: z.int().min(3).default(50).describe("For each series. Default 50, at most 500"),
    cursor,
  }),
  subjects: { job_ids: { use: "see" } },
  async run(input, { broker, deadline }) {
    const named = await jobsNamed(broker, input.job_ids);
    await within(refresh(broker, named), Math.min(deadline, Date.now() + REFRESH_MS));
    const [all, warnings]: [MetricSeries[], string[]] = [[], []];
    for (const { jobId } of named) {
      const job = (await latestAttempt(broker.db, jobId))!;
      const curves = await curvesOf(broker.db, job);
      const known = [...curves.keys()];
      for (const wanted of input.names?.length ? input.names : known) {
        const name = findName(known, wanted);
        if (name === undefined) {
          const others = shorten(known.join(", "), 300) || "none";
          warnings.push(`${jobId} has no metric ${quote(wanted)}. It has: ${others}.`);
          continue;
        }
        all.push({ job_id: jobId, name, points: thinned(curves.get(name)!, Math.min(input.points, 500)) });
      }
      warnings.push(...(job.metrics.warnings ?? []).map((warning) => `${jobId}: ${warning}`));
    }
    const { items: series, next_cursor } = pageOf(all, input.cursor);
    return { series, warnings: warnings.length ? fitting(warnings, 4000) : undefined, next_cursor };
  },
});
