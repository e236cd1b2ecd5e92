import { dirname, join } from "node:path";
import { isoTime } from "../../base/ids.ts";
import { statOf } from "../../base/paths.ts";
import { BrokerError } from "../../errors/error.ts";
import { drainOf, drainText, listDrains } from "../../nodes/drains.ts";
import { noFreeGpu } from "../../nodes/runners/offer.ts";
import { isInside } from "../../policy/place.ts";
import { quotaOf, whyPastGpuQuota } from "../../policy/quotas.ts";
import { refOf, type WorkScope } from "../../policy/source.ts";
import type { Queries } from "../../store/db.ts";
import { OWNER_LIMIT, placementOf, PROJECT_LIMIT } from "../attempt.ts";
import { needsOf } from "../request.ts";
import { countPlacedOn, gpusPlaced, unfinishedAttempts } from "../store.ts";
import { ADMIT, type Admit, type Demand, type NodeDemand, type Verdict, waitingOn } from "./admission.ts";
import { gpusHeld } from "./limits.ts";

/** The admission rules that hold for every job. */

/** A store that was put back from a copy has jobs as queued that have run since. Without a launch note, a log shows that. */
export function hasNotRunBefore(_db: Queries, { attempt }: Demand): Promise<Verdict> {
  const log = attempt?.request.log;
  // A log that does not have the job's id in its name may be anyone's.
  if (!log || !isInside(log) || !log.includes(attempt.jobId) || !statOf(join(dirname(attempt.policyPath), log))?.size) {
    return Promise.resolve(ADMIT);
  }
  const error = new BrokerError(
    "WORKLOAD_INTERRUPTED",
    `The job has run before, although the store has it as queued: ${log} exists.`,
    {
      hint:
        "The store was probably put back from an older copy. Read that log, and retry the job if it did not finish.",
    },
  );
  return Promise.resolve({ kind: "refuse", error });
}

/** An attempt starts with the files of those before it, so they must be home. */
export async function earlierFilesAreHome(db: Queries, { attempt }: Demand): Promise<Verdict> {
  if (!attempt || attempt.number === 1) return ADMIT;
  const { jobId, number } = attempt;
  const earlier = (await unfinishedAttempts(db, jobId)).find((other) => other.number < number);
  if (!earlier) return ADMIT;
  const fault = earlier.phase.stage === "over" ? earlier.phase.outputsError : undefined;
  const why = fault ? ` (${fault.code}). If that host is gone for good: \`gpubroker stop --abandon ${jobId}\`` : "";
  const host = placementOf(earlier)?.target.id;
  return { ...waitingOn(`the files of attempt ${earlier.number} to come home from ${host}${why}`), isAlone: true };
}

export function pauseIsOver(_db: Queries, { attempt }: Demand): Promise<Verdict> {
  const restart = attempt?.request.restart;
  if (!restart || Date.now() >= restart.notBefore) return Promise.resolve(ADMIT);
  const awaits = `${
    isoTime(restart.notBefore)
  }, because ${restart.quickEndings} attempts in a row ended soon after their start`;
  return Promise.resolve({ ...waitingOn(awaits), isAlone: true });
}

/** Admits the demand, unless the GPUs that are held in `scope` leave too few of `limit`. Then gives how many are held. */
async function admitWithin(
  db: Queries,
  scope: WorkScope,
  limit: number,
  demand: Omit<Demand, "owner">,
): Promise<Admit | number> {
  const { gpuCount, holdId, attempt, sharedGpu } = demand;
  const { count, shared } = await gpusPlaced(db, scope);
  const held = count + await gpusHeld(db, scope, holdId);
  if (held + gpuCount <= limit) return { ...ADMIT, isInOrder: true };
  // One more share of a GPU that is counted already adds nothing.
  const onlyGpus = shared.filter((uuid) => uuid === (sharedGpu ?? uuid));
  const isShare = attempt && needsOf(attempt.request).shareVramGb;
  if (!isShare || onlyGpus.length === 0 || held > limit) return held;
  return { ...ADMIT, isInOrder: true, onlyGpus, limit: scope.onlyOwner ? OWNER_LIMIT : PROJECT_LIMIT };
}

export async function withinMaxGpus(db: Queries, demand: Omit<Demand, "owner">): Promise<Verdict> {
  const limit = demand.policy.settings.max_gpus;
  if (limit === undefined || demand.gpuCount === 0) return ADMIT;
  const held = await admitWithin(db, refOf(demand.policy), limit, demand);
  if (typeof held !== "number") return held;
  const error = noFreeGpu(`The project holds ${held} of its max_gpus = ${limit}.`);
  return { kind: "wait", error, wants: [PROJECT_LIMIT] };
}

export function atGpuQuota(message: string): BrokerError {
  return new BrokerError("QUOTA_EXCEEDED", message, {
    hint: "A job can wait with queue: true (--queue). Or first stop a job, or release a reservation, of your own.",
  });
}

export async function withinGpuQuota(db: Queries, demand: Demand): Promise<Verdict> {
  const { policy, owner, gpuCount, isModel } = demand;
  const quota = quotaOf(policy.settings, owner, "max_gpus");
  if (quota === undefined || gpuCount === 0 || isModel) return ADMIT;
  const tooMany = whyPastGpuQuota(policy.settings, owner, gpuCount);
  if (tooMany) return { kind: "refuse", error: tooMany };
  const held = await admitWithin(db, { ...refOf(policy), onlyOwner: owner }, quota, demand);
  if (typeof held !== "number") return held;
  const error = atGpuQuota(`${owner} holds ${held} of their max_gpus = ${quota}.`);
  return { kind: "wait", error, wants: [OWNER_LIMIT] };
}

export async function nodeIsNotDrained(db: Queries, { node }: NodeDemand): Promise<Verdict> {
  const drain = drainOf(await listDrains(db), node.id);
  return drain ? { kind: "wait", error: noFreeGpu(`${node.id} ${drainText(drain)}.`) } : ADMIT;
}

export async function withinRunLimit(db: Queries, { node }: NodeDemand): Promise<Verdict> {
  const limit = node.runner.runLimit;
  if (!limit || await countPlacedOn(db, node.id) < limit.count) return ADMIT;
  return {
    kind: "wait",
    error: noFreeGpu(`${node.id} has ${limit.key} = ${limit.count} of our jobs.`),
    wants: [limit.place],
  };
}
