import { z } from "zod";
import { withNumberInLine } from "../../jobs/report/line.ts";
import { jobBrief, jobView } from "../../jobs/report/view.ts";
import { attemptsOf, fillSummaries, findJob, jobBefore } from "../../jobs/store.ts";
import { asLastSeen } from "../../jobs/track/unsaved.ts";
import { allLatestValues, diffJobs } from "../../overview/diff.ts";
import { labelsOf } from "../../overview/labels.ts";
import { settingsOf } from "../../overview/settings.ts";
import { list } from "../bounded.ts";
import { id } from "../parameters.ts";
import { defineView } from "./view.ts";

export const viewJob = defineView({
  name: "view_job",
  description: "A job as the store has it, with its attempts. Unlike a status call, it leaves the job's cadence alone.",
  input: z.strictObject({ job_id: id }),
  subjects: { job_id: { use: "see" } },
  async run({ job_id }, { broker: { db, policy } }) {
    const job = asLastSeen(await findJob(db, await policy.ref(), job_id));
    const attempts = (await attemptsOf(db, job.jobId)).map((attempt) => ({
      ...jobBrief(attempt),
      number: attempt.number,
      message: attempt.phase.stage === "over" ? attempt.phase.error?.message : undefined,
    }));
    return {
      ...jobView(await withNumberInLine(db, job)),
      metrics: Object.fromEntries(allLatestValues(job)),
      gpu_model: settingsOf(job).gpu.get("model"),
      attempts,
      sparklines: job.metrics.series.map(([name, { points }]): [string, number[]] => [name, points]),
    };
  },
});

export const viewChanges = defineView({
  name: "view_changes",
  description: "How a job differs from the job of the same script before it.",
  input: z.strictObject({ job_id: id }),
  subjects: { job_id: { use: "read" } },
  async run({ job_id }, { broker: { db, policy } }) {
    const job = await findJob(db, await policy.ref(), job_id);
    await fillSummaries(db);
    const before = await jobBefore(db, job);
    return { diff: before && await diffJobs(db, [before, job], { withPatches: true }) };
  },
});

export const viewComparison = defineView({
  name: "view_comparison",
  description: "Several jobs with all their settings and last values.",
  input: z.strictObject({ job_ids: list(id, { least: 1, most: 50 }) }),
  subjects: { job_ids: { use: "read" } },
  async run({ job_ids }, { broker: { db, policy } }) {
    const ref = await policy.ref();
    const jobs = await Promise.all([...new Set(job_ids)].map((text) => findJob(db, ref, text)));
    const labels = labelsOf(jobs);
    return {
      jobs: jobs.map((job, index) => {
        const settings = settingsOf(job);
        return {
          ...jobBrief(job),
          label: labels[index],
          values: [...allLatestValues(job)],
          settings: {
            arguments: [...settings.arguments],
            environment: [...settings.environment],
            gpu: [...settings.gpu],
          },
        };
      }),
    };
  },
});
