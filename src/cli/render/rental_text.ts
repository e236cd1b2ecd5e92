import { usd } from "../../base/text.ts";
import type { Budget } from "../../cloud/budget.ts";
import type { RentalView } from "../../cloud/view.ts";
import { viewLiveRentals } from "../../tools/shell/views.ts";
import type { Session } from "../session.ts";
import { ownerText, stateText } from "./job_text.ts";
import { errorLines, type Line, note, styled } from "./output.ts";

export function budgetLines(budget: Budget | null): Line[] {
  if (!budget) return [];
  return [
    styled(
      "dim",
      `budget: ${usd(budget.spent_usd)} spent, ${usd(budget.committed_usd)} set aside, ${
        usd(budget.remaining_usd)
      } left`,
    ),
  ];
}

export function rentalLines(rental: RentalView): Line[] {
  const { node_id, state, cost_per_hour, deadline, waiting_for } = rental;
  const facts = [
    `${rental.gpu_count}× ${rental.model}`,
    cost_per_hour > 0 && `${usd(cost_per_hour)} an hour`,
    !rental.adopted && `${usd(rental.cost_usd)} ${cost_per_hour ? "so far" : "in all"}`,
    (state === "starting" || state === "ready") && (deadline ? `ends by ${deadline}` : "never ended automatically"),
    rental.interruptible && "interruptible",
    waiting_for,
  ];
  return [
    [node_id, " ", ownerText(rental), stateText(state), `: ${facts.filter(Boolean).join(", ")}`],
    ...(rental.note ? [styled("yellow", `  ${rental.note}`)] : []),
    ...(rental.error ? errorLines(rental.error) : []),
  ];
}

/** Prints the project's live rentals, so that whoever looks at jobs or GPUs sees what is costing money. */
export async function mentionRentals(session: Session): Promise<void> {
  note(...(await session.call(viewLiveRentals)).rentals.flatMap(rentalLines));
}
