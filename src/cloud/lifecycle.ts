import { BrokerError, toBrokerError } from "../errors/error.ts";
import { placeholders } from "../store/db.ts";
import { rentalTarget } from "./access.ts";
import { checkAffordable, HOUR_MS, ranUntil, usd } from "./budget.ts";
import type { Instance } from "./provider.ts";
import { giveUp, lackingForSetup, lastUsefulMoment, makeReady, unusable } from "./readiness.ts";
import {
  advance,
  changeRental,
  type CloudContext,
  findRental,
  isLive,
  LIVE_STATES,
  nodeIdOf,
  type Rental,
  selectRentals,
} from "./rental.ts";
import { RECOVERY_MS } from "./start_script.ts";
import { fetchTheRest, lastHeldUntil, settle, unfinishedOn } from "./teardown.ts";

/** A create request that has not shown in a listing by then never arrived. It is longer than the request can take. */
const CREATE_LIMIT_MS = 120_000;
/** The instance's own timer goes first. */
const DEADLINE_SLACK_MS = 15_000;

/** Another account's key lists nothing, and that proves nothing. */
async function isSameAccount({ provider }: CloudContext, { keyPrint, accountId, isForced }: Rental): Promise<boolean> {
  // Where the account was never known, only a human's word can settle it.
  if (isForced && accountId === null) return true;
  return keyPrint === provider.keyPrint() || (accountId !== null && accountId === await provider.accountId());
}

/** Unseen is not gone: that takes several listings, the provider's word on the instance itself, and the right account. */
async function onMissing(context: CloudContext, known: Rental): Promise<void> {
  const { db, provider } = context;
  if (!await isSameAccount(context, known)) {
    return void await advance(db, known, {
      progress: "this API key is not that of the account that rented it",
      refusedKey: provider.keyPrint(),
    });
  }
  const rental = await advance(db, known, { misses: (known.misses ?? 0) + 1 });
  const isYoung = !rental.seenAt && Date.now() - rental.createdAt < CREATE_LIMIT_MS;
  if (rental.state === "destroying" && rental.instanceId) await provider.destroy(rental.instanceId);
  else if (isYoung || rental.misses! < (rental.instanceId ? 2 : 3)) return;
  if (!rental.instanceId || !await provider.exists(rental.instanceId)) await settle(context, rental);
}

/** An offer is no promise: the instance's own price is what is billed. */
async function checkPrice(context: CloudContext, rental: Rental, price: number | null): Promise<Rental> {
  if (rental.isAdopted || price === null || price <= rental.price + 1e-6) return rental;
  const more = (price - rental.price) * (rental.deadline! - rental.createdAt) / HOUR_MS;
  return await changeRental(context.db, rental, async (current, tx) => {
    if (price <= current.price) return {};
    const isAffordable = await checkAffordable(tx, rental.project, rental.maxTotalUsd, more).then(
      () => true,
      () => false,
    );
    if (isAffordable && price <= rental.maxPrice) return { price, committedUsd: current.committedUsd + more };
    const message = `The instance costs ${usd(price)} an hour, not the ${
      usd(rental.price)
    } of its offer, which the policy does not allow.`;
    return {
      price,
      state: "destroying",
      error: new BrokerError("BUDGET_EXCEEDED", message, { hint: "Rent another offer." }).body,
    };
  });
}

async function whileReady(context: CloudContext, rental: Rental, instance: Instance): Promise<void> {
  const { db, provider, tasks } = context;
  if (instance.status === "stopped") await advance(db, rental, { state: "stopped" });
  else if (Date.now() > (rental.deadline ?? Infinity) + DEADLINE_SLACK_MS) {
    if (rental.wasBusy) await provider.stop(instance.id);
    else await advance(db, rental, { state: "destroying" });
  } else if (rental.heldUntil) {
    tasks.offer(`rest ${rental.label}`, { everyMs: 15_000 }, () => fetchTheRest(context, rental));
  }
}

async function whileStopped(context: CloudContext, rental: Rental, instance: Instance): Promise<void> {
  const { db, provider } = context;
  const [now, isRunning] = [Date.now(), instance.status === "running"];
  if (rental.isAdopted) {
    return void (isRunning && await advance(db, rental, { state: "starting", runningSince: undefined }));
  }
  const recoveredMs = (rental.recoveredMs ?? 0) +
    (rental.recoverBy && rental.runningSince ? Math.min(now - rental.runningSince, RECOVERY_MS) : 0);
  const isKept = rental.recoverBy !== undefined || now < rental.stoppedAt! + rental.keepStoppedMs;
  if (!rental.wasBusy || !isKept) await advance(db, rental, { state: "destroying", recoveredMs });
  else if (rental.recoverBy && isRunning && !rental.runningSince) {
    await advance(db, rental, { runningSince: now, recoverBy: now + RECOVERY_MS, progress: "fetching" });
  } else if (rental.recoverBy && now < rental.recoverBy) {
    context.fleet.node(rentalTarget(rental, context.access)).link.allowLogin();
  } else if (rental.recoverBy || isRunning) {
    // This also withdraws a start that is still queued, which could otherwise begin to bill at any time.
    await provider.stop(instance.id);
    await advance(db, rental, { recoverBy: undefined, recoveredMs, progress: undefined });
  }
}

