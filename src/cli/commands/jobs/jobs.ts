import type { Command } from "commander";
import { listGpuJobs } from "../../../tools/jobs/list_gpu_jobs.ts";
import { toolFlags } from "../../flags.ts";
import { jobsTable } from "../../render/job_text.ts";
import { styled } from "../../render/output.ts";
import { mentionRentals } from "../../render/rental_text.ts";
import { withSession } from "../../session.ts";

export function define(command: Command): void {
  const flags = toolFlags(command, listGpuJobs, { descriptions: { sweep_id: "Only the runs of this sweep" } });
  withSession(command, async (session) => {
    await mentionRentals(session);
    const result = await session.callForAll(listGpuJobs, flags(), "jobs", command.opts().limit ?? 1);
    session.report(result, ({ jobs, next_cursor, note }) => [
      ...(jobs.length ? jobsTable(jobs) : ["No jobs."]),
      ...(note ? [styled("yellow", note)] : []),
      ...(next_cursor ? [styled("dim", "There are more; raise --limit to see them.")] : []),
    ]);
  });
}
