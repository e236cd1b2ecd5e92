import type { Command } from "commander";
import { sleep } from "../../../base/async.ts";
import { isFullId } from "../../../base/ids.ts";
import { stateFolder } from "../../../base/state_folder.ts";
import { stopUnrecorded } from "../../../broker/stop_unrecorded.ts";
import { BrokerError, orError } from "../../../errors/error.ts";
import type { JobView } from "../../../jobs/report/view.ts";
import { DEFAULT_GRACE_SEC } from "../../../jobs/request.ts";
import { type Target, targetsOf } from "../../../nodes/target.ts";
import { StoreFault } from "../../../store/db.ts";
import { abandonJob } from "../../../tools/jobs/abandon_job.ts";
import { manageGpuJob } from "../../../tools/jobs/manage_gpu_job.ts";
import { viewActive } from "../../../tools/shell/views.ts";
import { toolFlags } from "../../flags.ts";
import { jobLines } from "../../render/job_text.ts";
import { print, printJson, progress } from "../../render/output.ts";
import { confirmOrExit } from "../../render/prompt.ts";
import { reportJobOrSweep } from "../../render/sweep_text.ts";
import { type Session, withSession } from "../../session.ts";
import { stopMany } from "./stop_many.ts";
import { withWorkloadHint } from "./workload_hint.ts";

const ASK_EVERY_MS = 200;

async function approvedTargets({ broker }: Session): Promise<Target[]> {
  const policy = await orError(broker.policy.approved());
  return policy && !(policy instanceof BrokerError) ? targetsOf(policy, broker.access, broker) : [];
}

/** For a job that the store has no answer about. `why` is the store's error, which stands if no host has the job either. */
async function stopOnHosts(command: Command, why: BrokerError, others: Target[] = []): Promise<void> {
  const [jobId] = command.args;
  const { graceSec = DEFAULT_GRACE_SEC, json, abandon } = command.optsWithGlobals();
  if (abandon || command.args.length !== 1 || !isFullId(jobId, "job")) throw why;
  const { hosts, silent } = await stopUnrecorded(stateFolder(), { jobId, graceSec: Number(graceSec), others });
  if (hosts.length === 0) {
    const unasked = silent.length ? `, but ${silent.join(", ")} could not be asked` : "";
    throw BrokerError.from({ ...why.body, message: `${why.message} No host was found to run that job${unasked}.` });
  }
  const warnings = [`The job was found on its host, and its ending will not be on record. ${why.message}`];
  if (!json) return print(`${jobId} is stopping on ${hosts[0]}.`, ...warnings);
  printJson({
    status: "stop_requested",
    action: "stop",
    job_id: jobId,
    job_lifecycle: "stopping",
    host: hosts[0],
    warnings,
  });
}

/** Asks the host, and not the store, which may be unable to record the ending. */
async function untilStopped(session: Session, job: JobView): Promise<JobView> {
  while (job.job_lifecycle === "stopping" && !job.host_error) {
    progress("sent its signal; KILL follows after the grace period");
    await sleep(ASK_EVERY_MS);
    job = await session.call(manageGpuJob, { job_id: job.job_id }) as JobView;
  }
  return job;
}

export function define(command: Command): void {
  command.argument("[id...]", "jobs or sweeps: their names, their ids, or the ids' last characters")
    .option("--all", "every job and sweep of the project that has not ended; through a server, your own")
    .option("--abandon", "write off a job whose host is gone for good, with any outputs that are not home")
    .option("--yes", "abandon without asking");
  const flags = toolFlags(command, manageGpuJob, { only: ["grace_sec"] });
  withSession(command, async (session) => {
    const [job_id] = command.args;
    const { all, abandon } = command.opts();
    if (Boolean(all) === command.args.length > 0) command.error("error: give either ids or --all");
    if (all || command.args.length > 1) {
      if (abandon) command.error("error: --abandon takes one id");
      const ids = all ? (await session.call(viewActive)).ids : command.args;
      return await stopMany(session, ids, { flags: flags(), untilStopped: (job) => untilStopped(session, job) });
    }
    if (abandon) {
      await confirmOrExit("If the host comes back, the job may still be running there. Abandon it?", command.opts());
      return session.report(await session.call(abandonJob, { job_id }), jobLines);
    }
    const result = await orError(session.call(manageGpuJob, { ...flags(), action: "stop", job_id }));
    if (result instanceof BrokerError) {
      const why = await withWorkloadHint(session, job_id, result);
      if (session.remote || (!(why instanceof StoreFault) && why.code !== "JOB_NOT_FOUND")) throw why;
      return await stopOnHosts(command, why, await approvedTargets(session));
    }
    if (!("job_id" in result)) return await reportJobOrSweep(session, result);
    session.report({ ...await untilStopped(session, result), status: result.status, action: result.action }, jobLines);
  }, (error) => stopOnHosts(command, error));
}
