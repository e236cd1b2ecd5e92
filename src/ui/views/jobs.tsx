import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { numberText } from "../../base/text.ts";
import type { Lifecycle } from "../../jobs/attempt.ts";
import { goalByName } from "../../jobs/metrics/names.ts";
import type { JobOrder } from "../../jobs/store.ts";
import type { Output } from "../data/api.ts";
import { changeSettings, pageOf, useRoute } from "../data/route.ts";
import { useTool } from "../data/use_tool.ts";
import { hasOwners } from "../data/viewer.ts";
import { commandText, placeText, runtimeText, shortId, timeText } from "../format.ts";
import { JobBadge } from "../parts/badges.tsx";
import { Choice, PageHead, PERIODS, Table } from "../parts/layout.tsx";
import { type Picking, usePicking } from "../parts/picking.tsx";
import { Empty, Loaded } from "../parts/states.tsx";

const STATES = new Map<string, Lifecycle[]>([
  ["running", ["running", "stopping"]],
  ["queued", ["queued", "launch_outcome_unknown"]],
  ["succeeded", ["succeeded"]],
  ["failed", ["failed", "process_gone_unknown_outcome"]],
  ["cancelled", ["cancelled"]],
]);
const TYPING_PAUSE_MS = 200;

/** The two orders of a column: that of the first click, and its reverse. `sort` in the address is one of them. */
type Orders = [first: string, second: string];
const DESCENDING = /^(newest|longest|max:)/;

function ordersOf(metric: string): Orders {
  return goalByName(metric) === "max" ? [`max:${metric}`, `min:${metric}`] : [`min:${metric}`, `max:${metric}`];
}

function SortHead({ text, orders, sort }: { text: string; orders: Orders; sort: string }): VNode {
  const direction = !orders.includes(sort) ? undefined : DESCENDING.test(sort) ? "descending" : "ascending";
  return (
    <th aria-sort={direction}>
      <button
        type="button"
        onClick={() => changeSettings({ sort: sort === orders[0] ? orders[1] : orders[0], page: 0 })}
      >
        {text}
      </button>
    </th>
  );
}

function JobTable(
  { data: { jobs, columns }, sort, picking }: { data: Output<"view_jobs">; sort: string; picking: Picking },
): VNode {
  return (
    <Table label="Jobs">
      <thead>
        <tr>
          <th aria-label="Compare" />
          <th>Job</th>
          {hasOwners(jobs) && <th>Owner</th>}
          <th>State</th>
          {columns.map((name) => (
            <SortHead
              key={name}
              text={name}
              orders={ordersOf(name)}
              sort={sort}
            />
          ))}
          <th>Where</th>
          <SortHead text="Time" orders={["longest", "shortest"]} sort={sort} />
          <SortHead text="Submitted" orders={["newest", "oldest"]} sort={sort} />
        </tr>
      </thead>
      <tbody>
        {jobs.map((job) => (
          <tr key={job.job_id}>
            <td>{picking.boxOf(job.job_id)}</td>
            <td class="what">
              <a class="plain cut" href={pageOf(job.job_id)}>
                <strong>{job.name ?? job.script}</strong> <span class="mono muted">{shortId(job.job_id)}</span>
              </a>
              <span class="mono muted cut" title={commandText(job)}>{job.own_args || commandText(job)}</span>
            </td>
            {hasOwners(jobs) && <td>{job.owner}</td>}
            <td>
              <JobBadge job={job} />
              {job.job_lifecycle !== "cancelled" && <span class="mono muted tiny">{job.error_code}</span>}
            </td>
            {columns.map((name) => (
              <td key={name}>{Object.hasOwn(job.metrics, name) ? numberText(job.metrics[name]) : "–"}</td>
            ))}
            <td class="muted">{placeText(job)}</td>
            <td>{runtimeText(job)}</td>
            <td class="muted">{timeText(job.submitted_at)}</td>
          </tr>
        ))}
      </tbody>
    </Table>
  );
}

/** The text as it was when typing last paused. */
function useAfterPause(typed: string): string {
  const [text, setText] = useState(typed);
  useEffect(() => {
    const timer = setTimeout(() => setText(typed), TYPING_PAUSE_MS);
    return () => clearTimeout(timer);
  }, [typed]);
  return text;
}

function SearchBox({ search }: { search: string }): VNode {
  return (
    <input
      type="search"
      aria-label="Search jobs"
      placeholder="Search names, arguments, notes, hosts, owners, errors"
      maxLength={200}
      value={search}
      onInput={(event) => changeSettings({ search: event.currentTarget.value, page: 0 })}
    />
  );
}

export function JobsView(): VNode {
  const { search = "", state = "", since = "", sort = "newest", page: pageText } = Object.fromEntries(useRoute().query);
  const [page, picking] = [Number(pageText) || 0, usePicking()];
  const [, goal, metric] = /^(min|max):(.+)$/s.exec(sort) ?? [];
  const order = metric ? { sort_by: metric, goal: goal as "min" | "max" } : { order: sort as JobOrder };
  const input = {
    search: useAfterPause(search),
    lifecycles: STATES.get(state),
    since: since || undefined,
    page,
    ...order,
  };
  const reading = useTool("view_jobs", input, { everyMs: 3000, keepsOld: true });
  const stateOptions = [...STATES.keys()].map((
    name,
  ): [string, string] => [name, name[0].toUpperCase() + name.slice(1)]);
  const otherMetrics = reading.data?.metric_names.slice(reading.data.columns.length) ?? [];
  return (
    <>
      <PageHead title="Jobs" aside={picking.button} />
      <div class="controls filters">
        <SearchBox search={search} />
        <Choice label="State" setting="state" value={state} options={[["", "All"], ...stateOptions]} />
        <select
          aria-label="Period"
          value={since}
          onChange={(event) => changeSettings({ since: event.currentTarget.value, page: 0 })}
        >
          <option value="">Any time</option>
          {PERIODS.map(([value, text]) => <option key={value} value={value}>Last {text}</option>)}
        </select>
        {otherMetrics.length > 0 && (
          <select
            aria-label="Sort by another metric"
            value=""
            onChange={(event) => changeSettings({ sort: ordersOf(event.currentTarget.value)[0], page: 0 })}
          >
            <option value="">Sort by…</option>
            {otherMetrics.map((name) => <option key={name} value={name}>{name}</option>)}
          </select>
        )}
      </div>
      <Loaded reading={reading}>
        {(data) => (
          <>
            {data.jobs.length
              ? <JobTable data={data} sort={sort} picking={picking} />
              : search || state || since || metric || page
              ? (
                <Empty title="No job matches">
                  <a href="#/jobs">Show all jobs</a>
                </Empty>
              )
              : (
                <Empty title="No jobs yet">
                  Start one with <code>gpubroker run train.py</code>.
                </Empty>
              )}
            <div class="controls pages">
              {metric && <span class="muted small">Jobs without a finite {metric} are left out.</span>}
              {page > 0 && <button type="button" onClick={() => changeSettings({ page: page - 1 })}>Previous</button>}
              {data.has_more && <button type="button" onClick={() => changeSettings({ page: page + 1 })}>Next</button>}
            </div>
          </>
        )}
      </Loaded>
    </>
  );
}
