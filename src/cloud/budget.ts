import { round, sum } from "../base/collections.ts";
import { BrokerError } from "../errors/error.ts";
import type { Queries } from "../store/db.ts";
import type { Offer } from "./provider.ts";
import { isLive, type Rental, selectRentals } from "./rental.ts";

export const HOUR_MS = 3_600_000;

export interface Budget {
  spent_usd: number;
  committed_usd: number;
  remaining_usd: number;
}

export interface WorstCase {
  compute: number;
  storage: number;
  bandwidth: number;
  total: number;
}

export function usd(amount: number): string {
  return `$${amount.toFixed(amount > 0 && amount < 0.1 ? 3 : 2)}`;
}

/** Runs to its deadline, then sits stopped for as long as it is kept, and its whole disk crosses the network once each way. */
export function worstCase(
  offer: Offer,
  { hours, diskGb, keepStoppedHours }: { hours: number; diskGb: number; keepStoppedHours: number },
): WorstCase {
  const parts = {
    compute: hours * offer.price,
    storage: keepStoppedHours * offer.storagePrice,
    bandwidth: diskGb * offer.bandwidthPrice,
  };
  return { ...parts, total: sum(Object.values(parts)) };
}

/** The latest that it can have been running: its timer ends it at the deadline, or once it has been idle for long enough. */
export function ranUntil(rental: Rental, now: number = Date.now()): number {
  const { lastRunningAt, wasBusy, heldUntil = 0, idleMs, deadline } = rental;
  const idleEnd = lastRunningAt && !wasBusy && !rental.error
    ? Math.max(lastRunningAt, heldUntil) + idleMs + 60_000
    : Infinity;
  return Math.max(lastRunningAt ?? 0, Math.min(now, deadline ?? Infinity, idleEnd));
}

/** By our own clock, and rounded against us: it counts as running from creation until it was seen to stop. */
export function costUntil(rental: Rental, until: number): number {
  if (rental.isAdopted || rental.instanceId === null) return 0;
  const stoppedAt = Math.min(rental.stoppedAt ?? until, until);
  const running = stoppedAt - rental.createdAt + (rental.recoveredMs ?? 0);
  return (running * rental.price + (until - stoppedAt) * rental.storagePrice) / HOUR_MS;
}

export function spentOn(rental: Rental): number {
  // Until a listing says otherwise, the instance's own timer is taken to have stopped it at its deadline.
  return rental.costUsd ??
    costUntil({ ...rental, stoppedAt: rental.stoppedAt ?? ranUntil({ ...rental, wasBusy: true }) }, Date.now());
}

async function totals(db: Queries, project: string): Promise<{ spent: number; committed: number }> {
  const rentals = await selectRentals(db, "project = ?", [project]);
  return {
    spent: sum(rentals.map(spentOn)),
    committed: sum(rentals.filter(isLive).map((rental) => Math.max(0, rental.committedUsd - spentOn(rental)))),
  };
}

export async function budgetOf(db: Queries, project: string, maxTotalUsd: number): Promise<Budget> {
  const { spent, committed } = await totals(db, project);
  return {
    spent_usd: round(spent, 4),
    committed_usd: round(committed, 4),
    remaining_usd: round(Math.max(0, maxTotalUsd - spent - committed), 4),
  };
}

/** In the transaction that commits the amount, this is what keeps racing rents within the budget. */
export async function checkAffordable(
  tx: Queries,
  project: string,
  maxTotalUsd: number,
  amount: number,
): Promise<void> {
  const { spent, committed } = await totals(tx, project);
  if (spent + committed + amount <= maxTotalUsd + 1e-9) return;
  const message = `This could cost ${usd(amount)}. Of max_total_usd = ${maxTotalUsd}, ${usd(spent)} is spent and ${
    usd(committed)
  } is set aside for live rentals.`;
  throw new BrokerError("BUDGET_EXCEEDED", message, {
    hint: "Rent for fewer hours, pick a cheaper offer or destroy a rental. Only a human can raise max_total_usd.",
  });
}
