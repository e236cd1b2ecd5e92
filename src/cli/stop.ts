import { reportJobOrSweep } from "./sweep_text.ts";
import type { Command } from "commander";
import { z } from "zod";
import { invalidArgument } from "../errors/error.ts";
import { findJob, latestAttempt } from "../jobs/attempt_store.ts";
import { refresh } from "../jobs/follow.ts";
import { writeOff } from "../jobs/stop.ts";
import { jobView } from "../jobs/view.ts";
import { awaitAttempt } from "../tools/await_job.ts";
import { manageGpuJob } from "../tools/manage_gpu_job.ts";
import { defineTool } from "../tools/tool.ts";
import { jobLines } from "./job_text.ts";
import { progress } from "./output.ts";
import { confirmOrExit } from "./prompt.ts";
import { toolFlags, withSession } from "./session.ts";

/** Not offered to agents: it takes a human's word in place of proof. */
const abandonJob = defineTool({
  name: "abandon_job",
  description: "Give up on a job whose host is gone for good.",
  returns: "A job",
  scope: "run",
  changes: true,
  input: z.strictObject({ job_id: z.string() }),
  async run({ job_id }, { broker }) {
    const found = await findJob(broker.db, await broker.policy.ref(), job_id);
    await refresh(broker, [found]);
    const job = (await latestAttempt(broker.db, found.jobId))!;
    const { phase } = job;
    if (!(phase.stage === "placed" ? phase.unreachable : phase.stage === "over" && phase.outputsError)) {
      throw invalidArgument(`Nothing about ${job.jobId} is out of reach.`, "Stop it without --abandon.");
    }
    return jobView(await writeOff(broker, job, "A human gave up on the job's host."));
  },
});

export function define(command: Command): void {
  command.argument("<id>", "an id, or its last characters")
    .option("--abandon", "write off a job whose host is gone for good, with any outputs that are not home")
    .option("--yes", "abandon without asking");
  const flags = toolFlags(command, manageGpuJob, { only: ["grace_sec"] });
  withSession(command, async (session) => {
    const { broker } = session;
    const [job_id] = command.args;
    if (command.opts().abandon) {
      await confirmOrExit("If the host comes back, the job may still be running there. Abandon it?", command.opts());
      return session.report(await session.call(abandonJob, { job_id }), jobLines);
    }
    const result = await session.call(manageGpuJob, { ...flags(), action: "stop", job_id });
    if (!("job_id" in result)) return await reportJobOrSweep(session, result);
    if (result.job_lifecycle !== "stopping" || !result.reachable) return session.report(result, jobLines);
    progress("sent TERM; KILL follows after the grace period");
    const stopping = (await latestAttempt(broker.db, result.job_id))!;
    const ended = await awaitAttempt(
      { broker },
      stopping,
      Infinity,
      ({ phase }) => phase.stage !== "placed" || "unreachable" in phase,
    );
    session.report({ status: result.status, action: result.action, ...jobView(ended) }, jobLines);
  });
}
