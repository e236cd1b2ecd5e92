import { z } from "zod";
import { TIMED_OUT, within } from "../../base/async.ts";
import { BrokerError, invalidArgument } from "../../errors/error.ts";
import type { Attempt } from "../../jobs/attempt.ts";
import { cadenceFor, restarted } from "../../jobs/cadence.ts";
import { withNumberInLine } from "../../jobs/report/line.ts";
import { type JobView, jobView, reservationKey } from "../../jobs/report/view.ts";
import { graceOf } from "../../jobs/request.ts";
import { retryRefusedLogins } from "../../jobs/schedule/refused_logins.ts";
import {
  advance,
  atStages,
  changeAttempt,
  findJob,
  forgetDependencies,
  latestAttempt,
  runsAt,
} from "../../jobs/store.ts";
import { retryJob } from "../../jobs/submit/retry.ts";
import { refresh } from "../../jobs/track/follow.ts";
import { requestStop } from "../../jobs/track/stop.ts";
import { despiteStoreFault } from "../../jobs/track/unsaved.ts";
import { retrySweep } from "../../sweeps/retry.ts";
import { findSweep, fullIdOf, isSweepId } from "../../sweeps/store.ts";
import { stopSweep } from "../../sweeps/sweep.ts";
import { type SweepView, sweepView } from "../../sweeps/view.ts";
import { grace_sec, id, jobParameters, LAUNCH_SUBJECTS, reason, seconds, word } from "../parameters.ts";
import { ownScope } from "../subjects.ts";
import { type CallContext, defineTool, type ToolContext } from "../tool.ts";
import { awaitAttempt } from "./await_job.ts";

/** Most jobs end at once on TERM, and then `stop` can say so. */
const STOP_WAIT_MS = 400;

const input = z.strictObject({
  action: word(["status", "stop", "retry", "finish", "update_cadence"]).default("status").describe("Default status"),
  job_id: id.optional().describe("A job or a sweep. Default: the only active job"),
  host: id.optional().describe("For retry: another host"),
  queue: z.boolean().optional().describe("For retry: wait in line for a GPU"),
  args: jobParameters.args.describe("For retry: in place of the earlier ones"),
  inputs: jobParameters.inputs.describe("For retry: in place of the earlier ones"),
  time_limit_sec: jobParameters.time_limit_sec.describe("For retry"),
  min_vram_gb: jobParameters.min_vram_gb.describe("For retry"),
  share_vram_gb: jobParameters.share_vram_gb.describe("For retry"),
  max_restarts: jobParameters.max_restarts.describe("For retry"),
  resume_args: jobParameters.resume_args.describe("For retry"),
  on_time_limit: jobParameters.on_time_limit.describe("For retry"),
  stall_sec: jobParameters.stall_sec.describe("For retry"),
  priority: jobParameters.priority.describe("For retry"),
  rent: jobParameters.rent.describe("For retry"),
  grace_sec: grace_sec.describe("For stop: from the signal to KILL. Default: the job's own"),
  cadence_hint_sec: seconds.optional().describe("For update_cadence"),
  reason: reason.optional().describe("For update_cadence"),
  reservation_key: id.optional().describe("Instead of job_id"),
  expected_duration_sec: seconds.optional().describe("For gpu-mcp; no effect"),
  early_poll_reason: reason.optional().describe("For gpu-mcp; no effect"),
});
type Input = z.output<typeof input>;

/** The job that holds the reservation key, or else the caller's only active job. */
async function findUnnamedJob(context: CallContext, { reservation_key }: Input): Promise<Attempt> {
  const { broker } = context;
  const ref = reservation_key ? await broker.policy.ref() : await ownScope(context);
  const active = await atStages(broker.db, ref, reservation_key ? ["placed"] : ["placed", "waiting"], 1000);
  const holdsKey = ({ phase }: Attempt): boolean =>
    phase.stage === "placed" &&
    (phase.started?.gpus ?? []).some(({ index }) =>
      reservationKey(phase.placement.target.id, index) === reservation_key!.toLowerCase()
    );
  const found = reservation_key ? active.filter(holdsKey) : active;
  if (found.length === 1) return found[0];
  const hint = "Name one; list_gpu_jobs, or `gpubroker jobs`, shows the ids.";
  if (found.length) {
    throw invalidArgument(`Several jobs are active: ${found.slice(0, 10).map(({ jobId }) => jobId).join(", ")}.`, hint);
  }
  throw new BrokerError("JOB_NOT_FOUND", reservation_key ? `No job holds ${reservation_key}.` : "No job is active.", {
    hint,
  });
}

