import { shorten } from "../../base/text.ts";
import { type BrokerError, toBrokerError } from "../../errors/error.ts";
import type { Node } from "../../nodes/node.ts";
import { noFreeGpu } from "../../nodes/runners/offer.ts";
import { findTarget } from "../../nodes/target.ts";
import type { Policy } from "../../policy/parse.ts";
import { StoreFault } from "../../store/db.ts";
import { type Attempt, OWNER_LIMIT, PROJECT_LIMIT } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { needsOf, totalGpus } from "../request.ts";
import {
  advance,
  getAttempt,
  isSpokenForInLane,
  latestAttempt,
  reviseRequest,
  spokenFor,
  withdrawAttempt,
} from "../store.ts";
import { checkUnder } from "../submit/inputs.ts";
import { checkAllowed } from "../submit/request.ts";
import { type Demand, judge, type Verdict } from "./admission.ts";
import { recordDependencies } from "./dependencies.ts";
import { recoverLaunch } from "./launch_notes.ts";
import { dropEndedHolds } from "./limits.ts";
import { type Blocked, type DispatchOptions, OF_THE_JOB, tryOffers } from "./offers.ts";
import { recallFollowers } from "./recall.ts";
import { atGpuQuota } from "./rules.ts";

const MAX_LOST_RACES = 8;
/** How long a job that has run out of GPU memory waits for hosts that do not answer, in case one has a larger GPU. */
const LARGER_GPU_PATIENCE_MS = 10 * 60_000;

/** Asks the rules that need no node. A hold that fills a limit may have ended unseen, so that is checked. */
export async function judgeEarly(context: JobContext, demand: Demand): Promise<Verdict> {
  const verdict = await judge(context.db, context.rules.anywhere, demand);
  const isAtLimit = verdict.kind === "wait" &&
    [PROJECT_LIMIT, OWNER_LIMIT].some((limit) => verdict.wants?.includes(limit));
  if (!isAtLimit) return verdict;
  await dropEndedHolds(context, demand.policy.project);
  return await judge(context.db, context.rules.anywhere, demand);
}

/** With `only`, just that node is tried, and what earlier jobs wait for is known already. */
export async function tryNodes(
  context: JobContext,
  policy: Policy,
  attempt: Attempt,
  options: DispatchOptions,
  only?: { node: Node; taken: Set<string> },
): Promise<Blocked | "done" | "again"> {
  const { request, owner } = attempt;
  if (await recoverLaunch(context, policy, attempt)) return "done";
  checkAllowed(policy, request);
  checkUnder(policy, "write_roots", request.outputDir);
  checkUnder(policy, "output_roots", request.log);
  const all = await context.targets(policy, request.access);
  const allowed = request.host ? [findTarget(all, request.host)] : all;
  const nodes = allowed.filter(({ id }) => id === (only?.node.id ?? id)).map((target) => context.fleet.node(target));
  const verdict = await judgeEarly(context, { policy, owner, gpuCount: totalGpus(request), attempt });
  if (verdict.kind === "refuse") return { error: verdict.error, isFinal: true, wants: [] };
  if (verdict.kind === "wait") return { ...verdict, isFinal: false, wants: verdict.wants ?? [] };
  const taken = only?.taken ?? await spokenFor(context.db, attempt, { served: options.promised });
  for (const uuid of [...options.promised?.values() ?? []].flat()) taken.add(uuid);
  if (taken.has(PROJECT_LIMIT) && request.gpuCount > 0) {
    return { error: noFreeGpu("An earlier job in the queue is waiting for max_gpus."), isFinal: false, wants: [] };
  }
  if (taken.has(OWNER_LIMIT) && request.gpuCount > 0) {
    return {
      error: atGpuQuota(`An earlier job of ${owner} is waiting for their max_gpus.`),
      isFinal: false,
      wants: [],
    };
  }
  const onChosen = verdict.isInOrder ? undefined : options.onChosen;
  const needs = { ...needsOf(request), onlyGpus: verdict.onlyGpus };
  const result = await tryOffers(context, policy, attempt, { nodes, needs, taken, passedOver: [] }, {
    ...options,
    onChosen,
  });
  return typeof result === "string" || !needs.onlyGpus
    ? result
    : { ...result, wants: [...result.wants, verdict.limit ?? PROJECT_LIMIT] };
}