async function onSeen(context: CloudContext, known: Rental, instance: Instance): Promise<void> {
  const { db, provider, tasks } = context;
  const wasBusy = (await unfinishedOn(db, known)).length > 0;
  // The address changes when an instance restarts.
  const hasMoved = known.hostKey && instance.status === "running" &&
    !instance.addresses.some(({ port }) => port === known.address?.port);
  const seen = {
    instanceId: instance.id,
    seenAt: Date.now(),
    misses: 0,
    wasBusy,
    ...(hasMoved ? { address: instance.addresses[0] ?? known.address } : {}),
  };
  const heldUntil = await lastHeldUntil(db, known);
  let rental = await changeRental(db, known, (current) => ({
    ...seen,
    heldUntil,
    // This key has just shown that it belongs to the right account.
    keyPrint: provider.keyPrint(),
    refusedKey: undefined,
    ...(instance.status === "running" ? { lastRunningAt: Date.now() } : {}),
    ...(instance.status === "stopped" && current.state !== "starting"
      ? { stoppedAt: current.stoppedAt ?? ranUntil({ ...current, wasBusy, heldUntil }) }
      : {}),
  }));
  if (rental.state === "starting") rental = await checkPrice(context, rental, instance.price);
  if (rental.state === "starting" && Date.now() > lastUsefulMoment(rental)) {
    rental = await giveUp(
      context,
      rental,
      unusable(`The instance was not ready before its deadline (${rental.progress}).`),
    );
  }
  if (rental.state === "starting") {
    tasks.offer(`ready ${rental.label}`, { everyMs: 500 }, () => makeReady(context, rental, instance));
  } else if (rental.state === "ready") await whileReady(context, rental, instance);
  else if (rental.state === "stopped") await whileStopped(context, rental, instance);
  rental = await findRental(db, null, rental.label);
  if (rental.state === "destroying") {
    await provider.destroy(instance.id);
    if (!await provider.exists(instance.id)) await settle(context, rental);
  }
}

/** An instance with one of our labels that the ledger calls gone, or knows under another id, must not go on billing. */
async function reopenStrays(context: CloudContext, instances: Instance[]): Promise<void> {
  const ours = instances.filter(({ label }) => label?.startsWith("gpubroker-")).slice(0, 500);
  if (ours.length === 0) return;
  for (
    const rental of await selectRentals(
      context.db,
      `label IN (${placeholders(ours)})`,
      ours.map(({ label }) => label),
    )
  ) {
    for (const { id } of ours.filter(({ label }) => label === rental.label)) {
      if (rental.instanceId && rental.instanceId !== id) await context.provider.destroy(id);
      else if (!isLive(rental) && await context.provider.exists(id)) {
        await advance(context.db, rental, { state: "destroying", instanceId: id, costUsd: null });
      }
    }
  }
}

/** One listing, and the next step for each of these rentals. Returns the listing. */
export async function reconcileRentals(context: CloudContext, rentals: Rental[]): Promise<Instance[]> {
  const noteTrouble = (rental: Rental, error: unknown): Promise<Rental> => {
    const { code, message } = toBrokerError(error);
    return advance(context.db, rental, {
      progress: message,
      ...(code === "PROVIDER_AUTH_FAILED" ? { refusedKey: context.provider.keyPrint() } : {}),
    });
  };
  const instances = await context.provider.list().catch(async (error) => {
    for (const rental of rentals) await noteTrouble(rental, error);
    throw error;
  });
  await Promise.all(rentals.map((rental) => {
    const instance = instances.find(({ id, label }) =>
      rental.instanceId ? id === rental.instanceId : label === rental.label
    );
    return (instance ? onSeen(context, rental, instance) : onMissing(context, rental)).catch((error) =>
      noteTrouble(rental, error)
    );
  }));
  await reopenStrays(context, instances);
  return instances;
}

/** A project's own live rentals, and any other in the store that is due to end, since its project may never run again. */
export async function rentalsToKeep({ db, provider }: CloudContext, policyPath: string): Promise<Rental[]> {
  const endsAt = ({ state, stoppedAt, keepStoppedMs, deadline, isAdopted }: Rental): number =>
    state === "destroying" ? 0 : isAdopted ? Infinity : state === "stopped" ? stoppedAt! + keepStoppedMs : deadline!;
  const isOursToEnd = (rental: Rental): boolean =>
    endsAt(rental) < Date.now() && rental.keyPrint === provider.keyPrint();
  return (await selectRentals(db, LIVE_STATES)).filter((rental) =>
    rental.policyPath === policyPath || isOursToEnd(rental)
  );
}

/** The variables that another process would have to bring for this rental to move on. */
export function lackingFor({ provider }: CloudContext, rental: Rental): string[] {
  const key = provider.keyPrint();
  return [...(!key || key === rental.refusedKey ? provider.keyVariables : []), ...lackingForSetup(rental)];
}

/** Keeps these rentals moving in the background, for as long as it is called. */
export function keepRentalsMoving(context: CloudContext, rentals: Rental[]): void {
  if (rentals.length === 0) return;
  const isOverdue = ({ state, deadline }: Rental): boolean => state === "ready" && Date.now() > (deadline ?? Infinity);
  const isInFlux = (rental: Rental): boolean =>
    rental.state === "starting" || rental.state === "destroying" || Boolean(rental.recoverBy || rental.misses) ||
    isOverdue(rental);
  // A lost connection often means that the instance has ended itself.
  const isConnected = (rental: Rental): boolean =>
    context.fleet.node(rentalTarget(rental, context.access)).link.isConnected;
  const reasons = rentals.map((rental) =>
    `${nodeIdOf(rental)} ${rental.state} ${isInFlux(rental)} ${rental.state === "ready" && isConnected(rental)}`
  );
  context.tasks.offer(
    "rentals",
    { everyMs: rentals.some(isInFlux) ? 1500 : 20_000, reasons },
    async () => void await reconcileRentals(context, rentals),
  );
}
