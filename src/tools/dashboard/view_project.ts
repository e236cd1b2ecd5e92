import { z } from "zod";
import { isoTime } from "../../base/ids.ts";
import { isLive } from "../../cloud/rental.ts";
import { rentalsChargedTo } from "../../cloud/store.ts";
import { currentRentals, rentalView } from "../../cloud/view.ts";
import { currentBudget } from "../rentals/common.ts";
import { defineView } from "./view.ts";

const MAX_ENDED_RENTALS = 50;

export const viewProject = defineView({
  name: "view_project",
  description: "The project's name, and what the caller may do.",
  input: z.strictObject({}),
  async run(_, { broker, caller }) {
    const { scope, user, via } = caller;
    return {
      project: (await broker.policy.ref()).project,
      scope,
      user,
      changes_only_own: via === "http",
      is_demo: broker.demo,
    };
  },
});

export const viewRentals = defineView({
  name: "view_rentals",
  description: "The project's live rentals, those that ended last, and its budget.",
  input: z.strictObject({}),
  async run(_, { broker }) {
    const live = await currentRentals(broker);
    const charged = await rentalsChargedTo(broker.db, (await broker.policy.ref()).project);
    const ended = charged.filter((rental) => !isLive(rental)).slice(-MAX_ENDED_RENTALS).reverse();
    return {
      rentals: [...live, ...ended].map((rental) => ({ ...rentalView(rental), rented_at: isoTime(rental.createdAt) })),
      budget: await currentBudget(broker),
      limit_usd: (await broker.policy.approved())?.settings.cloud?.max_total_usd,
    };
  },
});
