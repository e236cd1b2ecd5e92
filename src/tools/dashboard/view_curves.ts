import { z } from "zod";
import { STEP_NAMES } from "../../jobs/metrics/reader.ts";
import { curvesOf } from "../../jobs/metrics/store.ts";
import { findName } from "../../jobs/metrics/summary.ts";
import { labelsOf } from "../../overview/labels.ts";
import { list, text } from "../bounded.ts";
import { jobsNamed, type MetricSeries } from "../jobs/read_job_metrics.ts";
import { id } from "../parameters.ts";
import { defineView } from "./view.ts";

const MAX_SERIES = 400;

export const viewCurves = defineView({
  name: "view_curves",
  description: "Jobs' curves with all the points that are stored, and a label for each job.",
  input: z.strictObject({
    job_ids: list(id, { least: 1, most: 50 }),
    names: list(text(200).min(1), { most: 100 }).optional(),
  }),
  subjects: { job_ids: { use: "see" } },
  async run(input, { broker }) {
    const jobs = await jobsNamed(broker, input.job_ids);
    const series: MetricSeries[] = [];
    for (const job of jobs) {
      const curves = await curvesOf(broker.db, job);
      const known = [...curves.keys()];
      const names = input.names ?? known.filter((name) => !STEP_NAMES.includes(name));
      for (const name of names.slice(0, Math.floor(MAX_SERIES / jobs.length))) {
        const points = curves.get(findName(known, name) ?? "");
        if (points) series.push({ job_id: job.jobId, name, points });
      }
    }
    const labels = labelsOf(jobs);
    return { series, jobs: jobs.map(({ jobId }, index) => ({ job_id: jobId, label: labels[index] })) };
  },
});
