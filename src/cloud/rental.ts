import { quote } from "../base/text.ts";
import { BrokerError, type ErrorBody } from "../errors/error.ts";
import type { JobContext } from "../jobs/context.ts";
import type { ProjectRef } from "../policy/source.ts";
import { type Db, insert, type Queries, type Value } from "../store/db.ts";
import { otherStoresNote } from "../store/open.ts";
import type { Provider, SshAddress } from "./provider.ts";

export interface CloudContext extends JobContext {
  provider: Provider;
}

/** "destroyed" and "failed" both mean that the instance is proven gone; "failed" that it was never usable. */
export type RentalState = "starting" | "ready" | "stopped" | "destroying" | "destroyed" | "failed";

/** All that its life and its teardown need, so that they go on whatever becomes of the policy. Times are epoch ms. */
export interface Rental extends ProjectRef {
  /** Unique, and set on the instance, which is how one is found whose create reply was lost. */
  label: string;
  instanceId: string | null;
  owner: string;
  state: RentalState;
  /** Not created by gpubroker: outside the budget, and never ended automatically. */
  isAdopted: boolean;
  model: string;
  gpuCount: number;
  vramGb: number;
  price: number;
  storagePrice: number;
  committedUsd: number;
  /** Set when the ledger settles. */
  costUsd: number | null;
  maxPrice: number;
  maxTotalUsd: number;
  createdAt: number;
  deadline: number | null;
  idleMs: number;
  keepStoppedMs: number;
  setup: { argv: string[]; snapshotId: string; forwarded: string[] } | null;
  python: string | null;
  keyPrint: string | null;
  accountId: string | null;
  isKeyAttached?: boolean;
  address?: SshAddress;
  /** Its line of known_hosts, pinned after the first good login. */
  hostKey?: string;
  runningSince?: number;
  /** When a listing last had it, and whether it then had work that was not home. */
  seenAt?: number;
  wasBusy?: boolean;
  lastRunningAt?: number;
  heldUntil?: number;
  /** The print of a key that the provider would not take for it. */
  refusedKey?: string | null;
  /** Listings in a row that did not have it. */
  misses?: number;
  stoppedAt?: number;
  /** While set, it has been asked to run again so that its outputs can be fetched. */
  recoverBy?: number;
  /** Compute time of recoveries. */
  recoveredMs?: number;
  isForced?: boolean;
  progress?: string;
  error?: ErrorBody;
}

export const LIVE_STATES = "state IN ('starting', 'ready', 'stopped', 'destroying')";

export function isLive({ state }: Rental): boolean {
  return state !== "destroyed" && state !== "failed";
}

export function nodeIdOf({ instanceId, label }: Pick<Rental, "instanceId" | "label">): string {
  return `vast:${instanceId ?? label}`;
}

function columnsOf(rental: Rental): Record<string, Value> {
  const { label, instanceId, project, policyPath, owner, state, createdAt } = rental;
  return {
    label,
    instance_id: instanceId,
    project,
    policy_path: policyPath,
    owner,
    state,
    created_at: createdAt,
    record: JSON.stringify(rental),
  };
}

export async function selectRentals(db: Queries, condition: string, params: Value[] = []): Promise<Rental[]> {
  const rows = await db.query<{ record: string }>(
    `SELECT record FROM rentals WHERE ${condition} ORDER BY created_at`,
    params,
  );
  return rows.map(({ record }) => JSON.parse(record));
}

export function liveRentals(db: Queries, { project, policyPath }: ProjectRef): Promise<Rental[]> {
  return selectRentals(db, `${LIVE_STATES} AND (project = ? OR policy_path = ?)`, [project, policyPath]);
}

export function looksLikeRental(id: string): boolean {
  return /^(vast:|\d+$)/i.test(id);
}

/** By its node id, or by the bare instance id. */
export async function lookUpRental(db: Queries, id: string): Promise<Rental | undefined> {
  const bare = id.replace(/^vast:/i, "");
  return (await selectRentals(db, "instance_id = ? OR label = ?", [bare, bare])).at(-1);
}

/** Within one project, or within the whole store if `ref` is null. */
export async function findRental(db: Db, ref: ProjectRef | null, id: string): Promise<Rental> {
  const rental = await lookUpRental(db, id);
  if (rental && (!ref || rental.project === ref.project || rental.policyPath === ref.policyPath)) return rental;
  throw new BrokerError("JOB_NOT_FOUND", `There is no rental ${quote(id)}.${otherStoresNote(db)}`, {
    hint:
      "list_nodes, or `gpubroker instances`, shows the ids. An instance that was rented elsewhere needs `gpubroker adopt`.",
  });
}

export async function insertRental(tx: Queries, rental: Rental): Promise<void> {
  await insert(tx, "rentals", [columnsOf(rental)]);
}

/** Applies `decide` to the rental as it is in the store. Money depends on these rows, so each change is flushed. */
export function changeRental(
  db: Db,
  { label }: Pick<Rental, "label">,
  decide: (current: Rental, tx: Queries) => Partial<Rental> | Promise<Partial<Rental>>,
): Promise<Rental> {
  return db.transaction(async (tx) => {
    const [current] = await selectRentals(tx, "label = ?", [label]);
    const next = { ...current, ...await decide(current, tx) };
    const { instance_id, state, record } = columnsOf(next);
    await tx.query("UPDATE rentals SET instance_id = ?, state = ?, record = ? WHERE label = ?", [
      instance_id,
      state,
      record,
      label,
    ]);
    return next;
  }, { durable: true });
}

/** Changes it only if nobody has moved it to another state meanwhile. */
export function advance(db: Db, known: Rental, change: Partial<Rental>): Promise<Rental> {
  return changeRental(db, known, ({ state }) => state === known.state ? change : {});
}
