import { isoTime } from "../base/ids.ts";
import { insert, type Queries } from "./db.ts";

export interface AuditEvent {
  project: string | null;
  caller: string;
  action: string;
  policy_hash: string | null;
  /** "ok", or an error code. */
  result: string;
  /** Names and ids only: never arguments of scripts, payloads, handles or environment values. */
  details: Record<string, unknown>;
}

export async function recordAudit(db: Queries, { caller, details, ...event }: AuditEvent): Promise<void> {
  await insert(db, "audit", [{ ...event, at: Date.now(), owner: caller, details: JSON.stringify(details) }]);
}

/** The newest `limit` events, oldest first. A null project means all of them. */
export async function readAudit(
  db: Queries,
  project: string | null,
  limit: number,
): Promise<(AuditEvent & { time: string })[]> {
  const rows = await db.query<Omit<AuditEvent, "details"> & { at: number; details: string }>(
    `SELECT at, project, owner AS caller, action, policy_hash, result, details FROM audit
     ${project === null ? "" : "WHERE project = ? OR project IS NULL"} ORDER BY seq DESC LIMIT ?`,
    project === null ? [limit] : [project, limit],
  );
  return rows.reverse().map(({ at, details, ...event }) => ({
    time: isoTime(at),
    ...event,
    details: JSON.parse(details),
  }));
}
