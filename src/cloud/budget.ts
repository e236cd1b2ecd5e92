import { round, sum } from "../base/collections.ts";
import { usd } from "../base/text.ts";
import { BrokerError } from "../errors/error.ts";
import type { Policy } from "../policy/parse.ts";
import { howToRaise, quotaOf } from "../policy/quotas.ts";
import type { Queries } from "../store/db.ts";
import type { RentalOffer } from "./provider.ts";
import { errorOf, isLive, type Rental, stoppedAtOf } from "./rental.ts";
import { rentalsChargedTo } from "./store.ts";

export const HOUR_MS = 3_600_000;
/** How long after its idle time an instance may take to end. */
const IDLE_SLACK_MS = 60_000;

export interface Budget {
  spent_usd: number;
  committed_usd: number;
  remaining_usd: number;
}

/** A project's budget or a user's quota, in USD. */
export interface Funds {
  limit: number;
  spent: number;
  /** Set aside and not spent yet: for live rentals, and for charges that have not settled. */
  committed: number;
  /** Whose quota it is. The project's budget has none. */
  owner?: string;
}

export interface WorstCase {
  compute: number;
  storage: number;
  bandwidth: number;
  total: number;
}

/** The cost if an instance runs to its deadline, is kept stopped in full, and moves its whole disk once each way. */
export function worstCase(
  offer: RentalOffer,
  { hours, diskGb, keepStoppedHours }: { hours: number; diskGb: number; keepStoppedHours: number },
): WorstCase {
  const parts = {
    compute: hours * offer.price,
    storage: keepStoppedHours * offer.storagePrice,
    bandwidth: diskGb * (offer.downloadPrice + offer.uploadPrice),
  };
  return { ...parts, total: sum(Object.values(parts)) };
}

/** The latest time at which the instance can have been running, given that its timer ends it when due or idle. */
export function ranUntil(rental: Rental, now: number): number {
  const { lastRunningAt, wasBusy, heldUntil = 0, idleMs, deadline, timerMisses } = rental;
  const idleEnd = lastRunningAt && !wasBusy && !errorOf(rental) && !timerMisses
    ? Math.max(lastRunningAt, heldUntil) + idleMs + IDLE_SLACK_MS
    : Infinity;
  return Math.max(lastRunningAt ?? 0, Math.min(now, deadline ?? Infinity, idleEnd));
}

/** Estimates the cost of an instance that ran from its creation to `stoppedAt`, and whose disk was kept to `until`. */
export function estimatedCost(rental: Rental, stoppedAt: number, until: number): number {
  if (rental.isAdopted || rental.instanceId === null) return 0;
  const ranTo = Math.min(stoppedAt, until);
  const runningMs = ranTo - rental.createdAt + rental.recoveredMs;
  return (runningMs * rental.price + (until - ranTo) * rental.storagePrice) / HOUR_MS;
}

export function spentOn(rental: Rental, now: number): number {
  if (!isLive(rental)) return rental.costUsd;
  // Until a listing says otherwise, the instance's own timer is taken to have stopped it at its deadline.
  return estimatedCost(rental, stoppedAtOf(rental) ?? ranUntil({ ...rental, wasBusy: true }, now), now);
}

function ceilingOf(rental: Rental): number {
  return isLive(rental) ? rental.committedUsd : rental.unsettled?.ceilingUsd ?? 0;
}

export function remainingOf({ limit, spent, committed }: Funds): number {
  return Math.max(0, limit - spent - committed);
}

/** Read it in the transaction that commits an amount. That is what keeps racing rents within the budget. */
export async function fundsOf(db: Queries, project: string, limit: number): Promise<Funds> {
  return fundsFor(await rentalsChargedTo(db, project), limit);
}

/** What the owner's rentals have taken of their `max_usd`. Without one, the limit is infinite. */
export async function ownFundsOf(db: Queries, { project, settings }: Policy, owner: string): Promise<Funds> {
  const rentals = (await rentalsChargedTo(db, project)).filter((rental) => rental.owner === owner);
  return { ...fundsFor(rentals, quotaOf(settings, owner, "max_usd") ?? Infinity), owner };
}

/** What a rental that exists can still draw on: the project's budget or its owner's quota, whichever has less left. */
export async function fundsForMore(db: Queries, policy: Policy | null, rental: Rental, limit: number): Promise<Funds> {
  const funds = await fundsOf(db, rental.project, limit);
  const own = policy?.project === rental.project ? await ownFundsOf(db, policy, rental.owner) : funds;
  return remainingOf(own) < remainingOf(funds) ? own : funds;
}

function fundsFor(rentals: Rental[], limit: number): Funds {
  const now = Date.now();
  return {
    limit,
    spent: sum(rentals.map((rental) => spentOn(rental, now))),
    committed: sum(rentals.map((rental) => Math.max(0, ceilingOf(rental) - spentOn(rental, now)))),
  };
}

export async function budgetOf(db: Queries, project: string, maxTotalUsd: number): Promise<Budget> {
  const funds = await fundsOf(db, project, maxTotalUsd);
  return {
    spent_usd: round(funds.spent, 4),
    committed_usd: round(funds.committed, 4),
    remaining_usd: round(remainingOf(funds), 4),
  };
}

/** The refusal, if `amount` more cannot be set aside. */
export function whyUnaffordable({ limit, spent, committed, owner }: Funds, amount: number): BrokerError | null {
  if (spent + committed + amount <= limit + 1e-9) return null;
  const whole = owner === undefined ? `max_total_usd = ${limit}` : `the max_usd = ${limit} of ${owner}`;
  const message = `This could cost ${usd(amount)}. Of ${whole}, ${usd(spent)} is spent and ` +
    `${usd(committed)} is set aside for other rentals.`;
  if (owner === undefined) {
    return new BrokerError("BUDGET_EXCEEDED", message, {
      hint: "Rent for fewer hours, pick a cheaper offer or destroy a rental. Only a human can raise max_total_usd.",
    });
  }
  const raising = howToRaise(owner, "max_usd", Math.ceil(spent + committed + amount));
  return new BrokerError("QUOTA_EXCEEDED", message, { hint: `Rent for less, or destroy a rental. ${raising}` });
}

/** The part of a rental's cost that arose after `since`. */
export function spentSince(rental: Rental, since: number, now: number): number {
  if (rental.createdAt >= since) return spentOn(rental, now);
  if (!isLive(rental) && (rental.reportedAt ?? rental.createdAt) < since) return 0;
  return Math.max(0, spentOn(rental, now) - estimatedCost(rental, stoppedAtOf(rental) ?? since, since));
}
