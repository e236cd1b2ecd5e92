import { insert, type Queries } from "../../store/db.ts";
import type { Attempt, Waiting } from "../attempt.ts";
import { firstAttempt, IN_ORDER, laneOf, POSITION, priorityOffset, selectAttempts, SWEEP_LANE } from "./rows.ts";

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
  for (let lane = SWEEP_LANE; heads.length < MAX_SINGLE_JOBS;) {
    const condition = `${OF_LANES} AND lane > ? AND claimed_until < ? ORDER BY lane, ${POSITION}, seq`;
    const [next] = await db.query<{ id: string; lane: string }>(
      `SELECT id, lane FROM attempts WHERE ${condition} LIMIT 1`,
      [...common, lane, Date.now()],
    );
    if (!next) break;
    heads.push(...await selectAttempts(db, "id = ?", [next.id]));
    lane = next.lane;
  }
  return heads;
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

/** The sweeps of any checkout that have waiting runs. */
export async function sweepsInLine(db: Queries): Promise<string[]> {
  const ids: string[] = [];
  // One step in the index for each sweep, however many runs it has.
  const sql = "SELECT sweep_id FROM attempts WHERE stage = 'waiting' AND sweep_id > ? ORDER BY sweep_id LIMIT 1";
  while (true) {
    const [next] = await db.query<{ sweep_id: string }>(sql, [ids.at(-1) ?? ""]);
    if (!next) return ids;
    ids.push(next.sweep_id);
  }
}

/** The `seq` of the first waiting run among the sweeps that have this attempt's owner and priority. */
async function firstRunOfOwner(
  db: Queries,
  { owner, request }: Pick<Attempt, "owner" | "request">,
): Promise<number | undefined> {
  const firsts: number[] = [];
  for (const sweepId of await sweepsInLine(db)) {
    const [run] = await db.query<{ seq: number; owner: string; priority_offset: number }>(
      "SELECT seq, owner, priority_offset FROM attempts WHERE stage = 'waiting' AND sweep_id = ? ORDER BY seq LIMIT 1",
      [sweepId],
    );
    if (run?.owner === owner && run.priority_offset === priorityOffset(request)) firsts.push(run.seq);
  }
  return firsts.length ? Math.min(...firsts) : undefined;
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
  const [first] = await db.query<{ seq: number; newest: number; ending: number | null }>(
    `SELECT seq, (SELECT MAX(seq) FROM attempts) AS newest,
       (SELECT MAX(seq) FROM events WHERE seq > (SELECT MAX(seq) FROM events) - ? AND kind LIKE 'job.outputs%') AS ending
     FROM attempts WHERE stage = 'waiting' AND policy_path = ? ORDER BY sweep_id, seq LIMIT 1`,
    [RECENT_EVENTS, policyPath],
  );
  return first ? `${first.seq} ${first.newest} ${first.ending}` : null;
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
