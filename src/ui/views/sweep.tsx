import type { VNode } from "preact";
import { useRef } from "preact/hooks";
import { numberText } from "../../base/text.ts";
import { valueText } from "../../overview/words.ts";
import { Curves, LookControls } from "../charts/curves.tsx";
import { type Dot, Scatter } from "../charts/scatter.tsx";
import { colourOf } from "../charts/series.ts";
import type { Output } from "../data/api.ts";
import { changeSettings, useRoute } from "../data/route.ts";
import { useTool } from "../data/use_tool.ts";
import { hasOwners } from "../data/viewer.ts";
import { placeText, runtimeText } from "../format.ts";
import { Action } from "../parts/action.tsx";
import { Badge, CountsBar, IdLink, JobBadge } from "../parts/badges.tsx";
import { Heads, PageHead, Section, Table } from "../parts/layout.tsx";
import { usePicking } from "../parts/picking.tsx";
import { FaultBox, Loaded, Warnings } from "../parts/states.tsx";

type Sweep = Output<"view_sweep">;
/** By job id, for the runs whose curves are drawn. */
type Colours = Map<string, string>;

const MAX_DRAWN = 50;
const DRAWN_COUNTS = [5, 10, 20, MAX_DRAWN];
const UNDRAWN_COLOUR = "#8793a8";

function rankText({ value, mean }: Sweep["runs"][number]): string {
  if (value === null) return "–";
  if (!mean) return numberText(value);
  return `${numberText(value)}${
    mean.spread === null ? "" : ` ± ${numberText(mean.spread)}`
  } (${mean.count} of ${mean.total})`;
}

function Leaderboard({ sweep, colours }: { sweep: Sweep; colours: Colours }): VNode {
  const { runs, parameters, metric, average_over, rank_by, is_cut } = sweep;
  const picking = usePicking();
  const ranking = metric ? `${average_over ? "mean " : ""}${rank_by === "best" ? "best " : ""}${metric}` : "";
  return (
    <Section title="Leaderboard" aside={picking.button}>
      <Table label="Leaderboard">
        <Heads
          names={["", "#", average_over ? "One of its runs" : "Run", ranking, ...parameters, "State", "Time", "Where"]}
        />
        <tbody>
          {runs.map((run, index) => (
            <tr key={run.job_id}>
              <td>{picking.boxOf(run.job_id)}</td>
              <td class="muted">{run.value === null ? "" : index + 1}</td>
              <td>
                <i class="dot" style={{ background: colours.get(run.job_id) ?? "transparent" }} />
                <IdLink id={run.job_id} />
              </td>
              <td>
                <strong>{metric && rankText(run)}</strong>
              </td>
              {run.parameters.map((value, at) => <td key={at} class="mono">{valueText(value)}</td>)}
              <td>
                <JobBadge job={run} />
              </td>
              <td>{runtimeText(run)}</td>
              <td class="muted">{placeText(run)}</td>
            </tr>
          ))}
        </tbody>
      </Table>
      {is_cut && <p class="muted small">The best {runs.length} of {sweep.total} runs are shown.</p>}
    </Section>
  );
}

function ParameterPlots(
  { sweep: { runs, parameters, metric, average_over }, colours }: { sweep: Sweep; colours: Colours },
): VNode | null {
  const isLog = useRoute().query.has("log");
  const dotsOf = (at: number): Dot[] =>
    runs.flatMap(({ job_id: id, job_lifecycle, value, parameters: settings }) =>
      value === null ? [] : {
        id,
        value,
        setting: valueText(settings[at]),
        colour: colours.get(id) ?? UNDRAWN_COLOUR,
        isPartial: job_lifecycle !== "succeeded",
      }
    );
  if (!metric || parameters.length === 0 || dotsOf(0).length === 0) return null;
  return (
    <Section
      title={`Parameters against ${average_over ? "mean " : ""}${metric}`}
      aside={dotsOf(0).some(({ isPartial }) => isPartial) && (
        <span class="muted small">A hollow dot is a run that has not succeeded.</span>
      )}
    >
      <div class="scatters">
        {parameters.map((name, at) => (
          <Scatter key={name} parameter={name} metric={metric} dots={dotsOf(at)} isLog={isLog} />
        ))}
      </div>
    </Section>
  );
}

