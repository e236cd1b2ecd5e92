import { sleep, within } from "../base/async.ts";
import { newId } from "../base/ids.ts";
import { quote } from "../base/text.ts";
import { BrokerError, invalidArgument } from "../errors/error.ts";
import type { Policy } from "../policy/parse.ts";
import type { Queries } from "../store/db.ts";
import { bindKey, earlierResult, releaseKey, type RequestKey } from "../store/request_keys.ts";
import { type Attempt, waiting } from "./attempt.ts";
import {
  getAttempt,
  insertAttempts,
  latestAttempt,
  type NewAttempt,
  PENDING_STAGES,
  selectAttempts,
  withdrawAttempt,
} from "./attempt_store.ts";
import { type Cadence, cadenceFor, restarted, type Role } from "./cadence.ts";
import { CLAIM_MS, holdingClaim, newClaimToken } from "./claim.ts";
import type { JobContext } from "./context.ts";
import { recordBlocked, tryToStart } from "./dispatch.ts";
import { NO_METRICS } from "./metrics.ts";
import {
  checkArguments,
  defaultPlaces,
  inputOf,
  type JobInput,
  type JobRequest,
  logOfAttempt,
  namedLog,
  ownLog,
  prepareRequest,
} from "./request.ts";

/** gpu-mcp's parameters for the smoke gate and the cadence. */
export interface RoleInput {
  job_role?: Role;
  async_mode?: boolean;
  expected_duration_sec?: number;
  cadence_hint_sec?: number;
  smoke_job_id?: string;
  smoke_skip_reason?: string;
  smoke_cadence_representative?: boolean;
}

export interface LaunchInput extends JobInput, RoleInput {
  args?: string[];
  queue?: boolean;
  output_file?: string;
}

export interface LaunchOptions {
  policy: Policy;
  owner: string;
  key: RequestKey | null;
  /** When the caller must have an answer. The launch goes on after it. */
  deadline: number;
}

/** A main job needs evidence that it can run, but only when the caller speaks of roles or cadence at all. */
export async function passSmokeGate(
  { db }: JobContext,
  policy: Policy,
  input: RoleInput,
): Promise<{ role: Role; cadence: Cadence }> {
  const role = input.job_role ?? (input.async_mode ? "main" : "one_off");
  const { job_role, expected_duration_sec, cadence_hint_sec, smoke_job_id, smoke_skip_reason } = input;
  const applies = input.smoke_cadence_representative ||
    [job_role, expected_duration_sec, cadence_hint_sec, smoke_job_id, smoke_skip_reason].some((value) =>
      value !== undefined
    );
  const smoke = smoke_job_id ? await latestAttempt(db, smoke_job_id) : undefined;
  const fault = !smoke_job_id
    ? "A main job needs a smoke job first."
    : smoke?.project !== policy.project
    ? `This project has no job ${quote(smoke_job_id)}.`
    : smoke.request.role !== "smoke"
    ? `${smoke_job_id} was not launched with job_role "smoke".`
    : smoke.phase.lifecycle !== "succeeded" &&
      `The smoke job ${smoke_job_id} has not succeeded: it is ${smoke.phase.lifecycle}.`;
  if (role === "main" && applies && fault && !smoke_skip_reason?.trim()) {
    const hint = 'Run a short job with job_role "smoke" and pass its id as smoke_job_id, or give a smoke_skip_reason.';
    throw new BrokerError("SMOKE_REQUIRED", fault, { hint });
  }
  return { role, cadence: cadenceFor(role, cadence_hint_sec, !fault) };
}

export function newAttempt(
  policy: Policy,
  fields: Pick<Attempt, "jobId" | "number" | "owner" | "sweepId" | "request" | "cadence">,
): NewAttempt {
  return {
    ...fields,
    id: newId("attempt"),
    project: policy.project,
    policyPath: policy.path,
    createdAt: Date.now(),
    claimedUntil: 0,
    phase: waiting("its turn"),
    metrics: NO_METRICS,
  };
}

/** A log that another job has been promised may not exist yet. */
async function withUnsharedLog(tx: Queries, { request, jobId, policyPath }: NewAttempt): Promise<JobRequest> {
  const log = ownLog(request.log, jobId);
  if (log === request.log) return request;
  const pending = await selectAttempts(tx, `${PENDING_STAGES} AND sweep_id IS NULL AND policy_path = ?`, [policyPath]);
  return pending.some((other) => other.request.log === request.log) ? { ...request, log } : request;
}

