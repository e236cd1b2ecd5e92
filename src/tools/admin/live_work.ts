import { z } from "zod";
import { allLiveRentals } from "../../cloud/store.ts";
import { type RentalView, rentalView } from "../../cloud/view.ts";
import { BrokerError, type ErrorBody, orError } from "../../errors/error.ts";
import { release } from "../../inference/release.ts";
import { reservationsOwnedBy } from "../../inference/store.ts";
import { type JobBrief, jobBrief } from "../../jobs/report/view.ts";
import { graceOf } from "../../jobs/request.ts";
import { activeAttempts } from "../../jobs/store.ts";
import { requestStop } from "../../jobs/track/stop.ts";
import type { Queries } from "../../store/db.ts";
import { getSweep } from "../../sweeps/store.ts";
import { stopSweep } from "../../sweeps/sweep.ts";
import { type SweepView, sweepView } from "../../sweeps/view.ts";
import { id } from "../parameters.ts";
import { destroyRental } from "../rentals/destroy_node.ts";
import { defineTool } from "../tool.ts";
import { FOR_HUMANS } from "./common.ts";

/** All that one owner has going, in every project of the store. A model is left out, because others use it too. */
export interface LiveWork {
  jobs: JobBrief[];
  sweeps: SweepView[];
  reservations: { reservation_id: string; node_id: string | null }[];
  rentals: RentalView[];
}

export async function liveWorkOf(db: Queries, owner: string): Promise<LiveWork> {
  const attempts = await activeAttempts(db, { owner });
  const sweepIds = new Set(attempts.flatMap(({ sweepId }) => sweepId ?? []));
  const reservations = await reservationsOwnedBy(db, owner);
  return {
    jobs: attempts.filter(({ sweepId }) => !sweepId).map(jobBrief),
    sweeps: await Promise.all([...sweepIds].map((id) => sweepView(db, { id }))),
    reservations: reservations.map(({ id, target }) => ({ reservation_id: id, node_id: target?.id ?? null })),
    rentals: (await allLiveRentals(db)).filter((rental) => rental.owner === owner).map(rentalView),
  };
}

export const stopWorkOf = defineTool({
  ...FOR_HUMANS,
  name: "stop_work_of",
  description: "Stop a user's jobs and sweeps, release their reservations, and end their idle rentals.",
  input: z.strictObject({ user: id }),
  async run({ user }, context) {
    const { broker, deadline } = context;
    const { db } = broker;
    const errors: ErrorBody[] = [];
    /** One failure keeps nothing else from being stopped. */
    const tryTo = async (work: Promise<unknown>): Promise<void> => {
      const result = await orError(work);
      if (result instanceof BrokerError) errors.push(result.body);
    };
    // Waiting ones come first, so that none starts on a GPU that another has just given up.
    const attempts = (await activeAttempts(db, { owner: user }))
      .sort((a, b) => Number(a.phase.stage === "placed") - Number(b.phase.stage === "placed"));
    for (const [attempt] of Map.groupBy(attempts, ({ sweepId, jobId }) => sweepId ?? jobId).values()) {
      if (attempt.sweepId) await tryTo(stopSweep(broker, (await getSweep(db, attempt.sweepId))!, undefined));
      else await tryTo(requestStop(broker, attempt, graceOf(attempt.request)));
    }
    for (const { id, target } of await reservationsOwnedBy(db, user)) {
      if (target) await tryTo(release(broker, broker.fleet.node(target), id, deadline));
    }
    // Without force, a rental that still has files is refused. It ends by itself once they are home and it is idle.
    const rentals = (await allLiveRentals(db)).filter(({ owner, isAdopted }) => owner === user && !isAdopted);
    for (const rental of rentals) await tryTo(destroyRental(context, rental, { force: false }));
    return { user, errors };
  },
});
