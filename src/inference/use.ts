import type { JobContext } from "../jobs/context.ts";
import { dropHold } from "../jobs/schedule/limits.ts";
import type { ReservationUse } from "../nodes/channel/replies/tasks.ts";
import type { Reservation } from "./store.ts";

/** Asks the host of a reservation that has one. If the reservation has ended by itself, its hold is dropped. */
export async function useOf({ db, fleet }: JobContext, { id, target }: Reservation): Promise<ReservationUse> {
  const use = await fleet.node(target!).link.request("reservation_use", { id });
  if (use.state.state === "over") await dropHold(db, id, use.state);
  return use;
}
