import type { VNode } from "preact";
import { sum } from "../../base/collections.ts";
import { plural, usd } from "../../base/text.ts";
import type { Grouping } from "../../overview/usage.ts";
import { gpuHoursText } from "../../overview/words.ts";
import type { Output } from "../data/api.ts";
import { useRoute } from "../data/route.ts";
import { useTool } from "../data/use_tool.ts";
import { Choice, Figure, Heads, PageHead, PERIODS, Section, Table } from "../parts/layout.tsx";
import { Empty, Loaded } from "../parts/states.tsx";

type Row = Output<"view_usage">["rows"][number];

function quotaText({ max_gpus, max_usd }: Row): string {
  const parts = [max_gpus !== undefined && `${plural(max_gpus, "GPU")} at once`, max_usd !== undefined && usd(max_usd)];
  return parts.filter(Boolean).join(", ") || "–";
}

function UsageTable({ rows, by }: { rows: Row[]; by: Grouping }): VNode {
  const most = Math.max(...rows.map(({ gpu_hours }) => gpu_hours)) || 1;
  const hasQuotas = rows.some((row) => quotaText(row) !== "–");
  return (
    <Table label="Usage">
      <Heads
        names={[by === "user" ? "User" : "Node", "GPU hours", "", "Cost", "Runs", ...hasQuotas ? ["Quota"] : []]}
      />
      <tbody>
        {rows.map((row) => (
          <tr key={row[by]}>
            <td>
              <strong>{row[by]}</strong>
            </td>
            <td>{gpuHoursText(row.gpu_hours)}</td>
            <td class="what">
              <div class="bar">
                <i class="busy" style={{ width: `${100 * row.gpu_hours / most}%` }} />
              </div>
            </td>
            <td>{usd(row.cost_usd)}</td>
            <td>{row.runs}</td>
            {hasQuotas && <td class="muted">{quotaText(row)}</td>}
          </tr>
        ))}
      </tbody>
    </Table>
  );
}

export function UsageView(): VNode {
  const { query } = useRoute();
  const [since, by] = [query.get("since") ?? "7d", query.get("by") === "node" ? "node" as const : "user" as const];
  const grouping = <Choice label="Group by" setting="by" value={by} options={[["user", "Users"], ["node", "Nodes"]]} />;
  return (
    <>
      <PageHead title="Usage" aside={<Choice label="Period" setting="since" value={since} options={PERIODS} />} />
      <Loaded reading={useTool("view_usage", { since, by })}>
        {({ rows }) =>
          rows.length === 0 ? <Empty title="Nothing has run in this time">Choose a longer one.</Empty> : (
            <>
              <div class="figures">
                <Figure label="GPU hours" value={gpuHoursText(sum(rows.map(({ gpu_hours }) => gpu_hours)))} />
                <Figure label="Rentals" value={usd(sum(rows.map(({ cost_usd }) => cost_usd)))} />
              </div>
              <Section title="This project" aside={grouping}>
                <UsageTable rows={rows} by={by} />
              </Section>
            </>
          )}
      </Loaded>
    </>
  );
}
