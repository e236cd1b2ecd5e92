import { z } from "zod";
import { TIMED_OUT, within } from "../base/async.ts";
import { round } from "../base/collections.ts";
import type { Broker } from "../broker/open.ts";
import { type Budget, budgetOf } from "../cloud/budget.ts";
import { reconcileRentals } from "../cloud/lifecycle.ts";
import { rent } from "../cloud/rent.ts";
import { findRental, isLive, type Rental } from "../cloud/rental.ts";
import { requestDestroy } from "../cloud/teardown.ts";
import { type RentalView, rentalView } from "../cloud/view.ts";
import { BrokerError } from "../errors/error.ts";
import { checkOwner } from "../jobs/stop.ts";
import { waitFor } from "../jobs/wait.ts";
import { forgetNodeList } from "./list_nodes.ts";
import { id, keyOfCall, min_vram_gb, request_key, wait_sec, waitDeadline } from "./parameters.ts";
import { defineTool, type ToolContext } from "./tool.ts";

const DEFAULT_DISK_GB = 40;

function tooSlow(): BrokerError {
  const hint = "Call again. For rent_node, pass the same request_key, or look at list_nodes first.";
  return new BrokerError("PROVIDER_UNAVAILABLE", "There was no answer within sync_timeout_sec.", {
    hint,
    retryAfterSeconds: 10,
  });
}

async function currentBudget({ db, policy }: Broker): Promise<Budget | null> {
  const approved = await policy.approved();
  return approved?.settings.cloud ? await budgetOf(db, approved.project, approved.settings.cloud.max_total_usd) : null;
}

export async function awaitRental(
  { broker, signal }: Pick<ToolContext, "broker" | "signal">,
  { label }: Rental,
  deadline: number,
  until: (rental: Rental) => boolean,
): Promise<Rental> {
  const { value } = await waitFor(broker, { deadline, signal }, async () => {
    const rental = await findRental(broker.db, null, label);
    return { value: rental, isDone: until(rental), active: [] };
  });
  return value;
}

export function isSettledIn({ state }: Rental): boolean {
  return state !== "starting" && state !== "destroying";
}

export const searchOffers = defineTool({
  name: "search_offers",
  description: "Vast.ai GPUs for rent, cheapest first, and what is left of the budget.",
  returns:
    "`offers[]`: `offer_id`, `model`, `gpu_count`, `vram`, `price` (USD an hour, with the disk), `reliability`, " +
    "`location`, `cuda`; `budget` (null without `[cloud]`)",
  scope: "read",
  changes: false,
  input: z.strictObject({
    gpu_model: id.optional().describe("Such as RTX 4090 or h100"),
    max_price: z.number().positive().optional().describe("USD an hour. Default: the policy's limit"),
    min_vram_gb,
    gpu_count: z.int().positive().optional().describe("Exactly this many"),
    min_cuda: z.number().positive().optional().describe("Such as 12.8"),
    limit: z.int().positive().default(10).describe("Default 10, at most 64"),
  }),
  async run(input, { broker, deadline }) {
    const cloud = (await broker.policy.approved())?.settings.cloud;
    const { gpu_model: model, min_vram_gb: minVramGb, gpu_count: gpuCount, min_cuda: minCuda, limit } = input;
    const limits = {
      maxPrice: input.max_price ?? cloud?.max_price_per_hour,
      diskGb: cloud?.disk_gb ?? DEFAULT_DISK_GB,
      minHours: cloud?.max_hours,
    };
    const found = await within(
      broker.provider.search({ model, minVramGb, gpuCount, minCuda, limit, ...limits }),
      deadline,
    );
    if (found === TIMED_OUT) throw tooSlow();
    const offers = found.map(({ id, model, gpuCount, vramGb, price, reliability, location, cuda }) => (
      {
        offer_id: id,
        model,
        gpu_count: gpuCount,
        vram: vramGb,
        price: round(price, 4),
        reliability: reliability && round(reliability, 3),
        location,
        cuda,
      }
    ));
    return { offers, budget: await currentBudget(broker) };
  },
});

export const rentNode = defineTool({
  name: "rent_node",
  description:
    "Rent an offer, which costs money. The worst case is set aside from the approved budget first. Once ready " +
    "(see wait_for_jobs) it is a node like any other. It ends itself at its deadline, or when idle.",
  returns: "A [rental](#rentals), and `budget` {`spent_usd`, `committed_usd`, `remaining_usd`}",
  scope: "rent",
  changes: true,
  startsWork: true,
  input: z.strictObject({
    offer_id: z.preprocess(
      (value) => typeof value === "number" ? String(value) : value,
      z.string().trim().regex(/^\d{1,15}$/, "must be an offer_id from a search"),
    ),
    hours: z.number().positive().optional().describe("Default: max_hours"),
    image: z.string().optional().describe("One of the policy's images. Default: the first"),
    disk_gb: z.number().min(8).max(100_000).optional().describe("Default: the policy's"),
    wait_sec: wait_sec.describe("Wait this long for it to be ready. Default 0"),
    request_key,
  }),
  async run(input, context) {
    const { broker, caller, deadline } = context;
    let committed: Rental | undefined;
    const options = {
      policy: await context.policy(),
      owner: caller.name,
      key: await keyOfCall(context, "rent_node", input),
    };
    const onCommitted = (rental: Rental): void => void (committed = rental);
    const mayCommit = (): boolean => Date.now() < deadline;
    const rented = await within(rent(broker, input, { ...options, onCommitted, mayCommit }), deadline);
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
    const rental = await awaitRental(context, named, waitDeadline(context, input.wait_sec), isSettledIn);
    return { ...rentalView(rental), budget: await currentBudget(broker) };
  },
});

/** Done here rather than left to a keeper, because the rental may be another project's. */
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
    await within(reconcileRentals(broker, [current]), deadline);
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
  async run({ node_id }, context) {
    const { broker, caller } = context;
    const rental = await findRental(broker.db, await broker.policy.ref(), node_id);
    checkOwner(caller, rental, node_id);
    if (rental.isAdopted) {
      throw new BrokerError("POLICY_DENIED", `${node_id} was not rented by gpubroker.`, {
        hint: "Only a human ends it, with `gpubroker destroy`.",
      });
    }
    return await destroyRental(context, rental, { force: false });
  },
});
