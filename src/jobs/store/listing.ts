import type { WorkScope } from "../../policy/source.ts";
import { placeholders, type Queries } from "../../store/db.ts";
import type { Attempt, Lifecycle } from "../attempt.ts";
import { findName } from "../metrics/summary.ts";
import { programOf } from "../request.ts";
import { firstAttempt, selectAttempts } from "./rows.ts";
import { allOf, type Condition, scopeOf } from "./scope.ts";

export interface JobFilter extends WorkScope {
  lifecycles?: Lifecycle[];
  sweepId?: string;
  /** Only jobs that had not ended by then, in epoch ms. It needs `fillSummaries`, as `search` does. */
  since?: number;
  /** Words that must all be in a job's id, name, script, arguments, note, error code, node or owner. */
  search?: string;
}

export const JOB_ORDERS = ["newest", "oldest", "longest", "shortest"] as const;
export type JobOrder = typeof JOB_ORDERS[number];

const ORDER_SQL: Record<JobOrder, string> = {
  newest: "seq DESC",
  oldest: "seq",
  longest: "ended_at - started_at DESC NULLS LAST, seq DESC",
  shortest: "ended_at - started_at NULLS LAST, seq DESC",
};

const SEARCHED = "attempts.search_text || ' ' || LOWER(COALESCE(attempts.node, '') || ' ' || attempts.owner)";

/** The `seq` of the oldest attempt that had not ended by `since`, so that no query goes further back in the history. */
async function firstSeqSince(db: Queries, filter: JobFilter, since: number): Promise<number> {
  const [scope, params] = await scopeOf(db, "attempts", filter);
  const [{ seq }] = await db.query<{ seq: number | null }>(
    `SELECT MIN(seq) AS seq FROM (
       SELECT MIN(seq + 0) AS seq FROM attempts WHERE ${scope} AND ended_at IS NULL UNION ALL
       SELECT MIN(seq + 0) AS seq FROM attempts WHERE ${scope} AND ended_at >= ?) AS firsts`,
    [...params, ...params, since],
  );
  return seq ?? Number.MAX_SAFE_INTEGER;
}

async function conditionOf(db: Queries, table: string, filter: JobFilter): Promise<Condition> {
  const { lifecycles, since, search = "" } = filter;
  const conditions: Condition[] = [await scopeOf(db, table, filter), ["attempts.latest = 1", []]];
  if (lifecycles) conditions.push([`attempts.lifecycle IN (${placeholders(lifecycles)})`, lifecycles]);
  if (since !== undefined) {
    const first = await firstSeqSince(db, filter, since);
    conditions.push(["attempts.seq >= ? AND COALESCE(attempts.ended_at, ?) >= ?", [first, since, since]]);
  }
  for (const word of search.toLowerCase().split(/\s+/).filter(Boolean)) {
    const pattern = `%${word.replace(/[!%_]/g, "!$&")}%`;
    conditions.push([`${SEARCHED} LIKE ? ESCAPE '!'`, [pattern]]);
  }
  return allOf(conditions);
}

/** Newest first, from just before `beforeSeq`. */
export async function recentJobs(db: Queries, filter: JobFilter, beforeSeq: number, limit: number): Promise<Attempt[]> {
  const [condition, params] = await conditionOf(db, "attempts", filter);
  return await selectAttempts(db, `${condition} AND seq < ? ORDER BY seq DESC LIMIT ?`, [...params, beforeSeq, limit]);
}

/** A job that has not ended has no length, and comes last by that. */
export async function orderedJobs(
  db: Queries,
  filter: JobFilter,
  { order, skip, limit }: { order: JobOrder; skip: number; limit: number },
): Promise<Attempt[]> {
  const [condition, params] = await conditionOf(db, "attempts", filter);
  const sql = `${condition} ORDER BY ${ORDER_SQL[order]} LIMIT ? OFFSET ?`;
  return await selectAttempts(db, sql, [...params, limit, skip]);
}

/** How the recent jobs spell a metric's name. */
export async function storedName(db: Queries, filter: JobFilter, wanted: string): Promise<string> {
  const recent = await recentJobs(db, filter, Number.MAX_SAFE_INTEGER, 20);
  return findName(recent.flatMap(({ metrics }) => metrics.series.map(([name]) => name)), wanted) ?? wanted;
}

/** Best first. Jobs whose value is missing or not finite are left out. */
export async function rankedJobs(
  db: Queries,
  filter: JobFilter,
  { metric, goal, skip, limit }: { metric: string; goal: "min" | "max"; skip: number; limit: number },
): Promise<Attempt[]> {
  const [condition, params] = await conditionOf(db, "m", filter);
  const ranked = await db.query<{ id: string }>(
    `SELECT attempts.id FROM metric_values m CROSS JOIN attempts
     WHERE ${condition} AND m.name = ? AND attempts.id = m.attempt_id
     ORDER BY m.value ${goal === "max" ? "DESC" : "ASC"}, attempts.seq LIMIT ? OFFSET ?`,
    [...params, metric, limit, skip],
  );
  return (await Promise.all(ranked.map(({ id }) => selectAttempts(db, "id = ?", [id])))).flat();
}

/** The owner's last job of the same script that was submitted before this one, outside its sweep. It needs `fillSummaries`. */
export function jobBefore(db: Queries, job: Attempt): Promise<Attempt | undefined> {
  return firstAttempt(
    db,
    `project = ? AND script = ? AND seq < ? AND latest + 0 = 1 AND job_id <> ? AND COALESCE(sweep_id, '') <> ?
     AND owner = ? ORDER BY seq DESC`,
    [job.project, programOf(job.request), job.seq, job.jobId, job.sweepId ?? "none", job.owner],
  );
}
