import type { WorkScope } from "../../policy/source.ts";
import type { Queries } from "../../store/db.ts";
import type { Attempt, Lifecycle, StopReason } from "../attempt.ts";
import { firstAttempt, OF_PROJECT, ofProject, selectAttempts } from "./rows.ts";
import { allOf, type Condition, scopeOf } from "./scope.ts";
import { hourOf } from "./summary.ts";

/** Questions about what a project has done since some time. They go by the summary columns, so `fillSummaries` comes first. */

export interface Period extends WorkScope {
  /** Epoch ms. */
  since: number;
}

/** The attempts of a period that ended in one hour, and are alike in all but the last three fields. */
export interface Tally {
  /** 1 if they stand for their jobs. */
  latest: number;
  lifecycle: Lifecycle;
  error_code: string | null;
  stop_reason: StopReason | null;
  sweep_id: string | null;
  script: string;
  is_smoke: number;
  count: number;
  last_seq: number;
  /** Within the period. 0 for attempts that have not ended. */
  gpu_ms: number;
}

/** An attempt's stay on its node. Times are epoch ms. */
export interface Stay {
  job_id: string;
  name: string | null;
  script: string;
  node: string;
  /** Joined with commas. */
  gpu_indices: string;
  lifecycle: Lifecycle;
  started_at: number;
  ended_at: number | null;
}

/** In the order of the index by hour, so that counting needs no sorting. */
const ALIKE = ["ended_hour", "latest", "lifecycle", "error_code", "stop_reason", "sweep_id", "script", "is_smoke"].join(
  ", ",
);
/** The `+ 0` and `|| ''` keep the planner on the index of endings, and off those that hold the whole history. */
const IS_SINGLE_SUCCESS = `attempts.latest + 0 = 1 AND lifecycle || '' = 'succeeded' AND attempts.sweep_id || '' IS NULL
  AND is_smoke = 0 AND script || '' = ?`;
/** Both parameters are the period's start. */
const GPU_MS = "gpus_used * (ended_at - CASE WHEN started_at < ? THEN ? ELSE started_at END)";
/** Among more jobs than this, the best is found sooner by going down the values than by reading every job. */
const MANY_JOBS = 500;

async function endedIn(db: Queries, period: Period): Promise<Condition> {
  return allOf([await scopeOf(db, "attempts", period), ["ended_at >= ?", [period.since]]]);
}

/** Counts the attempts that ended in the period, and those that have not ended. It reads one index and no row. */
export async function tallies(db: Queries, period: Period): Promise<Tally[]> {
  const [scope, params] = await scopeOf(db, "attempts", period);
  const { since } = period;
  const select = `SELECT ${ALIKE}, COUNT(*) AS count, MAX(seq) AS last_seq`;
  return await db.query<Tally>(
    `${select}, COALESCE(SUM(${GPU_MS}), 0) AS gpu_ms
     FROM attempts WHERE ${scope} AND ended_hour >= ? AND ended_at + 0 >= ? GROUP BY ${ALIKE}
     UNION ALL ${select}, 0 FROM attempts WHERE ${scope} AND ended_hour IS NULL GROUP BY ${ALIKE}`,
    [since, since, ...params, hourOf(since), since, ...params],
  );
}

/** The GPU time since then of the attempts under this project's name that have ended, for each owner and node. */
export function endedUse(
  db: Queries,
  project: string,
  since: number,
): Promise<{ owner: string; node: string; runs: number; gpu_ms: number }[]> {
  return db.query(
    `SELECT owner, node, COUNT(*) AS runs, SUM(${GPU_MS}) AS gpu_ms FROM attempts
     WHERE project = ? AND ended_at >= ? AND started_at IS NOT NULL GROUP BY owner, node`,
    [since, since, project, since],
  );
}

/** The jobs that ended last in the period with this error. */
export async function lastFailedWith(db: Queries, period: Period, code: string, limit: number): Promise<Attempt[]> {
  const [ended, params] = await endedIn(db, period);
  const condition = `${ended} AND latest + 0 = 1 AND error_code = ? ORDER BY ended_at DESC LIMIT ?`;
  return await selectAttempts(db, condition, [...params, code, limit]);
}

/** The script's jobs that succeeded last in the period, without smoke jobs and sweeps' runs. */
export async function lastSingleSuccesses(
  db: Queries,
  period: Period,
  script: string,
  limit: number,
): Promise<Attempt[]> {
  const [ended, params] = await endedIn(db, period);
  const condition = `${ended} AND ${IS_SINGLE_SUCCESS} ORDER BY ended_at DESC LIMIT ?`;
  return await selectAttempts(db, condition, [...params, script, limit]);
}

/** Of the `among` such jobs, those with a finite value of `metric`: the best, and the one that was submitted first. */
export async function bestSingleJob(
  db: Queries,
  period: Period,
  { script, metric, goal, among }: { script: string; metric: string; goal: "min" | "max"; among: number },
): Promise<{ best: Attempt; first: Attempt } | null> {
  /** The earliest submitted of the first `limit` in that order. */
  const firstOf = async (leading: "attempts" | "m", order: string, limit = 1): Promise<Attempt | undefined> => {
    const [scope, params] = await scopeOf(db, leading, period);
    const tables = leading === "m" ? "metric_values m CROSS JOIN attempts" : "attempts CROSS JOIN metric_values m";
    const [row] = await db.query<{ id: string }>(
      `SELECT id FROM (
         SELECT attempts.id, attempts.seq, attempts.job_id, attempts.number FROM ${tables}
         WHERE ${scope} AND ended_at >= ? AND ${IS_SINGLE_SUCCESS}
         AND m.attempt_id = attempts.id AND m.name = ? ORDER BY ${order} LIMIT ?
       ) found
       ORDER BY CASE WHEN number = 1 THEN seq ELSE (SELECT MIN(seq) FROM attempts WHERE job_id = found.job_id) END
       LIMIT 1`,
      [...params, period.since, script, metric, limit],
    );
    return row && await firstAttempt(db, "id = ?", [row.id]);
  };
  const direction = goal === "max" ? "DESC" : "ASC";
  const best = among > MANY_JOBS
    ? await firstOf("m", `m.value ${direction}`)
    : await firstOf("attempts", `m.value + 0 ${direction}, attempts.seq`);
  // The first job may end after later ones, but hardly after this many.
  const first = await firstOf("attempts", "ended_at", MANY_JOBS);
  return best && first ? { best, first } : null;
}

/** The jobs whose files were lost or met a conflict in the period, and whose result nobody has acknowledged. */
export function withFileTrouble(db: Queries, period: Period, limit: number): Promise<Attempt[]> {
  return selectAttempts(
    db,
    `has_file_trouble = 1 AND ended_at >= ? AND latest + 0 = 1 AND ${OF_PROJECT} ORDER BY ended_at DESC LIMIT ?`,
    [period.since, ...ofProject(period), limit],
  );
}

/** The stays that ended last in the period. */
export async function endedStays(db: Queries, period: Period, limit: number): Promise<Stay[]> {
  const [ended, params] = await endedIn(db, period);
  return await db.query<Stay>(
    `SELECT job_id, name, script, node, gpu_indices, lifecycle, started_at, ended_at FROM attempts
     WHERE ${ended} AND started_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?`,
    [...params, limit],
  );
}
