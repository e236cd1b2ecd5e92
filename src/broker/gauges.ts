import { TIMED_OUT, within } from "../base/async.ts";
import { sum } from "../base/collections.ts";
import { budgetOf } from "../cloud/budget.ts";
import { liveRentals } from "../cloud/store.ts";
import { rentalView } from "../cloud/view.ts";
import { BrokerError, orError } from "../errors/error.ts";
import { gpusHeld } from "../jobs/schedule/limits.ts";
import { atStages, countQueued, gpusPlaced } from "../jobs/store.ts";
import { drainOf, listDrains } from "../nodes/drains.ts";
import type { Policy } from "../policy/parse.ts";
import { refOf } from "../policy/source.ts";
import type { Broker } from "./broker.ts";

/** How the project stands, in numbers for a monitoring system. They name no user, because they are served without a token. */

export interface Gauges {
  gpus: Record<"total" | "free" | "held", number>;
  hosts: Record<"up" | "down" | "drained", number>;
  jobs: Record<"queued" | "running", number>;
  oldestQueuedSec: number;
  /** Null without a budget. */
  usd: Record<"spent" | "committed" | "remaining", number> | null;
  usdPerHour: number;
  /** False while the policy has changes that await approval, so that nothing new starts. */
  isApproved: boolean;
}

/** A host that takes longer counts as down. */
const ANSWER_MS = 4000;

async function surveyHosts(
  broker: Broker,
  policy: Policy,
): Promise<{ state: keyof Gauges["hosts"]; total: number; free: number }[]> {
  const [drains, deadline] = [await listDrains(broker.db), Date.now() + ANSWER_MS];
  const targets = (await broker.targets(policy)).filter(({ notReady }) => !notReady);
  return await Promise.all(targets.map(async (target) => {
    const answer = await within(
      orError(broker.fleet.node(target).runner.capacity(policy.settings, "recent")),
      deadline,
    );
    const capacity = answer === TIMED_OUT || answer instanceof BrokerError ? null : answer;
    const state = drainOf(drains, target.id) ? "drained" : capacity ? "up" : "down";
    return { state, total: capacity?.gpuCount ?? 0, free: state === "up" ? capacity!.gpusFree : 0 };
  }));
}

/** Null until a policy has been approved. */
export async function readGauges(broker: Broker): Promise<Gauges | null> {
  const { db } = broker;
  const policy = await broker.policy.approved();
  if (!policy) return null;
  const [ref, hosts] = [refOf(policy), await surveyHosts(broker, policy)];
  const count = (wanted: string): number => hosts.filter(({ state }) => state === wanted).length;
  const [oldest] = await atStages(db, ref, ["waiting"], 1);
  const { cloud } = policy.settings;
  const budget = cloud && await budgetOf(db, policy.project, cloud.max_total_usd);
  return {
    gpus: {
      total: sum(hosts.map(({ total }) => total)),
      free: sum(hosts.map(({ free }) => free)),
      held: (await gpusPlaced(db, ref)).count + await gpusHeld(db, ref),
    },
    hosts: { up: count("up"), down: count("down"), drained: count("drained") },
    jobs: {
      queued: await countQueued(db, ref),
      running: (await atStages(db, ref, ["placed"])).filter(({ phase }) => phase.lifecycle !== "queued").length,
    },
    oldestQueuedSec: oldest ? Math.round((Date.now() - oldest.createdAt) / 1000) : 0,
    usd: budget ? { spent: budget.spent_usd, committed: budget.committed_usd, remaining: budget.remaining_usd } : null,
    isApproved: !(await orError(broker.policy.forNewWork()) instanceof BrokerError),
    usdPerHour: sum((await liveRentals(db, ref)).map((rental) => rentalView(rental).cost_per_hour)),
  };
}
