import type { Attempt } from "../../jobs/attempt.ts";
import { gpusHeld } from "../../jobs/schedule/limits.ts";
import { compareInLine, countRunsAt, gpusPlaced, groupsThatMayRent, recentUse } from "../../jobs/store.ts";
import type { Policy } from "../../policy/parse.ts";
import { quotaOf } from "../../policy/quotas.ts";
import { refOf, type WorkScope } from "../../policy/source.ts";
import type { Queries } from "../../store/db.ts";

/** Waiting jobs that may rent and ask the same of a machine, and how many of them could start if they had one. */
export interface Demand {
  first: Attempt;
  count: number;
  /** The queue has tried the first, and found no GPU for it. */
  wantsRental: boolean;
}

/** A sweep's `max_parallel`, or null. */
export type ParallelLimit = (db: Queries, sweepId: string) => Promise<number | null>;

async function gpusLeftOf(db: Queries, scope: WorkScope, limit: number | undefined): Promise<number> {
  return limit === undefined ? Infinity : limit - (await gpusPlaced(db, scope)).count - await gpusHeld(db, scope);
}

/** The checkout's demands: those that want a rental now come first, and each kind in the order of the queue. */
export async function demandsOf(db: Queries, policy: Policy, maxParallelOf: ParallelLimit): Promise<Demand[]> {
  const use = await recentUse(db);
  const all = (await groupsThatMayRent(db, policy.path))
    .map(({ first, count }) => ({
      first,
      count,
      wantsRental: first.phase.stage === "waiting" && !!first.phase.wantsRental,
    }))
    .sort((a, b) => Number(b.wantsRental) - Number(a.wantsRental) || compareInLine(use, a.first, b.first));
  if (all.length === 0) return [];
  let gpusLeft = await gpusLeftOf(db, refOf(policy), policy.settings.max_gpus);
  const ownersLeft = new Map<string, number>();
  const runsLeft = new Map<string | null, number>();
  for (const demand of all) {
    const { owner, sweepId, request: { gpuCount } } = demand.first;
    if (sweepId && !runsLeft.has(sweepId)) {
      runsLeft.set(sweepId, (await maxParallelOf(db, sweepId) ?? Infinity) - await countRunsAt(db, sweepId, "placed"));
    }
    const ofSweep = runsLeft.get(sweepId) ?? Infinity;
    const ofOwner = ownersLeft.get(owner) ??
      await gpusLeftOf(db, { ...refOf(policy), onlyOwner: owner }, quotaOf(policy.settings, owner, "max_gpus"));
    demand.count = Math.max(0, Math.min(demand.count, ofSweep, Math.floor(Math.min(gpusLeft, ofOwner) / gpuCount)));
    gpusLeft -= demand.count * gpuCount;
    ownersLeft.set(owner, ofOwner - demand.count * gpuCount);
    runsLeft.set(sweepId, ofSweep - demand.count);
  }
  return all;
}
