import type { Command } from "commander";
import { listGpuJobs } from "../tools/list_gpu_jobs.ts";
import { jobsTable } from "./job_text.ts";
import { styled } from "./output.ts";
import { mentionRentals } from "./rental_text.ts";
import { toolFlags, withSession } from "./session.ts";

export function define(command: Command): void {
  const flags = toolFlags(command, listGpuJobs);
  withSession(command, async (session) => {
    await mentionRentals(session);
    const result = await session.callForAll(listGpuJobs, flags(), "jobs", command.opts().limit ?? 1);
    session.report(result, ({ jobs, next_cursor }) => [
      ...(jobs.length ? jobsTable(jobs) : ["No jobs."]),
      ...(next_cursor ? [styled("dim", "There are more; raise --limit to see them.")] : []),
    ]);
  });
}
