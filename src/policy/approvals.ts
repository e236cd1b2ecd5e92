import { recordAudit } from "../store/audit.ts";
import { type Db, insert, type Queries } from "../store/db.ts";

/** How the human's consent was given. "unchanged" needs none: the parsed policy is the same. */
export type ApprovalMethod = "prompt" | "--yes" | "elicitation" | "unchanged" | "demo";

export interface Approval {
  hash: string;
  text: string;
  project: string;
}

type ApprovalRow = Approval & { seq: number; method: ApprovalMethod };

async function latestApproval(db: Queries, path: string): Promise<ApprovalRow | null> {
  const sql = "SELECT seq, method, hash, text, project FROM approvals WHERE policy_path = ? ORDER BY seq DESC LIMIT 1";
  return (await db.query<ApprovalRow>(sql, [path]))[0] ?? null;
}

/** The latest approval of a policy file and, for a worktree's, that of the main checkout's. Either will do. */
export async function approvalsOf(db: Queries, path: string, mainPath: string | null): Promise<Approval[]> {
  const [own, main] = [await latestApproval(db, path), mainPath ? await latestApproval(db, mainPath) : null];
  // An approval that no human gave must not outlive the one that it copied.
  const hasLapsed = own?.method === "unchanged" && main !== null && main.seq > own.seq;
  return [hasLapsed ? null : own, main].filter((approval) => approval !== null);
}

/** The project's name, and every other under which its policy file has had jobs. */
export async function projectNamesOf(db: Queries, ref: { project: string; policyPath: string }): Promise<string[]> {
  const sql = "SELECT DISTINCT project FROM approvals WHERE policy_path = ?";
  const approved = await db.query<{ project: string }>(sql, [ref.policyPath]);
  return [...new Set([ref, ...approved].map(({ project }) => project))];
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

/** When a policy of the project was last approved, in epoch ms. */
export async function lastApprovedAt(db: Queries, project: string): Promise<number> {
  const sql = "SELECT MAX(approved_at) AS at FROM approvals WHERE project = ?";
  return (await db.query<{ at: number | null }>(sql, [project]))[0].at ?? 0;
}

/** Every name that a project of the store has had. */
export async function allProjectNames(db: Queries): Promise<string[]> {
  return (await db.query<{ project: string }>("SELECT DISTINCT project FROM approvals")).map(({ project }) => project);
}

/** One policy file for each project in the store: the one that was approved last. */
export async function approvedPolicyPaths(db: Queries): Promise<string[]> {
  const rows = await db.query<{ project: string; policy_path: string }>(
    `SELECT project, policy_path FROM approvals
     WHERE seq IN (SELECT MAX(seq) FROM approvals GROUP BY policy_path) ORDER BY seq`,
  );
  return [...new Map(rows.map(({ project, policy_path }) => [project, policy_path])).values()];
}