async function current({ broker, deadline }: ToolContext, job: Attempt): Promise<Attempt> {
  const refreshed = await within(refresh(broker, [job]), deadline);
  const [seen = job] = refreshed === TIMED_OUT ? [] : refreshed;
  if (seen.unsaved) return seen;
  return await latestAttempt(broker.db, job.jobId) ?? job;
}

async function act(context: ToolContext, job: Attempt, input: Input): Promise<[status: string, Attempt]> {
  const { broker, caller, deadline } = context;
  if (input.action === "stop") {
    if (job.phase.stage === "over") {
      if (job.phase.stopReason === "dependency_failed") await forgetDependencies(broker.db, job.jobId);
      return ["stop_not_needed", job];
    }
    const stopping = await current(context, await requestStop(broker, job, input.grace_sec ?? graceOf(job.request)));
    if (stopping.unsaved) return ["stop_requested", stopping];
    const isOver = ({ phase }: Attempt): boolean => phase.stage === "over";
    return [
      "stop_requested",
      await awaitAttempt(context, stopping, Math.min(deadline, Date.now() + STOP_WAIT_MS), isOver),
    ];
  }
  const now = await current(context, job);
  switch (input.action) {
    case "status":
      return [
        "ok",
        await changeAttempt(
          broker.db,
          now,
          ({ phase, cadence }) => phase.stage === "over" ? {} : { cadence: restarted(cadence) },
        ).catch((error) => despiteStoreFault(broker, error)),
      ];
    case "retry":
      return [
        "retried",
        await retryJob(broker, now, { ...input, upload: context.upload }, {
          policy: await context.policy(),
          owner: caller.user,
          key: null,
          deadline,
        }),
      ];
    case "finish":
      if (now.phase.stage !== "over") {
        throw invalidArgument(`${now.jobId} is not over.`, "Stop it first, or wait for it.");
      }
      return ["finished", await advance(broker.db, now, { kind: "acknowledge" })];
    case "update_cadence":
      if (!input.cadence_hint_sec || !input.reason?.trim()) {
        throw invalidArgument("update_cadence needs cadence_hint_sec and a reason.", "Pass both.");
      }
      return [
        "ok",
        await changeAttempt(broker.db, now, () => ({ cadence: cadenceFor(now.request.role, input.cadence_hint_sec) })),
      ];
  }
}

type Managed<View> = View & { status: string; action: string };

async function manageSweep(
  context: ToolContext,
  id: string,
  input: Input,
): Promise<Managed<SweepView>> {
  const { action } = input;
  const { broker, deadline, upload } = context;
  const sweep = await findSweep(broker.db, await broker.policy.ref(), id);
  if (action === "update_cadence") throw invalidArgument("A sweep has no cadence.", "Wait for it with wait_for_jobs.");
  if (action === "stop") await stopSweep(broker, sweep, input.grace_sec);
  const isIdleRetry = action === "retry" &&
    await retrySweep(broker, await context.policy(), sweep, { ...input, upload }) === 0;
  await within(
    refresh(broker, await runsAt(broker.db, id, ["placed"])),
    Math.min(deadline, Date.now() + 3000),
  );
  const status = { status: "ok", stop: "stop_requested", retry: "retried", finish: "finished" }[action];
  const view = await sweepView(broker.db, sweep);
  if (isIdleRetry) view.warnings = ["No run had failed or was stopped, so none is repeated.", ...view.warnings ?? []];
  return { status, action, ...view };
}

export const manageGpuJob = defineTool({
  name: "manage_gpu_job",
  description:
    "Status of a job or sweep, or stop it (TERM, then KILL), retry it with the current code (of a sweep: the " +
    "failed runs; it revives what the failure cancelled), finish it (acknowledge the result) or update its cadence. To wait, use wait_for_jobs.",
  returns:
    "A [job](#jobs) or a [sweep](#sweeps), with `status` `ok`, `stop_requested`, `stop_not_needed`, `retried` or `finished`",
  scope: "run",
  changes: ({ action }) => action !== "status",
  startsWork: ({ action }) => action === "retry",
  input,
  subjects: { job_id: { use: ({ action }) => action === "status" ? "see" : "change" }, inputs: LAUNCH_SUBJECTS.inputs },
  complete: async (input, context) => ({
    ...input,
    job_id: input.job_id ?? (await findUnnamedJob(context, input)).jobId,
  }),
  async run(input, context): Promise<Managed<JobView> | Managed<SweepView>> {
    const { db, policy } = context.broker;
    if (input.action === "status") await retryRefusedLogins(context.broker);
    const ref = await policy.ref();
    const job_id = await fullIdOf(db, ref, input.job_id!);
    if (isSweepId(job_id)) return await manageSweep(context, job_id, input);
    const job = await findJob(db, ref, job_id);
    const [status, attempt] = await act(context, job, input);
    return { status, action: input.action, ...jobView(await withNumberInLine(db, attempt)) };
  },
});
