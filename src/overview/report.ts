import { round, sum } from "../base/collections.ts";
import { isoTime } from "../base/ids.ts";
import { jsonSize, shorten } from "../base/text.ts";
import { spentSince } from "../cloud/budget.ts";
import { rentalsChargedTo } from "../cloud/store.ts";
import { causeOf } from "../errors/error.ts";
import type { Lifecycle, Over } from "../jobs/attempt.ts";
import { atStages, lastFailedWith, type Period, tallies, type Tally } from "../jobs/store.ts";
import { gpuSeconds } from "../jobs/usage.ts";
import type { Db } from "../store/db.ts";
import type { Attention } from "./attention.ts";
import { type BestRun, type Preference, rankAll } from "./best.ts";

/** The jobs that ended with one code. The message and the hint are those of the last. */
export interface FailureGroup {
  code: string;
  count: number;
  job_ids: string[];
  message: string;
  hint: string;
}

const LISTS = ["best", "failures", "attention", "warnings"] as const;

export interface Report {
  project: string;
  /** Set if it covers one user's work alone. */
  owner?: string;
  since: string;
  counts: Partial<Record<Lifecycle, number>>;
  /** How many of the cancelled jobs were stopped early by their sweeps. */
  pruned?: number;
  gpu_hours: number;
  cost_usd: number;
  best: BestRun[];
  failures: FailureGroup[];
  attention: Attention[];
  /** Why a ranking is missing, or may mislead. */
  warnings: string[];
  /** How many entries of each list there was no room for. */
  left_out?: Partial<Record<typeof LISTS[number], number>>;
}

const EXAMPLES = 3;
const AGENT_BYTES = 3900;

function countOf(rows: Tally[]): number {
  return sum(rows.map(({ count }) => count));
}

/** A job that somebody stopped has not failed. One that was cancelled for another's failure has a cause to show. */
function hasFailed({ lifecycle, error_code }: Tally): boolean {
  return error_code !== null && (lifecycle !== "cancelled" || error_code === "DEPENDENCY_FAILED");
}

async function failureGroups(db: Db, period: Period, jobs: Tally[]): Promise<FailureGroup[]> {
  const groups: FailureGroup[] = [];
  for (const [code, rows] of Map.groupBy(jobs.filter(hasFailed), ({ error_code }) => error_code!)) {
    const examples = await lastFailedWith(db, period, code, EXAMPLES);
    // The last of them may have been retried since they were counted.
    if (examples.length === 0) continue;
    const error = (examples[0].phase as Over).error!;
    groups.push({
      code,
      count: countOf(rows),
      job_ids: examples.map(({ jobId }) => jobId),
      message: causeOf(error),
      hint: error.hint,
    });
  }
  return groups.sort((a, b) => b.count - a.count);
}

/** What the project's jobs and rentals have done in the period. It needs `fillSummaries`. */
export async function buildReport(db: Db, period: Period, asked: Preference, attention: Attention[]): Promise<Report> {
  const { project, since, onlyOwner } = period;
  const attempts = await tallies(db, period);
  const jobs = attempts.filter(({ latest }) => latest);
  const runningSec = (await atStages(db, period, ["placed"])).map((attempt) => gpuSeconds(attempt, since));
  const costs = (await rentalsChargedTo(db, project)).filter(({ owner }) => owner === (onlyOwner ?? owner))
    .map((rental) => spentSince(rental, since, Date.now()));
  return {
    project,
    owner: onlyOwner,
    since: isoTime(since),
    counts: Object.fromEntries(
      [...Map.groupBy(jobs, ({ lifecycle }) => lifecycle)].map(([lifecycle, rows]) => [lifecycle, countOf(rows)]),
    ),
    pruned: countOf(jobs.filter(({ stop_reason }) => stop_reason === "pruned")) || undefined,
    gpu_hours: round((sum(attempts.map(({ gpu_ms }) => gpu_ms)) / 1000 + sum(runningSec)) / 3600, 6),
    cost_usd: round(sum(costs), 4),
    ...await rankAll(db, period, jobs, asked),
    failures: await failureGroups(db, period, jobs),
    attention,
  };
}

function shortened<Said extends { message: string; hint: string }>(said: Said): Said {
  return { ...said, message: shorten(said.message, 200), hint: shorten(said.hint, 240) };
}

/** The report in under 4 KB. Texts are cut, and then the largest list loses its last entry until all fits. */
export function withinAgentLimit(full: Report): Report {
  const report = {
    ...full,
    project: shorten(full.project, 100),
    best: [...full.best],
    warnings: full.warnings.map((warning) => shorten(warning, 240)),
    failures: full.failures.map(shortened),
    attention: full.attention.slice(0, 50).map(shortened),
  };
  while (true) {
    const lacking = LISTS.map((list) => [list, full[list].length - report[list].length]).filter(([, count]) => count);
    report.left_out = lacking.length ? Object.fromEntries(lacking) : undefined;
    if (jsonSize(report) <= AGENT_BYTES) return report;
    const [largest] = LISTS.map((list) => report[list]).sort((a, b) => jsonSize(b) - jsonSize(a));
    largest.pop();
  }
}
