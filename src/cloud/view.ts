import { within } from "../base/async.ts";
import { round } from "../base/collections.ts";
import { isoTime } from "../base/ids.ts";
import { paced } from "../base/pace.ts";
import { type ErrorBody, orError } from "../errors/error.ts";
import { whyNotReady } from "./access.ts";
import { spentOn } from "./budget.ts";
import type { CloudContext } from "./context.ts";
import { reconcileRentals } from "./reconcile.ts";
import { errorOf, hasDeadTimer, isLive, nodeIdOf, type PublicState, publicStateOf, type Rental } from "./rental.ts";
import { liveRentals } from "./store.ts";

/** How long a listing of rentals waits for the provider. */
const PROVIDER_PATIENCE_MS = 3000;
/** Longer than a keeper ever leaves a rental unlisted. */
const STALE_MS = paced(40_000, { atLeast: 2000 });

export interface RentalView {
  node_id: string;
  owner: string;
  state: PublicState;
  model: string;
  gpu_count: number;
  /** USD an hour while it runs. */
  price: number;
  /** USD an hour now. */
  cost_per_hour: number;
  cost_usd: number;
  deadline: string | null;
  waiting_for?: string;
  note?: string;
  adopted?: true;
  /** The job that it was rented for, if no caller named it. */
  rented_for?: string;
  interruptible?: true;
  error?: ErrorBody;
}

function waitingFor(rental: Rental): string | undefined {
  if (rental.state === "ready" || !isLive(rental)) return undefined;
  if (rental.trouble !== undefined) return rental.trouble;
  switch (rental.state) {
    case "starting":
      return rental.progress;
    case "stopped":
      return undefined;
    case "recovering":
      if (rental.runningSince === undefined) return "waiting for its GPU to be free";
      return rental.fetchError ? `fetching: ${rental.fetchError.message}` : "fetching";
    case "destroying":
      return "waiting for the provider to confirm that it is gone";
  }
}

function noteOn(rental: Rental): string | undefined {
  const notes: string[] = [];
  if (publicStateOf(rental) === "stopped") {
    const { message, hint } = whyNotReady(rental)!.body;
    notes.push(message, hint);
  } else if (rental.state === "ready") {
    if (rental.trouble) notes.push(`Its state could not be checked: ${rental.trouble}`);
    if (rental.brokenSince) notes.push(`The provider has listed it as down since ${isoTime(rental.brokenSince)}.`);
    if (hasDeadTimer(rental)) notes.push("Its timer has died, so it takes no new work, and only a broker can end it.");
    if (rental.fetchError) {
      notes.push(`Files could not be fetched: ${rental.fetchError.message}`, rental.fetchError.hint);
    }
  } else if (rental.state === "destroyed" && (rental.unfetched.length > 0 || rental.fetchError)) {
    notes.push("Files that its workloads wrote may have gone with it, before they came home.");
  }
  return notes.join(" ") || undefined;
}

function costPerHour(rental: Rental): number {
  if (!isLive(rental)) return 0;
  const isStopped = rental.state === "stopped" || (rental.state === "recovering" && rental.runningSince === undefined);
  return isStopped ? rental.storagePrice : rental.price;
}

export function rentalView(rental: Rental): RentalView {
  return {
    node_id: nodeIdOf(rental),
    owner: rental.owner,
    state: publicStateOf(rental),
    model: rental.model,
    gpu_count: rental.gpuCount,
    price: round(rental.price, 4),
    cost_per_hour: round(costPerHour(rental), 4),
    cost_usd: round(spentOn(rental, Date.now()), 4),
    deadline: rental.deadline === null ? null : isoTime(rental.deadline),
    waiting_for: waitingFor(rental),
    note: noteOn(rental),
    adopted: rental.isAdopted || undefined,
    rented_for: rental.forJob,
    interruptible: rental.isBid || undefined,
    error: errorOf(rental),
  };
}

/** The project's live rentals. The provider is asked first if no keeper has done so lately, as on the morning after. */
export async function currentRentals(context: CloudContext): Promise<Rental[]> {
  if (!context.policy.path) return [];
  const ref = await context.policy.ref();
  const known = await liveRentals(context.db, ref);
  const stale = known.filter(({ state, seenAt = 0 }) => state !== "starting" && Date.now() - seenAt > STALE_MS)
    .filter(({ provider }) => context.providers[provider].keyPrints().length > 0);
  if (stale.length === 0) return known;
  const listings = [...Map.groupBy(stale, ({ provider }) => provider)]
    .map(([name, own]) => orError(reconcileRentals(context, context.providers[name], own)));
  // A listing that fails is recorded on each rental, and shown with it.
  await within(Promise.all(listings), Date.now() + PROVIDER_PATIENCE_MS);
  return await liveRentals(context.db, ref);
}
