import type { ErrorBody } from "../errors/error.ts";
import type { Hold } from "../jobs/schedule/limits.ts";
import type { Target } from "../nodes/target.ts";
import { insert, placeholders, type Queries, type Value } from "../store/db.ts";

/** Every query about reservations. A reservation's row outlasts its hold, so that its log can still be found. */

export interface Reservation {
  id: string;
  project: string;
  owner: string;
  createdAt: number;
  /** Null until it has a node. */
  target: Target | null;
  /** Null unless it has a hold. */
  expiresAt: number | null;
  /** The remaining fields are for a model's replica. */
  workload: string | null;
  /** By uuid. Null until its starter has recorded them, which one that dies never does. */
  gpus: string[] | null;
  /** Some broker is still finding it a GPU. */
  isStarting: boolean;
  failure: ErrorBody | null;
}

type Identity = Pick<Reservation, "id" | "project" | "owner">;

interface Row extends Identity {
  created_at: number;
  target: string | null;
  expires_at: number | null;
  workload: string | null;
  gpus: string | null;
  claimed_until: number;
  failure: string | null;
}

const COLUMNS = "r.workload, r.gpus, r.claimed_until, r.failure, h.expires_at";
const FROM_ROWS = `SELECT r.id, r.project, r.owner, r.created_at, r.target, ${COLUMNS}
  FROM reservations r LEFT JOIN holds h ON h.id = r.id`;
/** An earlier release writes a hold and no row. */
const FROM_HOLDS =
  `SELECT h.id, h.project, h.owner, COALESCE(r.created_at, h.created_at) AS created_at, h.target, ${COLUMNS}
  FROM holds h LEFT JOIN reservations r ON r.id = h.id`;

async function select(db: Queries, sql: string, params: Value[]): Promise<Reservation[]> {
  return (await db.query<Row>(sql, params)).map((row) => ({
    id: row.id,
    project: row.project,
    owner: row.owner,
    createdAt: row.created_at,
    target: row.target ? JSON.parse(row.target) : null,
    expiresAt: row.expires_at,
    workload: row.workload,
    gpus: row.gpus ? JSON.parse(row.gpus) : null,
    isStarting: row.claimed_until > Date.now(),
    failure: row.failure ? JSON.parse(row.failure) : null,
  }));
}

/** Those that have a hold or are starting, oldest first. `condition` is given the table that has the project. */
function selectLive(db: Queries, condition: (table: string) => string, params: Value[]): Promise<Reservation[]> {
  const now = Date.now();
  const sql = `${FROM_HOLDS} WHERE h.expires_at > ? AND ${condition("h")}
    UNION ALL ${FROM_ROWS} WHERE r.claimed_until > ? AND h.id IS NULL AND ${condition("r")} ORDER BY 4, 1`;
  return select(db, sql, [now, ...params, now, ...params]);
}

/** `names` are all that the project has had. */
export function liveReservations(db: Queries, names: string[]): Promise<Reservation[]> {
  return selectLive(db, (table) => `${table}.project IN (${placeholders(names)})`, names);
}

export function liveReplicas(db: Queries, modelKey: string): Promise<Reservation[]> {
  return selectLive(db, () => "r.model_key = ? AND r.failure IS NULL", [modelKey]);
}

/** The replicas of every project's models that have a hold. */
export function heldReplicas(db: Queries): Promise<Reservation[]> {
  return select(db, `${FROM_HOLDS} WHERE h.expires_at > ? AND r.model_key IS NOT NULL`, [Date.now()]);
}

export async function getReservation(db: Queries, id: string): Promise<Reservation | undefined> {
  return (await select(db, `${FROM_ROWS} WHERE r.id = ?`, [id]))[0];
}

/** The newest few that have had a node, and that are of this workload or have an id with this ending. */
export function pastReservations(db: Queries, names: string[], named: string): Promise<Reservation[]> {
  const sql = `${FROM_ROWS} WHERE r.project IN (${placeholders(names)}) AND r.target IS NOT NULL
    AND (r.workload = ? OR SUBSTR(r.id, LENGTH(r.id) - ? + 1) = ?) ORDER BY r.created_at DESC LIMIT 5`;
  return select(db, sql, [...names, named, named.length, named]);
}

/** Call it in the transaction that writes the hold. */
export async function recordNode(
  tx: Queries,
  { id, project, owner, target, gpuCount, expiresAt }: Hold,
): Promise<void> {
  const held = { target: JSON.stringify(target), gpu_count: gpuCount, ends_at: expiresAt };
  const replace = "target = excluded.target, gpu_count = excluded.gpu_count, ends_at = excluded.ends_at";
  const row = { id, project, owner, created_at: Date.now(), ...held };
  await insert(tx, "reservations", [row], `ON CONFLICT (id) DO UPDATE SET ${replace}`);
}

/** The live reservations of every project, without models. */
export function reservationsOwnedBy(db: Queries, owner: string): Promise<Reservation[]> {
  return selectLive(db, (table) => `${table}.owner = ? AND r.model_key IS NULL`, [owner]);
}

export interface HeldTime extends Identity {
  target: string;
  gpu_count: number;
  created_at: number;
  /** For one that is live, when it expires. */
  ends_at: number;
}

/** The reservations and models of every project that had GPUs after `since`, in epoch ms. */
export function heldSince(db: Queries, since: number): Promise<HeldTime[]> {
  const columns = "id, project, owner, target, gpu_count, created_at, ends_at";
  return db.query<HeldTime>(`SELECT ${columns} FROM reservations WHERE ends_at > ? AND target IS NOT NULL`, [since]);
}

/** Until `claimedUntil`, other brokers leave the start of this replica to the caller. */
export async function insertReplica(
  tx: Queries,
  identity: Identity,
  { workload, modelKey, claimedUntil }: { workload: string; modelKey: string; claimedUntil: number },
): Promise<void> {
  const row = { ...identity, created_at: Date.now(), workload, model_key: modelKey, claimed_until: claimedUntil };
  await insert(tx, "reservations", [row]);
}

export async function renewClaim(db: Queries, id: string, until: number): Promise<void> {
  await db.query("UPDATE reservations SET claimed_until = ? WHERE id = ? AND claimed_until > 0", [until, id]);
}

export async function recordStarted(db: Queries, id: string, gpus: string[]): Promise<void> {
  await db.query("UPDATE reservations SET claimed_until = 0, gpus = ? WHERE id = ?", [JSON.stringify(gpus), id]);
}

/** For a replica that no node has taken. */
export async function recordRefusal(db: Queries, id: string, failure: ErrorBody): Promise<void> {
  const sql = "UPDATE reservations SET claimed_until = 0, target = NULL, failure = ? WHERE id = ?";
  await db.query(sql, [JSON.stringify(failure), id]);
}

/** For a replica whose server could not start, or that a person has released. It takes no more requests. */
export async function recordFailure(db: Queries, id: string, failure: ErrorBody): Promise<void> {
  await db.query("UPDATE reservations SET failure = ? WHERE id = ?", [JSON.stringify(failure), id]);
}
