import { fundsForMore } from "./budget.ts";
import type { CloudContext } from "./context.ts";
import type { Rental } from "./rental.ts";
import { changeRental } from "./store.ts";
import { recoveryEnded, recoveryRequested, startAccepted } from "./transitions.ts";

/** Asks for a stopped rental to run again for a short time, within the budget. The keeper does the rest. */
export async function requestRecovery(
  context: CloudContext,
  known: Rental,
  options: { isByHand: boolean },
): Promise<Rental> {
  const policy = await context.policy.approved();
  // A human may have raised the budget since, to pay for this.
  const limit = (policy?.project === known.project && policy.settings.cloud?.max_total_usd) || known.maxTotalUsd;
  const rental = await changeRental(
    context.db,
    known,
    async (current, tx) =>
      recoveryRequested(current, await fundsForMore(tx, policy, current, limit), options, Date.now()),
  );
  // The keeper would do this too, but here the caller learns of a refusal.
  return rental.state === "recovering" && !rental.isStartAccepted ? await startInstance(context, rental) : rental;
}

export async function startInstance({ db, providers }: CloudContext, rental: Rental): Promise<Rental> {
  const isAccepted = await providers[rental.provider].start(rental.instanceId!);
  return isAccepted ? await changeRental(db, rental, startAccepted) : rental;
}

/** The rental stays in recovery until the stop is accepted, because a queued start could begin to bill at any time. */
export async function endRecovery({ db, providers }: CloudContext, rental: Rental): Promise<Rental> {
  await providers[rental.provider].stop(rental.instanceId!);
  return await changeRental(db, rental, (current) => recoveryEnded(current, Date.now()));
}
