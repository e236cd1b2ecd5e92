import { didYouMean } from "../base/suggest.ts";
import { plural, quote, shorten } from "../base/text.ts";
import type { Attempt, Lifecycle } from "../jobs/attempt.ts";
import { mayBeBestAtHighest } from "../jobs/metrics/names.ts";
import { findName, type Series } from "../jobs/metrics/summary.ts";
import { getAttempt, groupMembers, RANK_VALUE, rankedJobs, runsWithoutValue } from "../jobs/store.ts";
import type { Queries } from "../store/db.ts";
import { type Mean, rankedMeans } from "./means.ts";
import type { Sweep } from "./store.ts";

const MAX_NAMES_SHOWN = 12;

/** The name in `metric_values` of what the sweep's runs are ranked by. */
export function rankedName({ metric, rankBy }: Sweep): string {
  return rankBy ? RANK_VALUE : metric!;
}

export function seriesIn({ metric }: Sweep, { metrics }: Attempt): Series | undefined {
  const series = new Map(metrics.series);
  return series.get(findName([...series.keys()], metric!) ?? "");
}

function rankValueIn(sweep: Sweep, attempt: Attempt): number | null {
  return (sweep.rankBy ? attempt.metrics.rankValue : seriesIn(sweep, attempt)?.latest) ?? null;
}

/** A row of a sweep's ranking: a run, or a mean with the run that stands for it. */
export interface Leader {
  attempt: Attempt;
  value: number | null;
  mean?: Mean;
}

export async function leadersOf(db: Queries, sweep: Sweep, limit: number): Promise<Leader[]> {
  if (!sweep.averageOver) {
    return (await rankedRuns(db, sweep, limit)).map((attempt) => ({ attempt, value: rankValueIn(sweep, attempt) }));
  }
  const means = rankedMeans(await groupMembers(db, sweep.id, rankedName(sweep)), sweep.goal).slice(0, limit);
  return await Promise.all(
    means.map(async (mean) => ({ attempt: (await getAttempt(db, mean.attemptId))!, value: mean.value, mean })),
  );
}

export async function bestRuns(db: Queries, sweep: Sweep, limit: number): Promise<Attempt[]> {
  return (await leadersOf(db, sweep, limit)).map(({ attempt }) => attempt);
}

/** Runs that succeeded come first, because the others' values are from part of the way. Last come those without one. */
async function rankedRuns(db: Queries, sweep: Sweep, limit: number): Promise<Attempt[]> {
  if (!sweep.metric) return [];
  const order = { metric: rankedName(sweep), goal: sweep.goal, skip: 0, limit };
  const ranked = (lifecycles?: Lifecycle[]): Promise<Attempt[]> =>
    rankedJobs(db, { ...sweep, sweepId: sweep.id, lifecycles }, order);
  const runs = await ranked(["succeeded"]);
  if (runs.length < limit) runs.push(...(await ranked()).filter(({ phase }) => phase.lifecycle !== "succeeded"));
  const withoutValue = async (lifecycles: Lifecycle[], withPruned: boolean): Promise<Attempt[]> =>
    (await runsWithoutValue(db, sweep.id, { lifecycles, withPruned, metric: order.metric, limit })).runs;
  if (runs.length < limit) runs.push(...await withoutValue(["succeeded"], false));
  if (runs.length < limit) runs.push(...await withoutValue(["failed", "process_gone_unknown_outcome"], true));
  return runs.slice(0, limit);
}

export function goalWarning({ metric, goal }: { metric?: string; goal?: string }): string | null {
  if (goal || !metric || !mayBeBestAtHighest(metric)) return null;
  return `The run with the lowest ${quote(metric)} ranks first. For the highest, set goal to max.`;
}

/** Says why runs that succeeded are not ranked. */
export async function rankingWarnings(db: Queries, sweep: Sweep): Promise<string[]> {
  if (!sweep.metric) return [];
  const filter = { lifecycles: ["succeeded" as const], metric: rankedName(sweep), limit: 20 };
  const { runs: unranked, count } = await runsWithoutValue(db, sweep.id, filter);
  if (count === 0) return [];
  const [runs, metric] = [
    `${plural(count, "run")} that succeeded ${count === 1 ? "has" : "have"}`,
    quote(sweep.metric),
  ];
  if (unranked.every((attempt) => seriesIn(sweep, attempt))) {
    return [`${runs} NaN or infinity for ${metric}, and ${count === 1 ? "is" : "are"} listed last.`];
  }
  const names = [...new Set(unranked.flatMap(({ metrics }) => metrics.series.map(([name]) => name)))];
  const seen = names.length
    ? `${didYouMean(sweep.metric, names).trim()} The names seen are: ${
      shorten(names.slice(0, MAX_NAMES_SHOWN).join(", "), 250)
    }. metric_patterns can name other numbers in the log.`
    : "No metric was seen; metric_patterns can name the numbers in the log.";
  return [`${runs} no finite value of ${metric}. ${seen.trim()}`];
}
