import { insert, type Queries } from "../../store/db.ts";
import type { Attempt, Waiting } from "../attempt.ts";
import {
  attemptsAmong,
  firstAttempt,
  IN_ORDER,
  laneOf,
  POSITION,
  priorityOffset,
  selectAttempts,
  SWEEP_LANE,
} from "./rows.ts";

/** Questions about the line of waiting attempts. Each checkout's keeper starts its own, and all keep to one order. */

export const MAX_SINGLE_JOBS = 1000;
const MAX_AHEAD = 200;
const RECENT_EVENTS = 100;

const OF_LANES = "stage = 'waiting' AND is_parked = ? AND policy_path = ?";

/** The first waiting attempt of each of the checkout's lanes, and all that have none. Nobody is starting them. */
async function laneHeads(db: Queries, policyPath: string, isParked: boolean): Promise<Attempt[]> {
  const common = [Number(isParked), policyPath];
  const unclaimed = "claimed_until < ? AND sweep_id || '' IS NULL";
  const heads = await selectAttempts(db, `${OF_LANES} AND lane IS NULL AND ${unclaimed} ${IN_ORDER} LIMIT ?`, [
    ...common,
    Date.now(),
    MAX_SINGLE_JOBS,
  ]);
  // One step in the index for each lane, however long the lanes are.
  const headAfter = (lane: string): string =>
    `SELECT seq FROM attempts WHERE ${OF_LANES} AND lane > ${lane} AND claimed_until < ? ORDER BY lane, ${POSITION}, seq LIMIT 1`;
  const seqs = `WITH RECURSIVE heads (seq) AS (
    SELECT (${headAfter(`'${SWEEP_LANE}'`)}) UNION ALL
    SELECT (${headAfter("head.lane")}) FROM heads JOIN attempts head ON head.seq = heads.seq
  ) SELECT seq FROM heads LIMIT ?`;
  const params = [...common, Date.now()];
  return [...heads, ...await attemptsAmong(db, seqs, [...params, ...params, MAX_SINGLE_JOBS - heads.length])];
}

/** The checkout's single jobs that a pass over the queue starts with: each lane's first, and those that speak for GPUs. */
export async function singleJobsInLine(db: Queries, policyPath: string): Promise<Attempt[]> {
  const condition = "in_line = 1 AND sweep_id || '' IS NULL AND policy_path = ? AND claimed_until < ? LIMIT ?";
  const speaking = await selectAttempts(db, condition, [policyPath, Date.now(), MAX_SINGLE_JOBS]);
  return [...new Map([...await laneHeads(db, policyPath, false), ...speaking].map((job) => [job.id, job])).values()];
}

/** One of each kind of the checkout's single jobs that wait, whether in line or parked. */
export async function kindsOfWaitingJobs(db: Queries, policyPath: string): Promise<Attempt[]> {
  return [...await laneHeads(db, policyPath, false), ...await laneHeads(db, policyPath, true)];
}

/** The single job behind this one in its lane that nobody is starting. */
export function nextInLane(db: Queries, attempt: Attempt): Promise<Attempt | undefined> {
  const { policyPath, position, seq } = attempt;
  return firstAttempt(
    db,
    `${OF_LANES} AND lane = ? AND ${POSITION} >= ? AND (${POSITION} > ? OR seq > ?) AND claimed_until < ? ${IN_ORDER}`,
    [0, policyPath, laneOf(attempt), position, position, seq, Date.now()],
  );
}

/** Whether a job further ahead in this one's lane speaks for just these GPUs already. */
export async function isSpokenForInLane(db: Queries, attempt: Attempt, wants: string[]): Promise<boolean> {
  const { policyPath, position, seq } = attempt;
  const ahead = await db.query<{ phase: string }>(
    `SELECT phase FROM attempts WHERE in_line = 1 AND policy_path = ? AND lane = ? AND (${POSITION}, seq) < (?, ?) LIMIT ?`,
    [policyPath, laneOf(attempt), position, seq, MAX_AHEAD],
  );
  return ahead.some(({ phase }) => (JSON.parse(phase) as Waiting).wants.join() === wants.toSorted().join());
}

/** The ids of the sweeps that have waiting runs, and a null. One step in the index for each, however many runs it has. */
const WITH_SWEEPS = `WITH RECURSIVE queued (id) AS (
  SELECT (SELECT sweep_id FROM attempts WHERE stage = 'waiting' AND sweep_id > '' ORDER BY sweep_id LIMIT 1) UNION ALL
  SELECT (SELECT sweep_id FROM attempts WHERE stage = 'waiting' AND sweep_id > queued.id ORDER BY sweep_id LIMIT 1)
  FROM queued WHERE id IS NOT NULL)`;
const OF_QUEUED_SWEEP = "stage = 'waiting' AND sweep_id = queued.id";

/** The sweeps of any checkout that have waiting runs, and of which some runs have failed and none has succeeded. */
export async function unsuccessfulSweepsInLine(db: Queries): Promise<string[]> {
  const has = (lifecycle: string): string =>
    `(SELECT 1 FROM attempts WHERE sweep_id = queued.id AND latest = 1 AND lifecycle = '${lifecycle}' LIMIT 1) IS NOT NULL`;
  const sql = `${WITH_SWEEPS} SELECT id FROM queued WHERE ${has("failed")} AND NOT ${has("succeeded")}`;
  return (await db.query<{ id: string }>(sql)).map(({ id }) => id);
}

