import { recordAudit } from "../store/audit.ts";
import { type Db, insert, type Queries } from "../store/db.ts";

/** How the human's consent was given. "unchanged" needs none: the parsed policy is the same. */
export type ApprovalMethod = "prompt" | "--yes" | "elicitation" | "unchanged" | "demo";

export interface Approval {
  hash: string;
  text: string;
  project: string;
}

export async function latestApproval(db: Queries, path: string): Promise<Approval | null> {
  const sql = "SELECT hash, text, project FROM approvals WHERE policy_path = ? ORDER BY seq DESC LIMIT 1";
  return (await db.query<Approval>(sql, [path]))[0] ?? null;
}

export async function recordApproval(
  db: Db,
  { path, hash, text, project }: Approval & { path: string },
  caller: string,
  method: ApprovalMethod,
): Promise<void> {
  await db.transaction(async (tx) => {
    const row = { policy_path: path, project, owner: caller, hash, text, method, approved_at: Date.now() };
    await insert(tx, "approvals", [row]);
    const details = { config_path: path, approval: method };
    await recordAudit(tx, { project, caller, action: "approve_policy", policy_hash: hash, result: "ok", details });
  }, { durable: true });
}
