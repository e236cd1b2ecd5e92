import { placeholders, type Queries } from "../../store/db.ts";
import type { Attempt, Lifecycle } from "../attempt.ts";
import { countAttempts, hasAttempt, selectAttempts, type StoredStage } from "./rows.ts";

/** Questions about the runs of one sweep. */

const ALL = 1e9;

/** The attempts at any of these stages, in the order of the queue. */
export function runsAt(db: Queries, sweepId: string, stages: StoredStage[], limit = ALL): Promise<Attempt[]> {
  const condition = `stage IN (${placeholders(stages)}) AND sweep_id = ? ORDER BY seq LIMIT ?`;
  return selectAttempts(db, condition, [...stages, sweepId, limit]);
}

export function countRunsAt(db: Queries, sweepId: string, stage: StoredStage): Promise<number> {
  return countAttempts(db, "stage = ? AND sweep_id = ?", [stage, sweepId]);
}

/** The nodes that the sweep's runs are placed on. */
export async function nodesOfRuns(db: Queries, sweepId: string): Promise<string[]> {
  const sql = "SELECT DISTINCT node FROM attempts WHERE stage = 'placed' AND sweep_id = ?";
  return (await db.query<{ node: string }>(sql, [sweepId])).map(({ node }) => node);
}

export function hasRunAt(db: Queries, sweepId: string, stages: StoredStage[]): Promise<boolean> {
  return hasAttempt(db, `stage IN (${placeholders(stages)}) AND sweep_id = ?`, [...stages, sweepId]);
}

/** "paused" once nothing more will happen unless someone steps in. One statement, so that it sees one moment. */
export async function sweepState(db: Queries, sweepId: string): Promise<"active" | "paused" | "done"> {
  const stages = ["waiting", "placed", "fetching", "paused"];
  const ifAny = (stage: string): string =>
    `SELECT '${stage}' AS stage WHERE EXISTS (SELECT 1 FROM attempts WHERE stage = '${stage}' AND sweep_id = ?)`;
  const rows = await db.query<{ stage: string }>(stages.map(ifAny).join(" UNION ALL "), stages.map(() => sweepId));
  if (rows.length === 0) return "done";
  return rows.every(({ stage }) => stage === "paused") ? "paused" : "active";
}

/** A number that grows with each attempt that the sweep is given. */
export async function sweepRound(db: Queries, sweepId: string): Promise<number> {
  const sql = "SELECT MAX(seq) AS round FROM attempts WHERE sweep_id = ?";
  return (await db.query<{ round: number }>(sql, [sweepId]))[0].round;
}

/** Each run's latest attempt, in the order of the queue. */
export function runsOf(db: Queries, sweepId: string, limit = ALL): Promise<Attempt[]> {
  return selectAttempts(db, "sweep_id = ? AND latest = 1 ORDER BY seq LIMIT ?", [sweepId, limit]);
}

/** The runs whose latest attempt has one of these lifecycles, in the order of the queue. */
export function runsWith(db: Queries, sweepId: string, lifecycles: Lifecycle[], limit = ALL): Promise<Attempt[]> {
  const condition = `sweep_id = ? AND latest = 1 AND lifecycle IN (${placeholders(lifecycles)}) ORDER BY seq LIMIT ?`;
  return selectAttempts(db, condition, [sweepId, ...lifecycles, limit]);
}

/** The succeeded runs that were submitted last. */
export function lastSucceededRuns(db: Queries, sweepId: string, limit: number): Promise<Attempt[]> {
  const condition = "sweep_id = ? AND latest = 1 AND lifecycle = 'succeeded' ORDER BY seq DESC LIMIT ?";
  return selectAttempts(db, condition, [sweepId, limit]);
}

export function hasSucceededRun(db: Queries, sweepId: string): Promise<boolean> {
  return hasAttempt(db, "sweep_id = ? AND latest = 1 AND lifecycle = 'succeeded'", [sweepId]);
}

export async function countRuns(db: Queries, sweepId: string): Promise<Partial<Record<Lifecycle, number>>> {
  const rows = await db.query<{ lifecycle: Lifecycle; count: number }>(
    "SELECT lifecycle, COUNT(*) AS count FROM attempts WHERE sweep_id = ? AND latest = 1 GROUP BY lifecycle",
    [sweepId],
  );
  return Object.fromEntries(rows.map(({ lifecycle, count }) => [lifecycle, count]));
}

export function countPruned(db: Queries, sweepId: string): Promise<number> {
  return countAttempts(db, "stop_reason = 'pruned' AND sweep_id = ? AND latest + 0 = 1", [sweepId]);
}

/** The runs of a group that have not ended. */
export function unfinishedInGroup(db: Queries, sweepId: string, group: string): Promise<Attempt[]> {
  return selectAttempts(db, "stage IN ('waiting', 'paused', 'placed') AND sweep_id = ? AND run_group = ?", [
    sweepId,
    group,
  ]);
}

export interface GroupMember {
  attemptId: string;
  group: string;
  lifecycle: Lifecycle;
  /** Null if it has no finite value of the metric. */
  value: number | null;
}

/** Every run of a sweep that averages, in the order of the queue. */
export async function groupMembers(db: Queries, sweepId: string, metric: string): Promise<GroupMember[]> {
  const rows = await db.query<{ id: string; run_group: string; lifecycle: Lifecycle; value: number | null }>(
    `SELECT id, run_group, lifecycle, (SELECT value FROM metric_values m WHERE m.attempt_id = attempts.id AND m.name = ?) AS value
     FROM attempts WHERE sweep_id = ? AND latest = 1 ORDER BY seq`,
    [metric, sweepId],
  );
  return rows.map(({ id, run_group, lifecycle, value }) => ({ attemptId: id, group: run_group, lifecycle, value }));
}

export interface UnrankedFilter {
  lifecycles: Lifecycle[];
  /** Pruned runs count too. Default: false. */
  withPruned?: boolean;
  metric: string;
  limit: number;
}

/** The runs with one of these lifecycles that have no finite value of `metric`: the first `limit`, and how many in all. */
export async function runsWithoutValue(
  db: Queries,
  sweepId: string,
  { lifecycles, withPruned, metric, limit }: UnrankedFilter,
): Promise<{ runs: Attempt[]; count: number }> {
  const orPruned = withPruned ? " OR stop_reason = 'pruned'" : "";
  const condition = `sweep_id = ? AND latest = 1 AND (lifecycle IN (${placeholders(lifecycles)})${orPruned})
    AND NOT EXISTS (SELECT 1 FROM metric_values m WHERE m.attempt_id = attempts.id AND m.name = ?)`;
  const params = [sweepId, ...lifecycles, metric];
  const runs = await selectAttempts(db, `${condition} ORDER BY seq LIMIT ?`, [...params, limit]);
  return { runs, count: runs.length < limit ? runs.length : await countAttempts(db, condition, params) };
}

/** The sweep's jobs of which some attempt has had a node, each with the number of its latest attempt. */
export function startedRuns(db: Queries, sweepId: string): Promise<{ job_id: string; attempt: number }[]> {
  const sql = `SELECT job_id, MAX(number) AS attempt FROM attempts WHERE sweep_id = ?
    GROUP BY job_id HAVING COUNT(node) > 0 ORDER BY MIN(seq)`;
  return db.query(sql, [sweepId]);
}
