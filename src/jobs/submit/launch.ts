import { sleep, within } from "../../base/async.ts";
import { newId } from "../../base/ids.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import type { Policy } from "../../policy/parse.ts";
import { refOf } from "../../policy/source.ts";
import type { Queries } from "../../store/db.ts";
import { bindKey, earlierResult, releaseKey, type RequestKey } from "../../store/request_keys.ts";
import type { Attempt } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { newAttempt } from "../next_attempt.ts";
import type { JobRequest } from "../request.ts";
import { CLAIM_MS, holdingClaim, newClaimToken } from "../schedule/claim.ts";
import { followRetry } from "../schedule/dependencies.ts";
import { isWantOfGpus, recordBlocked, tryToStart } from "../schedule/dispatch.ts";
import type { Blocked } from "../schedule/offers.ts";
import {
  getAttempt,
  insertAttempts,
  latestAttempt,
  type NewAttempt,
  pendingSingleJobs,
  withdrawAttempt,
} from "../store.ts";
import {
  argumentsOf,
  checkArguments,
  commandWordsOf,
  defaultPlaces,
  type JobInput,
  namedLog,
  ownLog,
  prepareRequest,
} from "./request.ts";
import { passSmokeGate, type RoleInput } from "./smoke_gate.ts";
import { checkVariablesAgree, keeperNeedsOf } from "./variables.ts";

export interface LaunchInput extends JobInput, RoleInput {
  queue?: boolean;
  output_file?: string;
}

export interface LaunchOptions {
  policy: Policy;
  owner: string;
  /** A log that such a user names gets the job's id too, so that it is never another user's as well. */
  isNamedUser?: boolean;
  key: RequestKey | null;
  /** When the caller must have an answer. The launch goes on after it. */
  deadline: number;
  /** How long the caller will then wait for the job's end. */
  endWaitSec?: number;
}

/** Such a job may queue, because nobody is there to launch it again when its turn comes. */
export function impliesQueue(
  { after, inputJobs = [], rent }: Pick<JobRequest, "after" | "inputJobs" | "rent">,
): boolean {
  return rent !== undefined || after !== undefined || inputJobs.some(({ isAwaited }) => isAwaited);
}

/** A log that another job has been promised may not exist yet. */
async function withUnsharedLog(tx: Queries, { request, jobId, policyPath }: NewAttempt): Promise<JobRequest> {
  const log = ownLog(request.log, jobId);
  if (log === request.log) return request;
  const pending = await pendingSingleJobs(tx, policyPath);
  return pending.some((other) => other.request.log === request.log) ? { ...request, log } : request;
}

/** A job that may not queue is refused only once every node has answered. Meanwhile the others are asked again. */
async function tryAtLaunch(
  context: JobContext,
  attempt: Attempt,
  { policy, endWaitSec }: LaunchOptions,
): Promise<Blocked | null> {
  const options = { isClaimed: true, endWaitSec };
  let blocked = await tryToStart(context, policy, attempt, options);
  while (blocked?.isUndecided && !attempt.request.queue) {
    if ((await recordBlocked(context, attempt, blocked)).phase.stage !== "waiting") return null;
    blocked = await tryToStart(context, await context.policy.forNewWork(), attempt, options);
  }
  return blocked;
}

/** Why a launch that cannot start now is refused, and not left to wait. A fault is better said now than found tomorrow. */
async function refusalAtLaunch(
  db: Queries,
  { request, policyPath, number }: Attempt,
  blocked: Blocked,
): Promise<BrokerError | null> {
  // A job whose build has failed stays, because its log is the build's.
  if (blocked.build && blocked.isFinal) return null;
  // A stage that comes too late for its pipeline stays too, so that a retry of the failed one revives it.
  if (blocked.error.code === "DEPENDENCY_FAILED" && number === 1) return null;
  const mayPass = blocked.error.body.retryable || (isWantOfGpus(blocked.error) && !blocked.isFinal);
  if (!blocked.awaits && !(request.queue && mayPass)) return blocked.error;
  const conflict = await orError(checkVariablesAgree(db, policyPath, request));
  return conflict instanceof BrokerError ? conflict : null;
}

/** Every launch is a queued job that is tried at once. Null if another call with the same key got in first. */
export async function submit(
  context: JobContext,
  fresh: NewAttempt,
  options: LaunchOptions,
): Promise<Attempt | null> {
  const { key, deadline } = options;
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
    if (fresh.number > 1) await followRetry(tx, fresh.request, [fresh.jobId, ...fresh.sweepId ? [fresh.sweepId] : []]);
    return await getAttempt(tx, fresh.id);
  });
  if (!attempt) return null;
  // A restart is started by the keeper, which must then have the submitter's variables.
  context.ensureKeeper(attempt.request.maxRestarts ? keeperNeedsOf(attempt.request) : undefined);
  let isCallerWaiting = true;
  let isWithdrawing = false;
  const trying = holdingClaim(db, attempt.id, token, async () => {
    const blocked = await tryAtLaunch(context, attempt, options);
    if (!blocked) return;
    const refusal = await refusalAtLaunch(db, attempt, blocked);
    isWithdrawing = isCallerWaiting && refusal !== null;
    if (!isWithdrawing) {
      await recordBlocked(context, attempt, blocked);
      if (!refusal) context.ensureKeeper(keeperNeedsOf(attempt.request));
      return;
    }
    const isWithdrawn = await db.transaction(async (tx) => {
      if ((await getAttempt(tx, attempt.id))?.phase.stage !== "waiting") return false;
      await withdrawAttempt(tx, attempt);
      await releaseKey(tx, key);
      return true;
    });
    if (isWithdrawn) throw refusal;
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
  const args = argumentsOf(input);
  checkArguments([...args, ...input.resume_args ?? []]);
  const jobId = newId("job");
  const places = defaultPlaces(policy, jobId);
  const named = input.output_file === undefined ? places.log : namedLog(policy, input.output_file, jobId);
  const log = options.isNamedUser ? ownLog(named, jobId) : named;
  const { role, cadence } = await passSmokeGate(context, policy, input);
  const prepared = await prepareRequest(context, policy, input);
  const queue = input.queue || impliesQueue(prepared);
  const request = { ...prepared, ...places, log, args, commandWords: commandWordsOf(input), role, queue };
  const attempt = newAttempt(refOf(policy), { jobId, number: 1, owner, sweepId: null, request, cadence });
  return await submit(context, attempt, options) ?? await launchJob(context, input, options);
}