/** Starts a waiting attempt if it can. Null means that it is no longer this caller's to start. */
export async function tryToStart(
  context: JobContext,
  policy: Policy,
  attempt: Attempt,
  options: DispatchOptions,
): Promise<Blocked | null> {
  try {
    for (let round = 0, lostRaces = 0; lostRaces < MAX_LOST_RACES; round++) {
      const current = round ? await context.policy.forNewWork() : policy;
      const result = await tryNodes(context, current, attempt, round ? { ...options, surveys: undefined } : options);
      if (result === "done") return null;
      if (result === "again") {
        lostRaces++;
        continue;
      }
      const demand = { policy: current, gpuCount: attempt.request.gpuCount, wants: result.wants };
      if (result.awaits !== undefined || !await context.freeIdleGpu(demand)) return result;
    }
    return { error: noFreeGpu("Other runs kept taking the free GPUs first."), isFinal: false, wants: [] };
  } catch (cause) {
    const error = toBrokerError(cause);
    return { error, isFinal: OF_THE_JOB.includes(error.code), wants: [] };
  }
}

/** Whether the refusal ends by itself, once other work gives up a GPU. */
export function isWantOfGpus({ code }: BrokerError): boolean {
  return code === "NO_FREE_GPU" || code === "QUOTA_EXCEEDED";
}

export function waitingText({ code, message }: BrokerError): string {
  const what = code === "NO_FREE_GPU"
    ? "a free GPU"
    : code === "QUOTA_EXCEEDED"
    ? "room in its owner's quota"
    : code.startsWith("POLICY_")
    ? "policy approval"
    : `a usable host (${code})`;
  return shorten(`${what}: ${message.replace("No suitable GPU is free. ", "")}`, 300);
}

/** A job that has been told to wait for a build must not fail afterwards because the others that waited took the GPUs. */
async function letQueue({ db }: JobContext, { id }: Attempt): Promise<void> {
  await db.transaction(async (tx) => {
    const current = await getAttempt(tx, id);
    if (current) await reviseRequest(tx, current, { queue: true, queuesAfterBuild: true });
  });
}

/** Whether the attempt is a restart for a larger GPU, and no node has one. */
function lacksLargerGpu({ request, createdAt }: Attempt, { error, isFinal }: Blocked): boolean {
  if (request.restart?.cause !== "INSUFFICIENT_VRAM") return false;
  const isHopeful = isWantOfGpus(error) || error.code.startsWith("POLICY_") || error instanceof StoreFault;
  return isFinal || (!isHopeful && Date.now() - createdAt > LARGER_GPU_PATIENCE_MS);
}

/** The job then stands as it ended, with its own error and log. */
function takeBackRestart({ db }: JobContext, attempt: Attempt): Promise<Attempt> {
  return db.transaction(async (tx) => {
    if ((await getAttempt(tx, attempt.id))?.phase.stage === "waiting") await withdrawAttempt(tx, attempt);
    return (await latestAttempt(tx, attempt.jobId))!;
  });
}

/** A job that may queue goes on waiting, and so does one that a host has yet to answer. Any other fails. */
export async function recordBlocked(context: JobContext, attempt: Attempt, blocked: Blocked): Promise<Attempt> {
  const { error, isFinal, awaits, build, isUndecided, wantsRental, rentalFault } = blocked;
  if (blocked.parks || error.code === "DEPENDENCY_FAILED") return await recordDependencies(context.db, attempt);
  if (lacksLargerGpu(attempt, blocked)) return await takeBackRestart(context, attempt);
  const mayWait = attempt.request.queue || awaits !== undefined || isUndecided || error instanceof StoreFault;
  if (isFinal || !mayWait) return await advance(context.db, attempt, { kind: "refuse", error: error.body, build });
  if (build && awaits && !attempt.request.queue) await letQueue(context, attempt);
  // One job speaks for its lane, which keeps the line cheap to read however long it is.
  const isSpokenFor = !attempt.sweepId && blocked.wants.length &&
    await isSpokenForInLane(context.db, attempt, blocked.wants);
  const wants = isSpokenFor ? [] : blocked.wants;
  const recorded = await advance(context.db, attempt, {
    kind: "wait",
    waitingFor: awaits ?? waitingText(error),
    wants,
    build,
    wantsRental,
    rentalFault,
  });
  const wantedBefore = attempt.phase.stage === "waiting" ? attempt.phase.wants : [];
  if (wants.some((wanted) => !wantedBefore.includes(wanted))) await recallFollowers(context, recorded);
  return recorded;
}
