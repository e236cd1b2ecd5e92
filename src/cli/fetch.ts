import type { Command } from "commander";
import { z } from "zod";
import { formatBytes } from "../base/text.ts";
import { findJob, latestAttempt } from "../jobs/attempt_store.ts";
import { refresh } from "../jobs/follow.ts";
import { bringOutputsHome } from "../jobs/outputs.ts";
import { jobView } from "../jobs/view.ts";
import { defineTool } from "../tools/tool.ts";
import { jobLines } from "./job_text.ts";
import { progress } from "./output.ts";
import { withSession } from "./session.ts";

/** Agents need no such tool: the keeper fetches by itself, and `wait_for_jobs` waits for it. */
const fetchJob = defineTool({
  name: "fetch",
  description: "Bring a job's outputs home now.",
  returns: "A job",
  scope: "run",
  changes: true,
  input: z.strictObject({ job_id: z.string() }),
  async run({ job_id }, { broker }) {
    const found = await findJob(broker.db, await broker.policy.ref(), job_id);
    await refresh(broker, [found]);
    const onProgress = (done: number, total: number): void =>
      progress(`fetching ${formatBytes(done)} of ${formatBytes(total)}`);
    return jobView(
      await bringOutputsHome(broker, (await latestAttempt(broker.db, found.jobId))!, { again: true, onProgress }),
    );
  },
});

export function define(command: Command): void {
  command.argument("<id>", "a job, sweep or rental");
  withSession(
    command,
    async (session) => session.report(await session.call(fetchJob, { job_id: command.args[0] }), jobLines),
  );
}
