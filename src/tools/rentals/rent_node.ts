import { z } from "zod";
import { TIMED_OUT, within } from "../../base/async.ts";
import { rent } from "../../cloud/rent.ts";
import { isLive, type Rental } from "../../cloud/rental.ts";
import { rentalView } from "../../cloud/view.ts";
import { forgetNodeList } from "../nodes/list_nodes.ts";
import { keyOfCall, request_key, wait_sec, waitDeadline } from "../parameters.ts";
import { defineTool } from "../tool.ts";
import { awaitRental, currentBudget, isSteady, tooSlow } from "./common.ts";

export const rentNode = defineTool({
  name: "rent_node",
  description:
    "Rent an offer, which costs money. The worst case is set aside from the approved budget first. Once ready " +
    "(see wait_for_jobs) it is a node like any other. It ends itself at its deadline, or when idle. For a job, its rent is simpler.",
  returns: "A [rental](#rentals), and `budget` {`spent_usd`, `committed_usd`, `remaining_usd`}",
  scope: "rent",
  changes: true,
  startsWork: true,
  input: z.strictObject({
    offer_id: z.preprocess(
      (value) => typeof value === "number" ? String(value) : value,
      z.string().trim().regex(/^(\d{1,15}|[a-z]+:[\w:-]{1,150})$/, "must be an offer_id from a search"),
    ),
    hours: z.number().positive().optional().describe("Default: max_hours"),
    image: z.string().max(1000).optional().describe("One of the policy's images. Default: the first"),
    disk_gb: z.number().min(8).max(100_000).optional().describe("Default: the policy's"),
    wait_sec: wait_sec.describe("Wait this long for it to be ready. Default 0"),
    request_key,
  }),
  async run(input, context) {
    const { broker, caller, deadline } = context;
    let committed: Rental | undefined;
    const options = {
      policy: await context.policy(),
      owner: caller.user,
      key: await keyOfCall(context, "rent_node"),
    };
    const onCommitted = (rental: Rental): void => {
      committed = rental;
    };
    // Past the deadline, the caller has been told that nothing was rented.
    const checkWanted = (): void => {
      if (Date.now() >= deadline) throw tooSlow();
    };
    const rented = await within(rent(broker, input, { ...options, onCommitted, checkWanted }), deadline);
    const known = rented === TIMED_OUT ? committed : rented;
    if (!known) throw tooSlow();
    forgetNodeList(broker);
    // If the reply to the create was lost, the keeper finds the instance by its label within moments.
    const named = await awaitRental(
      context,
      known,
      Math.min(deadline, Date.now() + 8000),
      (rental) => rental.instanceId !== null || !isLive(rental),
    );
    const rental = await awaitRental(context, named, waitDeadline(context, input.wait_sec), isSteady);
    return { ...rentalView(rental), budget: await currentBudget(broker) };
  },
});
