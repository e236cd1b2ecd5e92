import { within } from "../../base/async.ts";
import type { RunState } from "../../nodes/runners/run.ts";
import type { Target } from "../../nodes/target.ts";
import type { WorkScope } from "../../policy/source.ts";
import { insert, type Queries } from "../../store/db.ts";
import type { JobContext } from "../context.ts";

/** GPUs that a run other than a job holds, and that count toward `max_gpus`. */
export interface Hold {
  id: string;
  project: string;
  owner: string;
  target: Target;
  gpuCount: number;
  expiresAt: number;
}

/** A run that its host does not know of by then was never started. */
const START_MS = 60_000;

/** The GPUs that the holds in the scope have, leaving one hold out. A model's count toward no single owner. */
export async function gpusHeld(db: Queries, { project, onlyOwner }: WorkScope, exceptId = ""): Promise<number> {
  const sql = "SELECT COALESCE(SUM(gpu_count), 0) AS count FROM holds WHERE project = ? AND expires_at > ? AND id <> ?";
  const ofOwner =
    "AND owner = ? AND NOT EXISTS (SELECT 1 FROM reservations WHERE id = holds.id AND model_key IS NOT NULL)";
  const params = [project, Date.now(), exceptId, ...onlyOwner ? [onlyOwner] : []];
  return (await db.query<{ count: number }>(onlyOwner ? `${sql} ${ofOwner}` : sql, params))[0].count;
}

export async function putHold(tx: Queries, { id, project, owner, target, gpuCount, expiresAt }: Hold): Promise<void> {
  const now = Date.now();
  await tx.query("DELETE FROM holds WHERE id = ?", [id]);
  await insert(tx, "holds", [{
    id,
    project,
    owner,
    node: target.id,
    target: JSON.stringify(target),
    gpu_count: gpuCount,
    created_at: now,
    expires_at: expiresAt,
  }]);
}

/** `state` is the host's word on the run, which tells when it ended. Without it, that is now. */
export async function dropHold(db: Queries, id: string, state?: RunState): Promise<void> {
  const endedAt = Math.round(state?.state === "over" ? state.outcome.ended_at * 1000 : Date.now());
  await db.query("UPDATE reservations SET ends_at = ? WHERE id = ? AND ends_at > ?", [endedAt, id, endedAt]);
  await db.query("DELETE FROM holds WHERE id = ?", [id]);
}

export async function heldTarget(db: Queries, id: string): Promise<Target | undefined> {
  const [row] = await db.query<{ target: string }>("SELECT target FROM holds WHERE id = ?", [id]);
  return row && JSON.parse(row.target);
}

/** A reservation may have been released through a replica with a store of its own, so the hosts are asked. */
export async function dropEndedHolds({ db, fleet }: JobContext, project: string): Promise<void> {
  const sql = "SELECT id, target, created_at FROM holds WHERE project = ? AND expires_at > ?";
  const holds = await db.query<{ id: string; target: string; created_at: number }>(sql, [project, Date.now()]);
  const checks = holds.map(async ({ id, target, created_at }) => {
    const [run] = await fleet.node(JSON.parse(target)).runner.inspect([id]);
    const wasNeverStarted = run.state === "unknown" && Date.now() - created_at > START_MS;
    if (run.state === "over" || wasNeverStarted) await dropHold(db, id, run);
  });
  await within(Promise.allSettled(checks), Date.now() + 2000);
}