/** The first waiting run of each sweep, of any checkout. */
export function firstWaitingRuns(db: Queries): Promise<Attempt[]> {
  const first = `SELECT seq FROM attempts WHERE ${OF_QUEUED_SWEEP} ORDER BY seq LIMIT 1`;
  return attemptsAmong(db, `${WITH_SWEEPS} SELECT (${first}) AS seq FROM queued`, []);
}

/** Of each of the checkout's sweeps, the first repeated run and the first other one that nobody is starting. */
export function firstRunsInLine(db: Queries, policyPath: string): Promise<Attempt[]> {
  const [repeated, other] = [1, 0].map((isMoved) =>
    `SELECT (SELECT seq FROM attempts WHERE ${OF_QUEUED_SWEEP} AND is_moved = ${isMoved} AND policy_path = ?
     AND claimed_until < ? ORDER BY seq LIMIT 1) AS seq FROM queued`
  );
  const params = [policyPath, Date.now()];
  return attemptsAmong(db, `${WITH_SWEEPS} ${repeated} UNION ALL ${other}`, [...params, ...params]);
}

/** The `seq` of the first waiting run among the sweeps that have this attempt's owner and priority. */
async function firstRunOfOwner(
  db: Queries,
  { owner, request }: Pick<Attempt, "owner" | "request">,
): Promise<number | undefined> {
  const own = (await firstWaitingRuns(db)).filter((run) =>
    run.owner === owner && priorityOffset(run.request) === priorityOffset(request)
  );
  return own.length ? Math.min(...own.map(({ seq }) => seq)) : undefined;
}

/**
 * A single job goes ahead of its owner's sweep runs of the same priority. It stays behind another owner's job for several
 * GPUs, which a stream of single jobs would otherwise starve. Returns the `seq` that it stands ahead of.
 */
export async function placeAheadOfRuns(
  db: Queries,
  job: Pick<Attempt, "owner" | "request">,
): Promise<number | undefined> {
  const first = await firstRunOfOwner(db, job);
  if (first === undefined) return undefined;
  const [{ last }] = await db.query<{ last: number | null }>(
    "SELECT MAX(COALESCE(ahead_of, seq + 1)) AS last FROM attempts WHERE in_line = 1 AND gpu_count > 1 AND owner <> ? AND priority_offset = ?",
    [job.owner, priorityOffset(job.request)],
  );
  return Math.max(first, last ?? 0);
}

export interface RunCursor {
  policyPath: string;
  sweepId: string;
  /** Whether to look among the runs that were moved off a node or restarted, or among the others. */
  isRepeat: boolean;
  afterSeq: number;
}

/** A sweep's next waiting run that nobody is starting. */
export function nextRunInLine(
  db: Queries,
  { policyPath, sweepId, isRepeat, afterSeq }: RunCursor,
): Promise<Attempt | undefined> {
  return firstAttempt(
    db,
    `stage = 'waiting' AND sweep_id = ? AND seq > ? AND is_moved = ${
      Number(isRepeat)
    } AND policy_path = ? AND claimed_until < ? ORDER BY seq`,
    [sweepId, afterSeq, policyPath, Date.now()],
  );
}

/** The newest waiting attempt of the checkout that some process is starting. */
export function beingStarted(db: Queries, policyPath: string): Promise<Attempt | undefined> {
  const condition = "stage = 'waiting' AND policy_path = ? AND claimed_until > ? ORDER BY seq DESC";
  return firstAttempt(db, condition, [policyPath, Date.now()]);
}

/** A text that changes when the line does, or when something ends that it may wait for. Null if nothing of the checkout waits. */
export async function lineStamp(db: Queries, policyPath: string): Promise<string | null> {
  const [{ waits, newest, change }] = await db.query<{ waits: number | null; newest: number; change: number | null }>(
    `SELECT (SELECT 1 FROM attempts WHERE stage = 'waiting' AND is_parked IN (0, 1) AND policy_path = ? LIMIT 1) AS waits,
       (SELECT MAX(seq) FROM attempts) AS newest,
       (SELECT MAX(seq) FROM (SELECT seq, kind FROM events ORDER BY seq DESC LIMIT ?) recent
        WHERE kind LIKE 'job.outputs%' OR kind IN ('job.queued', 'job.withdrawn')) AS change`,
    [policyPath, RECENT_EVENTS],
  );
  return waits ? `${newest} ${change}` : null;
}

/** Tells other checkouts that this one's queue is being advanced, so that they respect its places in line. */
export async function noteQueueTended(db: Queries, policyPath: string): Promise<void> {
  const row = { policy_path: policyPath, at: Date.now() };
  await insert(db, "tended_queues", [row], "ON CONFLICT (policy_path) DO UPDATE SET at = excluded.at");
}

/** Gives the claim on an attempt to `token`, unless another holds it. */
export async function takeClaim(db: Queries, attemptId: string, token: string, until: number): Promise<boolean> {
  const sql = "UPDATE attempts SET claimed_by = ?, claimed_until = ? WHERE id = ? AND claimed_until < ? RETURNING id";
  return (await db.query(sql, [token, until, attemptId, Date.now()])).length > 0;
}

export async function setClaimExpiry(db: Queries, attemptId: string, token: string, until: number): Promise<void> {
  await db.query("UPDATE attempts SET claimed_until = ? WHERE id = ? AND claimed_by = ?", [until, attemptId, token]);
}
