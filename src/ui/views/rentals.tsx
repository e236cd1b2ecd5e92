import type { VNode } from "preact";
import { usd } from "../../base/text.ts";
import type { Budget } from "../../cloud/budget.ts";
import type { Output } from "../data/api.ts";
import { useTool } from "../data/use_tool.ts";
import { hasOwners } from "../data/viewer.ts";
import { timeText } from "../format.ts";
import { Badge } from "../parts/badges.tsx";
import { Figure, Heads, PageHead, Section, Table } from "../parts/layout.tsx";
import { Empty, Hint, Loaded } from "../parts/states.tsx";

function BudgetFigures(
  { budget: { spent_usd, committed_usd, remaining_usd }, limit }: { budget: Budget; limit: number },
): VNode {
  const width = (amount: number): Record<string, string> => ({ width: `${100 * amount / limit}%` });
  return (
    <div class="figures">
      <Figure label="Budget" value={usd(limit)}>
        <div class="bar">
          <i class="busy" style={width(spent_usd)} />
          <i class="warn" style={width(committed_usd)} />
        </div>
      </Figure>
      <Figure label="Spent" value={usd(spent_usd)} />
      <Figure label="Set aside" value={usd(committed_usd)}>
        <span class="muted small">The most that live rentals can still cost</span>
      </Figure>
      <Figure label="Left" value={usd(remaining_usd)} />
    </div>
  );
}

function RentalTable({ rentals }: Pick<Output<"view_rentals">, "rentals">): VNode {
  return (
    <Table label="Rentals">
      <Heads
        names={[
          "Rental",
          ...hasOwners(rentals) ? ["Owner"] : [],
          "State",
          "GPUs",
          "An hour",
          "Cost",
          "Rented",
          "Ends by",
        ]}
      />
      <tbody>
        {rentals.map((rental) => (
          <tr key={`${rental.node_id} ${rental.rented_at}`}>
            <td class="wraps">
              <strong class="mono">{rental.node_id}</strong>
              <p class="muted small">
                <Hint text={rental.error?.message ?? rental.note ?? rental.waiting_for ?? ""} />
              </p>
            </td>
            {hasOwners(rentals) && <td>{rental.owner}</td>}
            <td>
              <Badge state={rental.state} />
            </td>
            <td>{rental.gpu_count}× {rental.model}</td>
            <td>{rental.cost_per_hour ? usd(rental.cost_per_hour) : "–"}</td>
            <td>{rental.adopted ? "outside the budget" : usd(rental.cost_usd)}</td>
            <td class="muted">{timeText(rental.rented_at)}</td>
            <td class="muted">
              {rental.deadline && ["starting", "ready"].includes(rental.state) ? timeText(rental.deadline) : "–"}
            </td>
          </tr>
        ))}
      </tbody>
    </Table>
  );
}

export function RentalsView(): VNode {
  return (
    <>
      <PageHead title="Rentals" />
      <Loaded reading={useTool("view_rentals", {}, { everyMs: 5000 })}>
        {({ rentals, budget, limit_usd }) => (
          <>
            {budget && limit_usd && <BudgetFigures budget={budget} limit={limit_usd} />}
            {rentals.length
              ? (
                <Section title="Live and past">
                  <RentalTable rentals={rentals} />
                </Section>
              )
              : budget
              ? (
                <Empty title="Nothing has been rented">
                  <code>gpubroker search</code> shows the offers.
                </Empty>
              )
              : (
                <Empty title="This project rents nothing">
                  A <code>[cloud]</code> table in the policy gives it a budget.
                </Empty>
              )}
          </>
        )}
      </Loaded>
    </>
  );
}
