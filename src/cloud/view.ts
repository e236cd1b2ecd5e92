import { within } from "../base/async.ts";
import { round } from "../base/collections.ts";
import { isoTime } from "../base/ids.ts";
import type { ErrorBody } from "../errors/error.ts";
import { whyNotReady } from "./access.ts";
import { spentOn } from "./budget.ts";
import { reconcileRentals } from "./lifecycle.ts";
import { type CloudContext, liveRentals, nodeIdOf, type Rental, type RentalState } from "./rental.ts";

export interface RentalView {
  node_id: string;
  state: RentalState;
  model: string;
  gpu_count: number;
  /** USD an hour while it runs, and what it costs an hour now. */
  price: number;
  cost_per_hour: number;
  cost_usd: number;
  deadline: string | null;
  waiting_for?: string;
  note?: string;
  adopted?: true;
  error?: ErrorBody;
}

export function rentalView(rental: Rental): RentalView {
  const stopped = rental.state === "stopped" ? whyNotReady(rental)!.body : null;
  return {
    node_id: nodeIdOf(rental),
    state: rental.state,
    model: rental.model,
    gpu_count: rental.gpuCount,
    price: round(rental.price, 4),
    cost_per_hour: round(rental.costUsd !== null ? 0 : stopped ? rental.storagePrice : rental.price, 4),
    cost_usd: round(spentOn(rental), 4),
    deadline: rental.deadline === null ? null : isoTime(rental.deadline),
    waiting_for: rental.state === "ready" ? undefined : rental.progress,
    note: stopped ? `${stopped.message} ${stopped.hint}` : undefined,
    adopted: rental.isAdopted || undefined,
    error: rental.error,
  };
}

/** The project's live rentals. The provider is asked first if no keeper has done so lately, as on the morning after. */
export async function currentRentals(
  context: CloudContext,
  { staleMs = 5000 }: { staleMs?: number } = {},
): Promise<Rental[]> {
  if (!context.policy.path) return [];
  const ref = await context.policy.ref();
  const known = await liveRentals(context.db, ref);
  const stale = known.filter(({ state, seenAt = 0 }) => state !== "starting" && Date.now() - seenAt > staleMs);
  if (stale.length === 0 || !context.provider.keyPrint()) return known;
  await within(reconcileRentals(context, stale).catch(() => {}), Date.now() + 3000);
  return await liveRentals(context.db, ref);
}
