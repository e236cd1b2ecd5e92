import { paced } from "../../base/pace.ts";
import { chargesDue, readCharges } from "../../cloud/charges.ts";
import { keysLackingToRent, rentForJobs } from "../../cloud/for_jobs/rent_for_jobs.ts";
import { keepRentalsMoving, lackingFor, rentalsToKeep } from "../../cloud/keeper.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import { placementOf } from "../../jobs/attempt.ts";
import { keepLeavingSilentHosts } from "../../jobs/restart/silence.ts";
import { QUEUE_TASK } from "../../jobs/schedule/environment.ts";
import { keepSendingFollowers } from "../../jobs/schedule/followers.ts";
import { pruneLaunchNotes } from "../../jobs/schedule/launch_notes.ts";
import { advanceQueue } from "../../jobs/schedule/queue.ts";
import {
  atStages,
  hasJobThatMayRent,
  hasPendingAttempts,
  lineStamp,
  noteQueueTended,
  unparkForgotten,
} from "../../jobs/store.ts";
import { keepFollowing } from "../../jobs/track/follow.ts";
import { keepFetching } from "../../jobs/track/outputs.ts";
import { keepCheckingShares } from "../../jobs/track/overuse.ts";
import { claimDailyPruning } from "../../store/prune.ts";
import type { SweepPauser } from "../../sweeps/pause.ts";
import { maxParallelOf } from "../../sweeps/store.ts";
import type { Broker } from "../broker.ts";
import { hasNotificationWork } from "./notifications.ts";
import { pruneState } from "./prune.ts";

const QUEUE_EVERY_MS = 1000;
const RENT_EVERY_MS = 500;
const TEND_EVERY_MS = 5000;
const UNPARK_EVERY_MS = 30_000;
const DAY_MS = 86_400_000;

export async function hasPendingWork(broker: Broker): Promise<boolean> {
  const { path } = broker.policy;
  if (!path) return false;
  if (await hasPendingAttempts(broker.db, path) || (await rentalsToKeep(broker, path)).length > 0) return true;
  if ((await chargesDue(broker, path)).length > 0) return true;
  return await hasNotificationWork(broker, await broker.policy.approved().catch(() => null));
}

/** Every command and call ends with this, which is what brings a dead keeper back. */
export async function handOver(broker: Broker): Promise<void> {
  try {
    if (!broker.isKeeper && await hasPendingWork(broker)) broker.ensureKeeper();
  } catch (error) {
    broker.report("keeper", error);
  }
}

/** `hasStarting` tells that a machine is on its way which may no longer be needed. */
async function keepRentingForJobs(broker: Broker, lacking: Map<string, string[]>, hasStarting: boolean): Promise<void> {
  const isWanted = await hasJobThatMayRent(broker.db, broker.policy.requirePath());
  if (!isWanted) lacking.delete("renting");
  if (!isWanted && !hasStarting) return;
  const policy = await orError(broker.policy.forNewWork());
  if (policy instanceof BrokerError) return;
  if (isWanted) lacking.set("renting", keysLackingToRent(broker, policy));
  broker.tasks.offer("rent for jobs", { everyMs: RENT_EVERY_MS }, () => rentForJobs(broker, policy, maxParallelOf));
}

/**
 * One idempotent step of all background work. It only starts what is due, so a slow host holds up nothing else, and any
 * number of processes may run it at once. Returns whether anything is pending. `lacking` is told, for each kind of work,
 * which variables it needs and this process does not have.
 */
export async function reconcile(broker: Broker, lacking: Map<string, string[]>, pauser: SweepPauser): Promise<boolean> {
  const { db, tasks } = broker;
  if (!broker.policy.path) return false;
  const ref = await broker.policy.ref();
  // Jobs from another checkout of the project count toward its max_gpus, and that checkout may have no keeper.
  const [ofProject, rentals, stamp] = await Promise.all([
    atStages(db, ref, ["placed", "fetching"]),
    rentalsToKeep(broker, ref.policyPath),
    lineStamp(db, ref.policyPath),
  ]);
  const active = ofProject.filter(({ policyPath }) => policyPath === ref.policyPath);
  keepFollowing(broker, ofProject);
  keepFetching(broker, active);
  keepCheckingShares(broker, active);
  keepLeavingSilentHosts(broker, active);

  const isQueued = stamp !== null;
  if (isQueued) {
    keepSendingFollowers(broker, active);
    tasks.offer("tend queue", { everyMs: TEND_EVERY_MS }, () => noteQueueTended(db, ref.policyPath));
    tasks.offer("unpark", { everyMs: UNPARK_EVERY_MS }, () => db.transaction(unparkForgotten));
    const placed = ofProject.filter(({ phase }) => phase.stage === "placed");
    const holding = placed.map(({ seq }) => seq).join();
    // A run's GPUs are free as soon as its host says that it has ended, before its last metrics have been read.
    const hints = placed.map((attempt) => broker.fleet.node(placementOf(attempt)!.target).link.events.count).join();
    const ready = rentals.filter(({ state }) => state === "ready").map(({ label }) => label);
    tasks.offer(
      QUEUE_TASK,
      { everyMs: QUEUE_EVERY_MS, reasons: [`${stamp} ${holding} ${hints}`, ...ready] },
      async () => {
        const pass = await pauser.around(ref.policyPath, () => advanceQueue(broker, ref.policyPath));
        lacking.set("queue", pass.lacking);
      },
    );
  } else lacking.delete("queue");

  lacking.set("rentals", rentals.flatMap((rental) => lackingFor(broker, rental)));
  await keepRentalsMoving(broker, rentals);
  await keepRentingForJobs(broker, lacking, rentals.some(({ state, forJob }) => state === "starting" && forJob));
  const unsettled = await chargesDue(broker, ref.policyPath);
  if (unsettled.length) tasks.offer("charges", { everyMs: paced(10_000) }, () => readCharges(broker, unsettled));

  tasks.offer("prune store", { everyMs: DAY_MS / 4 }, async () => {
    if (await claimDailyPruning(db)) await pruneState(broker);
    const policy = await broker.policy.approved();
    if (policy) pruneLaunchNotes(broker, policy);
  });

  return isQueued || active.length > 0 || rentals.length > 0 || unsettled.length > 0;
}
