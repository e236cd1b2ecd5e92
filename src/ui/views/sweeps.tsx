import type { VNode } from "preact";
import { numberText } from "../../base/text.ts";
import { pageOf } from "../data/route.ts";
import { useTool } from "../data/use_tool.ts";
import { hasOwners } from "../data/viewer.ts";
import { shortId, timeText } from "../format.ts";
import { Badge, CountsBar } from "../parts/badges.tsx";
import { Heads, PageHead, Table } from "../parts/layout.tsx";
import { Empty, Loaded } from "../parts/states.tsx";

export function SweepsView(): VNode {
  return (
    <>
      <PageHead title="Sweeps" />
      <Loaded reading={useTool("view_sweeps", {})}>
        {({ sweeps }) =>
          sweeps.length === 0
            ? (
              <Empty title="No sweeps yet">
                Start one with <code>gpubroker sweep train.py --grid --lr=0.1,0.01 --metric loss</code>.
              </Empty>
            )
            : (
              <Table label="Sweeps">
                <Heads names={["Sweep", ...hasOwners(sweeps) ? ["Owner"] : [], "State", "Runs", "Best", "Submitted"]} />
                <tbody>
                  {sweeps.map((sweep) => (
                    <tr key={sweep.sweep_id}>
                      <td class="what">
                        <a class="plain cut" href={pageOf(sweep.sweep_id)}>
                          <strong>{sweep.name ?? "Sweep"}</strong>{" "}
                          <span class="mono muted">{shortId(sweep.sweep_id)}</span>
                        </a>
                        <span class="muted small cut">{sweep.note}</span>
                      </td>
                      {hasOwners(sweeps) && <td>{sweep.owner}</td>}
                      <td>
                        <Badge state={sweep.state} />
                      </td>
                      <td>
                        <CountsBar counted={sweep} />
                      </td>
                      <td>
                        {typeof sweep.best[0]?.metrics[sweep.metric!] === "number"
                          ? `${sweep.average_over ? "mean " : ""}${sweep.metric} ${
                            numberText(sweep.best[0].metrics[sweep.metric!])
                          }`
                          : "–"}
                      </td>
                      <td class="muted">{timeText(sweep.submitted_at)}</td>
                    </tr>
                  ))}
                </tbody>
              </Table>
            )}
      </Loaded>
    </>
  );
}
