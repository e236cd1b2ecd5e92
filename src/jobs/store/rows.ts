import { LOCAL_USER } from "../../identity/caller.ts";
import type { WorkScope } from "../../policy/source.ts";
import { placeholders, type Queries, type Value } from "../../store/db.ts";
import type { Attempt, Phase } from "../attempt.ts";
import { demandKeyOf, isRepeat, type JobRequest } from "../request.ts";

/** How an attempt is kept in the `attempts` table. Only the files of this folder import this one. */

interface Row {
  seq: number;
  id: string;
  job_id: string;
  number: number;
  project: string;
  policy_path: string;
  owner: string;
  sweep_id: string | null;
  stage: string;
  is_parked: number;
  priority_offset: number;
  ahead_of: number | null;
  created_at: number;
  claimed_until: number;
  request: string;
  phase: string;
  cadence: string;
  metrics: string;
}

/** The `stage` column: a phase's stage, with a paused and a fetching attempt told apart. */
export type StoredStage = Phase["stage"] | "paused" | "fetching";

/** Attempts that a keeper still has work to do for. */
export const IS_PENDING = "stage IN ('waiting', 'placed', 'fetching')";

/**
 * A job belongs to its project's name and to its policy file, so renaming the project loses none. The `|| ''` keeps the
 * planner off the project's index, which holds the whole history.
 */
export const OF_PROJECT = "(project || '' = ? OR policy_path = ?) AND owner || '' = COALESCE(?, owner)";

/** An attempt's `position`. The indexes have the same expression. */
export const POSITION = "(priority_offset + COALESCE(ahead_of * 2 - 1, seq * 2))";
export const IN_ORDER = `ORDER BY ${POSITION}, seq`;

/** Further apart than any two `seq` will ever be. */
const PRIORITY_OFFSETS = { high: -(2 ** 48), normal: 0, low: 2 ** 48 };

export function priorityOffset({ priority = "normal" }: Pick<JobRequest, "priority">): number {
  return PRIORITY_OFFSETS[priority];
}

/** Which priority a position is in: -1, 0 or 1. */
export function tierOf(position: number): number {
  return Math.round(position / PRIORITY_OFFSETS.low);
}

/** Single jobs of one lane have one owner and one demand. While one finds no free GPU, those behind it need not be tried. */
export function laneOf({ sweepId, owner, request }: Pick<Attempt, "sweepId" | "owner" | "request">): string {
  if (sweepId) return SWEEP_LANE;
  return owner === LOCAL_USER ? demandKeyOf(request) : `${demandKeyOf(request)} ${owner}`;
}

/** Keeps sweeps' runs out of the lanes. The single jobs of earlier releases have no lane at all. */
export const SWEEP_LANE = "";

/** The parameters of `OF_PROJECT`. */
export function ofProject({ project, policyPath, onlyOwner }: WorkScope): Value[] {
  return [project, policyPath, onlyOwner ?? null];
}

function phaseOf(row: Row): Phase {
  const phase: Phase = JSON.parse(row.phase);
  if (phase.stage !== "waiting") return phase;
  // The first release kept a pause in the column alone, and parking ends in the column alone.
  return { ...phase, paused: row.stage === "paused" || undefined, parked: row.is_parked === 1 || undefined };
}

function fromRow(row: Row): Attempt {
  return {
    seq: row.seq,
    position: row.priority_offset + (row.ahead_of === null ? row.seq * 2 : row.ahead_of * 2 - 1),
    aheadOf: row.ahead_of ?? undefined,
    id: row.id,
    jobId: row.job_id,
    number: row.number,
    project: row.project,
    policyPath: row.policy_path,
    owner: row.owner,
    sweepId: row.sweep_id,
    createdAt: row.created_at,
    claimedUntil: row.claimed_until,
    request: JSON.parse(row.request),
    phase: phaseOf(row),
    cadence: JSON.parse(row.cadence),
    metrics: JSON.parse(row.metrics),
  };
}

export function storedStage(phase: Phase): StoredStage {
  if (phase.stage === "waiting" && phase.paused) return "paused";
  return phase.stage === "over" && phase.outputs === "pending" ? "fetching" : phase.stage;
}

/** The phase, and the parts of it that queries select by. */
export function phaseColumns(phase: Phase): Record<string, Value> {
  return {
    phase: JSON.stringify(phase),
    stage: storedStage(phase),
    lifecycle: phase.lifecycle,
    node: phase.stage === "waiting" ? null : phase.placement?.target.id ?? null,
    in_line: phase.stage === "waiting" && phase.wants.length ? 1 : 0,
    is_parked: phase.stage === "waiting" && phase.parked ? 1 : 0,
    wants_rental: phase.stage === "waiting" && phase.wantsRental ? 1 : 0,
    shared_gpu: (phase.stage === "placed" && phase.placement.sharedGpu) || null,
    stop_reason: (phase.stage === "over" && phase.stopReason) || null,
  };
}

/** The request, and the parts of it that queries select by. */
export function requestColumns(attempt: Pick<Attempt, "sweepId" | "owner" | "request">): Record<string, Value> {
  const { request } = attempt;
  return {
    request: JSON.stringify(request),
    snapshot_id: request.snapshotId,
    is_moved: Number(isRepeat(request)),
    priority_offset: priorityOffset(request),
    lane: laneOf(attempt),
    may_rent: request.rent ? 1 : 0,
    run_group: request.group ?? null,
  };
}

export async function selectAttempts(db: Queries, condition: string, params: Value[]): Promise<Attempt[]> {
  return (await db.query<Row>(`SELECT * FROM attempts WHERE ${condition}`, params)).map(fromRow);
}

/** The attempts whose `seq` a query gives. It may give nulls too. */
export async function attemptsAmong(db: Queries, seqs: string, params: Value[]): Promise<Attempt[]> {
  // In one statement, PostgreSQL may read the whole table to match these few rows.
  const chosen = await db.query<{ seq: number | null }>(seqs, params);
  const found = chosen.flatMap(({ seq }) => seq ?? []);
  return found.length ? await selectAttempts(db, `seq IN (${placeholders(found)})`, found) : [];
}

export async function firstAttempt(db: Queries, condition: string, params: Value[]): Promise<Attempt | undefined> {
  return (await selectAttempts(db, `${condition} LIMIT 1`, params))[0];
}

export async function countAttempts(db: Queries, condition: string, params: Value[]): Promise<number> {
  const [{ count }] = await db.query<{ count: number }>(
    `SELECT COUNT(*) AS count FROM attempts WHERE ${condition}`,
    params,
  );
  return count;
}

export async function hasAttempt(db: Queries, condition: string, params: Value[]): Promise<boolean> {
  return (await db.query(`SELECT 1 FROM attempts WHERE ${condition} LIMIT 1`, params)).length > 0;
}
