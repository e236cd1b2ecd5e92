import { sum } from "../../base/collections.ts";
import type { ProjectRef, WorkScope } from "../../policy/source.ts";
import { placeholders, type Queries } from "../../store/db.ts";
import type { Attempt, Lifecycle } from "../attempt.ts";
import {
  countAttempts,
  firstAttempt,
  hasAttempt,
  IS_PENDING,
  OF_PROJECT,
  ofProject,
  selectAttempts,
  type StoredStage,
} from "./rows.ts";

/** Questions about the attempts of one job, one node or one project. */

export function getAttempt(db: Queries, id: string): Promise<Attempt | undefined> {
  return firstAttempt(db, "id = ?", [id]);
}

export function latestAttempt(db: Queries, jobId: string): Promise<Attempt | undefined> {
  return firstAttempt(db, "job_id = ? ORDER BY number DESC", [jobId]);
}

/** A job's attempts, the newest first. */
export function attemptsOf(db: Queries, jobId: string): Promise<Attempt[]> {
  return selectAttempts(db, "job_id = ? ORDER BY number DESC", [jobId]);
}

/** The attempts of a job that have not ended, or whose files are still on their way home. */
export function unfinishedAttempts(db: Queries, jobId: string): Promise<Attempt[]> {
  return selectAttempts(db, "job_id = ? AND (stage || '' <> 'over') ORDER BY number", [jobId]);
}

/** The project's attempts that are bound to the node. */
export function placedOn(db: Queries, node: string, ref: ProjectRef): Promise<Attempt[]> {
  return selectAttempts(db, `stage = 'placed' AND node = ? AND ${OF_PROJECT}`, [node, ...ofProject(ref)]);
}

export function countPlacedOn(db: Queries, node: string): Promise<number> {
  return countAttempts(db, "stage = 'placed' AND node = ?", [node]);
}

/** The attempts of any project that run on the node, or still have files there. */
export function dependingOn(db: Queries, node: string): Promise<Attempt[]> {
  return selectAttempts(db, "stage IN ('placed', 'fetching') AND node = ?", [node]);
}

/** The project's attempts at any of these stages, the oldest first. */
export function atStages(
  db: Queries,
  ref: WorkScope,
  stages: Exclude<StoredStage, "over">[],
  limit = 1e9,
): Promise<Attempt[]> {
  const condition = `stage IN (${placeholders(stages)}) AND ${OF_PROJECT} ORDER BY seq + 0 LIMIT ?`;
  return selectAttempts(db, condition, [...stages, ...ofProject(ref), limit]);
}

export function countQueued(db: Queries, ref: ProjectRef): Promise<number> {
  const condition = `stage IN ('waiting', 'paused', 'placed') AND lifecycle = 'queued' AND ${OF_PROJECT}`;
  return countAttempts(db, condition, ofProject(ref));
}

/** How many GPUs the project's attempts are on, and the uuids of those that they have shares of. Such a one counts once. */
export async function gpusPlaced(db: Queries, ref: WorkScope): Promise<{ count: number; shared: string[] }> {
  const rows = await db.query<{ shared_gpu: string | null; count: number }>(
    `SELECT shared_gpu, SUM(gpu_count) AS count FROM attempts WHERE stage = 'placed' AND ${OF_PROJECT} GROUP BY node, shared_gpu`,
    ofProject(ref),
  );
  return {
    count: sum(rows.map(({ shared_gpu, count }) => shared_gpu ? 1 : count)),
    shared: rows.flatMap(({ shared_gpu }) => shared_gpu ?? []),
  };
}

/** The attempts of every project that have not ended, the oldest first. */
export function activeAttempts(db: Queries, { owner }: { owner: string }): Promise<Attempt[]> {
  return selectAttempts(db, "stage IN ('waiting', 'paused', 'placed') AND owner || '' = ? ORDER BY seq + 0", [owner]);
}

/** The attempts of every project that are bound to a node. */
export function allPlaced(db: Queries): Promise<Attempt[]> {
  return selectAttempts(db, "stage = 'placed'", []);
}

/** The output folders of the jobs that went on elsewhere while this node was silent. */
export async function foldersLeftOn(db: Queries, node: string): Promise<string[]> {
  const left = await selectAttempts(db, "stop_reason = 'host_silent' AND node = ?", [node]);
  return left.map(({ request }) => request.outputDir);
}

/** The newest jobs under the project's name that have ended in one of these ways. */
export function lastEnded(db: Queries, project: string, lifecycles: Lifecycle[], limit: number): Promise<Attempt[]> {
  const condition = `project = ? AND latest = 1 AND lifecycle IN (${
    placeholders(lifecycles)
  }) ORDER BY seq DESC LIMIT ?`;
  return selectAttempts(db, condition, [project, ...lifecycles, limit]);
}

/** Whether the checkout's keeper has a job to start, follow or fetch. */
export function hasPendingAttempts(db: Queries, policyPath: string): Promise<boolean> {
  return hasAttempt(db, `${IS_PENDING} AND policy_path = ?`, [policyPath]);
}

/** The checkout's pending attempts that belong to no sweep. */
export function pendingSingleJobs(db: Queries, policyPath: string): Promise<Attempt[]> {
  return selectAttempts(db, `${IS_PENDING} AND sweep_id IS NULL AND policy_path = ?`, [policyPath]);
}

/** The snapshots that some attempt of any project may still start from. */
export async function snapshotsInUse(db: Queries): Promise<string[]> {
  const sql = `SELECT DISTINCT snapshot_id FROM attempts WHERE stage IN ('waiting', 'paused', 'placed', 'fetching')`;
  return (await db.query<{ snapshot_id: string }>(sql)).map(({ snapshot_id }) => snapshot_id);
}

/** The project's sweeps that have runs set aside. */
export async function sweepsWithPausedRuns(db: Queries, ref: ProjectRef): Promise<string[]> {
  const sql =
    `SELECT DISTINCT sweep_id FROM attempts WHERE stage = 'paused' AND sweep_id IS NOT NULL AND ${OF_PROJECT}`;
  return (await db.query<{ sweep_id: string }>(sql, ofProject(ref))).map(({ sweep_id }) => sweep_id);
}

/** In every project: the attempts that are bound to a node which has not said yet what became of them. */
export function unconfirmedLaunches(db: Queries): Promise<Attempt[]> {
  return selectAttempts(db, "stage = 'placed' AND lifecycle = 'launch_outcome_unknown'", []);
}
