import { z } from "zod";
import { TIMED_OUT, within } from "../../base/async.ts";
import { reconcileRental } from "../../cloud/reconcile.ts";
import { isLive, type Rental } from "../../cloud/rental.ts";
import { findRental } from "../../cloud/store.ts";
import { requestDestroy } from "../../cloud/teardown.ts";
import { type RentalView, rentalView } from "../../cloud/view.ts";
import { BrokerError } from "../../errors/error.ts";
import { forgetNodeList } from "../nodes/list_nodes.ts";
import { id } from "../parameters.ts";
import { defineTool, type ToolContext } from "../tool.ts";
import { awaitRental, tooSlow } from "./common.ts";

/** Destroys a rental, and waits for the provider to confirm. It is not left to a keeper, because it may be another project's. */
export async function destroyRental(
  context: ToolContext,
  rental: Rental,
  { force }: { force: boolean },
): Promise<RentalView> {
  const { broker, deadline } = context;
  let current = await within(requestDestroy(broker, rental, { force }), deadline);
  if (current === TIMED_OUT) throw tooSlow();
  forgetNodeList(broker);
  while (isLive(current) && Date.now() < deadline) {
    await within(reconcileRental(broker, current), deadline);
    current = await awaitRental(context, current, Math.min(deadline, Date.now() + 1500), (now) => !isLive(now));
  }
  return rentalView(current);
}

export const destroyNode = defineTool({
  name: "destroy_node",
  description: "End a rental and its charges. Refused while jobs run on it or their outputs are not home.",
  returns: "A [rental](#rentals). Its `state` is `destroying` until the provider has confirmed",
  scope: "rent",
  changes: true,
  input: z.strictObject({ node_id: id }),
  subjects: { node_id: { kinds: ["rental"], use: "change" } },
  async run({ node_id }, context) {
    const { broker } = context;
    const rental = await findRental(broker.db, await broker.policy.ref(), node_id);
    if (rental.isAdopted) {
      throw new BrokerError("POLICY_DENIED", `${node_id} was not rented by gpubroker.`, {
        hint: "Only a human ends it, with `gpubroker destroy`.",
      });
    }
    return await destroyRental(context, rental, { force: false });
  },
});