/** Every launch is a queued job that is tried at once. Null if another call with the same key got in first. */
async function submit(
  context: JobContext,
  fresh: NewAttempt,
  { policy, key, deadline }: LaunchOptions,
): Promise<Attempt | null> {
  const { db } = context;
  const token = newClaimToken();
  const attempt = await db.transaction(async (tx) => {
    if (await bindKey(tx, key, fresh.jobId) !== fresh.jobId) return null;
    if (fresh.number > 1 && (await latestAttempt(tx, fresh.jobId))?.number !== fresh.number - 1) return null;
    await insertAttempts(tx, [{
      ...fresh,
      request: await withUnsharedLog(tx, fresh),
      claimedUntil: Date.now() + CLAIM_MS,
    }], token);
    return await getAttempt(tx, fresh.id);
  });
  if (!attempt) return null;
  context.ensureKeeper();
  let isCallerWaiting = true;
  let isWithdrawing = false;
  const trying = holdingClaim(db, attempt.id, token, async () => {
    const blocked = await tryToStart(context, policy, attempt, { isClaimed: true });
    if (!blocked) return;
    // A fault that needs a human is better said now than found in the queue tomorrow.
    isWithdrawing = isCallerWaiting && !(attempt.request.queue && blocked.error.body.retryable);
    if (!isWithdrawing) return void await recordBlocked(context, attempt, blocked);
    const isWithdrawn = await db.transaction(async (tx) => {
      if ((await getAttempt(tx, attempt.id))?.phase.stage !== "waiting") return false;
      await withdrawAttempt(tx, attempt);
      await releaseKey(tx, key);
      return true;
    });
    if (isWithdrawn) throw blocked.error;
  });
  await within(trying, deadline);
  isCallerWaiting = false;
  if (isWithdrawing) await trying;
  return (await getAttempt(db, attempt.id))!;
}

/** The job that a key already stands for, once its own launch has been decided. */
async function repeated({ db }: JobContext, { key, deadline }: LaunchOptions): Promise<Attempt | null> {
  while (true) {
    const id = await earlierResult(db, key);
    if (!id) return null;
    const job = await latestAttempt(db, id);
    if (job && (job.claimedUntil < Date.now() || Date.now() > deadline)) return job;
    await sleep(20);
  }
}

export async function launchJob(context: JobContext, input: LaunchInput, options: LaunchOptions): Promise<Attempt> {
  const { policy, owner } = options;
  const earlier = await repeated(context, options);
  if (earlier) return earlier;
  const args = input.args ?? [];
  checkArguments(args);
  const jobId = newId("job");
  const places = defaultPlaces(policy, jobId);
  const log = input.output_file === undefined ? places.log : namedLog(policy, input.output_file, jobId);
  const { role, cadence } = await passSmokeGate(context, policy, input);
  const request = {
    ...await prepareRequest(context, policy, input),
    ...places,
    log,
    args,
    role,
    queue: input.queue ?? false,
  };
  const attempt = newAttempt(policy, { jobId, number: 1, owner, sweepId: null, request, cadence });
  return await submit(context, attempt, options) ?? await launchJob(context, input, options);
}

/** The next attempt of a job that is over, given what was prepared from the current code. */
export function nextAttempt(policy: Policy, last: Attempt, changes: Partial<JobRequest>): NewAttempt {
  const number = last.number + 1;
  const request = { ...last.request, ...changes, log: logOfAttempt(last.request.log, number) };
  return newAttempt(policy, {
    jobId: last.jobId,
    number,
    owner: last.owner,
    sweepId: last.sweepId,
    request,
    cadence: restarted(last.cadence),
  });
}

export function retryInput({ request }: Attempt, host: string | undefined): JobInput {
  return host === undefined || host === request.host
    ? inputOf(request)
    : { ...inputOf(request), host, gpu_index: undefined };
}

/** Runs the current code with the same arguments and output folder. Earlier logs stay. */
export async function retryJob(
  context: JobContext,
  last: Attempt,
  input: { host?: string; queue?: boolean },
  options: LaunchOptions,
): Promise<Attempt> {
  const stillActive = (): BrokerError =>
    invalidArgument(`${last.jobId} is not over.`, "Stop it first, or wait for it.");
  if (last.phase.stage !== "over") throw stillActive();
  const prepared = await prepareRequest(context, options.policy, retryInput(last, input.host));
  const attempt = await submit(
    context,
    nextAttempt(options.policy, last, { ...prepared, queue: input.queue ?? last.request.queue }),
    options,
  );
  if (!attempt) throw stillActive();
  return attempt;
}
