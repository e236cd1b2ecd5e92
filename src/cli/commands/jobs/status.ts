import type { Command } from "commander";
import { BrokerError, orError } from "../../../errors/error.ts";
import { viewJob } from "../../../tools/dashboard/view_job.ts";
import { manageGpuJob } from "../../../tools/jobs/manage_gpu_job.ts";
import { jobLines } from "../../render/job_text.ts";
import { styled } from "../../render/output.ts";
import { reportJobOrSweep } from "../../render/sweep_text.ts";
import { withSession } from "../../session.ts";
import { withWorkloadHint } from "./workload_hint.ts";

export function define(command: Command): void {
  command.argument("[id]", "an id, or its last characters; default: the only active job");
  withSession(command, async (session) => {
    const [job_id] = command.args;
    const job = await orError(session.call(manageGpuJob, { job_id }));
    if (job instanceof BrokerError) throw await withWorkloadHint(session, job_id, job);
    if (!("job_id" in job)) return await reportJobOrSweep(session, job);
    const hasCurves = !session.json && Object.keys(job.metrics).length > 0;
    const sparklines = hasCurves ? (await session.call(viewJob, { job_id: job.job_id })).sparklines : [];
    session.report(job, () => [
      ...jobLines(job, sparklines),
      ...(job.error && job.log_tail ? [styled("dim", "The log ends:"), job.log_tail] : []),
    ]);
  });
}
