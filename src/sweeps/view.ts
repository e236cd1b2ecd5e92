import { jsonSize, shorten } from "../base/text.ts";
import type { ErrorBody } from "../errors/error.ts";
import type { Attempt, Lifecycle, Over } from "../jobs/attempt.ts";
import { waitingForOf, withNumberInLine } from "../jobs/report/line.ts";
import { type JobBrief, jobBrief } from "../jobs/report/view.ts";
import {
  countPruned,
  countRuns,
  hasRunAt,
  hasSucceededRun,
  runsAt,
  runsOf,
  runsWith,
  sweepState,
} from "../jobs/store.ts";
import type { Queries } from "../store/db.ts";
import { halvingWarnings } from "./halving.ts";
import { leftOutWarnings } from "./hosts.ts";
import { bestRuns, type Leader, leadersOf, rankingWarnings } from "./ranking.ts";
import { getSweep, type Sweep } from "./store.ts";

export interface RankedRun
  extends Pick<JobBrief, "job_id" | "job_lifecycle" | "stop_reason" | "args" | "code_hash" | "metrics"> {
  /** Where the metric is a mean: its standard deviation, how many values it is of, and how many runs there are. */
  spread?: number | null;
  averaged?: number;
  runs?: number;
}

export interface SweepView {
  sweep_id: string;
  name?: string;
  note?: string;
  owner: string;
  state: "active" | "paused" | "done";
  total: number;
  counts: Partial<Record<Lifecycle, number>>;
  /** How many of the cancelled runs were stopped early. */
  pruned?: number;
  seed?: number;
  average_over?: string;
  metric: string | null;
  goal: string;
  rank_by: string;
  best: RankedRun[];
  waiting_for?: string;
  warnings?: string[];
  /** Why it is paused, or what most of its failed runs ended with. */
  error?: ErrorBody;
}

const BEST_COUNT = 5;
const MAX_VIEW_BYTES = 3900;
const RUN_BYTES = 480;

/** The ranking metric and the arguments come first; other metrics fill what room is left. */
function rankedRun({ attempt, value, mean }: Leader, sweep: Sweep): RankedRun {
  const { job_id, job_lifecycle, stop_reason, args, code_hash, metrics } = jobBrief(attempt);
  const ofMean = mean && { spread: mean.spread, averaged: mean.count, runs: mean.total };
  const run = { job_id, job_lifecycle, stop_reason, args, code_hash, metrics: { [sweep.metric!]: value }, ...ofMean };
  // A run's own arguments are the last ones.
  for (let keep = args.length - 1; jsonSize(run) > RUN_BYTES && keep >= 0; keep--) {
    run.args = ["…", ...attempt.request.args.slice(attempt.request.args.length - keep).map((arg) => shorten(arg, 40))];
  }
  // One run's values must not pass for means.
  for (const [name, value] of Object.entries(mean ? {} : metrics)) {
    if (name !== sweep.metric && jsonSize({ ...run, metrics: { ...run.metrics, [name]: value } }) <= RUN_BYTES) {
      run.metrics = { ...run.metrics, [name]: value };
    }
  }
  return run;
}

/** The commonest error among the failed runs, with one of them to look at. */
async function commonestError(db: Queries, id: string, isPaused: boolean): Promise<ErrorBody | undefined> {
  const failed = await runsWith(db, id, ["failed"], 50);
  const errorOf = ({ phase }: Attempt): ErrorBody => (phase as Over).error!;
  const [alike] = [...Map.groupBy(failed, (run) => errorOf(run).code).values()].sort((a, b) => b.length - a.length);
  if (!alike) {
    return (await runsWith(db, id, ["cancelled"], 1)).map(errorOf).find((error) => error?.code === "DEPENDENCY_FAILED");
  }
  const cause = errorOf(alike[0]);
  const next = isPaused
    ? "The first runs all failed like this, so the rest are held back. Mend the cause and retry the sweep, or stop it."
    : `${alike[0].jobId} is one such run, and a retry of the sweep repeats the failed ones.`;
  return {
    ...cause,
    message: shorten(cause.message, 150),
    hint: `${shorten(cause.hint, 220)} ${next}`,
    evidence: cause.evidence?.slice(-1).map((line) => shorten(line, 150)),
  };
}

export async function sweepWarnings(db: Queries, sweep: Sweep): Promise<string[]> {
  return [
    ...sweep.warnings ?? [],
    ...leftOutWarnings(sweep.hosts ?? []),
    ...await rankingWarnings(db, sweep),
    ...await hasSucceededRun(db, sweep.id) ? await halvingWarnings(db, sweep) : [],
  ];
}

/** Under 4 KB at any size. */
export async function sweepView(db: Queries, { id }: Pick<Sweep, "id">): Promise<SweepView> {
  const state = await sweepState(db, id);
  // Read anew, because the record changes while a caller waits.
  const sweep = (await getSweep(db, id))!;
  const { total, metric, goal } = sweep;
  const [first] = await runsAt(db, id, ["waiting"], 1);
  // While some runs are running, the wait of the others is worth a word only if it is about renting.
  const isRenting = first?.phase.stage === "waiting" && first.phase.rentNote !== undefined;
  const head = isRenting || !await hasRunAt(db, id, ["placed"]) ? first : undefined;
  const counts = await countRuns(db, id);
  const warnings = await sweepWarnings(db, sweep);
  const view = {
    sweep_id: id,
    name: sweep.name,
    note: sweep.note && shorten(sweep.note, 120),
    owner: sweep.owner,
    state,
    total,
    counts,
    pruned: sweep.earlyStopAfter && await countPruned(db, id),
    seed: sweep.seed,
    average_over: sweep.averageOver,
    metric,
    goal,
    rank_by: sweep.rankBy ?? "last",
    best: (await leadersOf(db, sweep, BEST_COUNT)).map((leader) => rankedRun(leader, sweep)),
    waiting_for: head && waitingForOf(await withNumberInLine(db, head)),
    warnings: warnings.length ? warnings : undefined,
    error: state === "active" ? undefined : await commonestError(db, id, state === "paused"),
  };
  while (jsonSize(view) > MAX_VIEW_BYTES && view.best.length > 1) view.best.pop();
  return view;
}

/** The run whose log says most about a sweep: one that failed, else one that runs, else the best or the first. */
export async function tellingRun(db: Queries, sweep: Sweep): Promise<Attempt> {
  const first = async (lifecycle: Lifecycle): Promise<Attempt | undefined> =>
    (await runsWith(db, sweep.id, [lifecycle], 1))[0];
  return await first("failed") ?? await first("running") ?? (await bestRuns(db, sweep, 1))[0] ??
    (await runsOf(db, sweep.id, 1))[0];
}

export function countsText({ counts, total, pruned = 0 }: SweepView): string {
  const shown = Object.entries({ ...counts, cancelled: (counts.cancelled ?? 0) - pruned, pruned });
  return `${total} runs: ${
    shown.filter(([, count]) => count > 0).map(([state, count]) => `${count} ${state}`).join(", ")
  }`;
}
