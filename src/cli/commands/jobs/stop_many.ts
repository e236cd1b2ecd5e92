import { BrokerError, type ErrorBody, orError } from "../../../errors/error.ts";
import type { JobView } from "../../../jobs/report/view.ts";
import { countsText, type SweepView } from "../../../sweeps/view.ts";
import { manageGpuJob } from "../../../tools/jobs/manage_gpu_job.ts";
import { jobsTable } from "../../render/job_text.ts";
import { errorLines, Exit, progress } from "../../render/output.ts";
import type { Session } from "../../session.ts";
import { withWorkloadHint } from "./workload_hint.ts";

/** One id that is wrong keeps no other from being stopped. */
export async function stopMany(
  session: Session,
  ids: string[],
  { flags, untilStopped }: { flags: object; untilStopped(job: JobView): Promise<JobView> },
): Promise<void> {
  const [asked, sweeps, errors]: [JobView[], SweepView[], ErrorBody[]] = [[], [], []];
  for (const [index, job_id] of ids.entries()) {
    progress(`stopping ${index + 1} of ${ids.length}`);
    const result = await orError(session.call(manageGpuJob, { ...flags, action: "stop", job_id }));
    if (result instanceof BrokerError) errors.push((await withWorkloadHint(session, job_id, result)).body);
    else if ("job_id" in result) asked.push(result);
    else sweeps.push(result);
  }
  const jobs: JobView[] = [];
  for (const job of asked) jobs.push(await untilStopped(job));
  session.report({ jobs, sweeps, errors }, () => [
    ...(ids.length ? [] : ["Nothing is active."]),
    ...(jobs.length ? jobsTable(jobs) : []),
    ...sweeps.map((sweep) => `${sweep.sweep_id}  ${countsText(sweep)}`),
    ...errors.flatMap((error) => errorLines(error)),
  ]);
  if (errors.length) throw new Exit(1);
}
