import { insert, type Queries } from "../store/db.ts";
import { isSameHost } from "./target.ts";

/** A drained host takes no new work from any project of the store. */
export interface Drain {
  /** A node's id in one of the projects. */
  host: string;
  /** Epoch ms. */
  since: number;
  reason: string | null;
}

export function listDrains(db: Queries): Promise<Drain[]> {
  return db.query<Drain>("SELECT host, since, reason FROM drains ORDER BY host");
}

export function drainOf(drains: Drain[], nodeId: string): Drain | undefined {
  return drains.find(({ host }) => isSameHost(host, nodeId));
}

/** What follows the host's name in a sentence. */
export function drainText({ reason }: Drain): string {
  return `is drained${reason ? ` (${reason})` : ""}, and takes no new work`;
}

export async function saveDrain(tx: Queries, host: string, reason: string | null): Promise<void> {
  const row = { host, since: Date.now(), reason };
  await insert(
    tx,
    "drains",
    [row],
    "ON CONFLICT (host) DO UPDATE SET reason = COALESCE(excluded.reason, drains.reason)",
  );
}

export async function dropDrain(tx: Queries, { host }: Drain): Promise<void> {
  await tx.query("DELETE FROM drains WHERE host = ?", [host]);
}