/** A run keeps its colour for as long as it is drawn, however the ranking changes. */
function useColours(ids: string[]): Colours {
  const slots = useRef(new Map<string, number>()).current;
  for (const id of slots.keys()) if (!ids.includes(id)) slots.delete(id);
  for (const id of ids.filter((id) => !slots.has(id))) {
    const taken = [...slots.values()];
    slots.set(id, ids.findIndex((_, slot) => !taken.includes(slot)));
  }
  return new Map(ids.map((id) => [id, colourOf(slots.get(id)!)]));
}

function Body({ sweep }: { sweep: Sweep }): VNode {
  const { sweep_id: id, name, note, state, counts, total, metric_names } = sweep;
  const { query } = useRoute();
  const metric = query.get("metric") ?? metric_names.find((name) => name === sweep.metric) ?? metric_names[0];
  const drawnCount = DRAWN_COUNTS.find((count) => `${count}` === query.get("top")) ?? 10;
  const rows = sweep.runs.filter(({ started_ids }) => started_ids.length).slice(0, drawnCount);
  const colours = useColours(rows.map(({ job_id }) => job_id));
  // All the runs of a mean are drawn, in its colour.
  const drawn = new Map(
    rows.flatMap(({ job_id, started_ids }) => started_ids.map((id) => [id, colours.get(job_id)!] as const)).slice(
      0,
      MAX_DRAWN,
    ),
  );
  const subject = { kind: "sweep", id, owner: sweep.owner, label: name ? `${name} (${id})` : id } as const;
  const mayRetry = Boolean(
    counts.failed || counts.process_gone_unknown_outcome || (counts.cancelled ?? 0) > (sweep.pruned ?? 0),
  );
  const actions = (
    <>{mayRetry && <Action action="retry" {...subject} />}{state !== "done" && <Action action="stop" {...subject} />}</>
  );
  const controls = (
    <>
      <select
        aria-label="Metric"
        value={metric}
        onChange={(event) => changeSettings({ metric: event.currentTarget.value })}
      >
        {metric_names.map((name) => <option key={name} value={name}>{name}</option>)}
      </select>
      <select
        aria-label="Runs drawn"
        value={drawnCount}
        onChange={(event) => changeSettings({ top: event.currentTarget.value })}
      >
        {DRAWN_COUNTS.map((count) => <option key={count} value={count}>Best {count}</option>)}
      </select>
      <LookControls />
    </>
  );
  return (
    <>
      <PageHead title={name ?? `Sweep of ${total} runs`} badge={<Badge state={state} />} aside={actions}>
        <span class="mono">{id}</span>
        {hasOwners([sweep]) && ` · ${sweep.owner}`}
        {note && ` · ${note}`}
      </PageHead>
      <CountsBar counted={sweep} />
      {sweep.error && <FaultBox fault={sweep.error} />}
      <Warnings
        warnings={[...sweep.waiting_for ? [`It is waiting for ${sweep.waiting_for}.`] : [], ...sweep.warnings ?? []]}
      />
      {metric && drawn.size > 0 && (
        <Section title="Curves" aside={controls}>
          <Curves ids={[...drawn.keys()].sort()} names={[metric]} colours={drawn} isLive={state === "active"} />
        </Section>
      )}
      <ParameterPlots sweep={sweep} colours={colours} />
      <Leaderboard sweep={sweep} colours={colours} />
    </>
  );
}

export function SweepView({ id }: { id: string }): VNode {
  return (
    <Loaded reading={useTool("view_sweep", { sweep_id: id }, { everyMs: 3000 })}>
      {(sweep) => <Body sweep={sweep} />}
    </Loaded>
  );
}
