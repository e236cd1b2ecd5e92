import { dirname, join } from "node:path";
import { statOf } from "../base/paths.ts";
import type { OwnFiles, OwnPaths } from "../nodes/runners/run.ts";
import { isInside } from "../policy/place.ts";
import { type Db, insert, type Queries } from "../store/db.ts";
import type { Attempt } from "./attempt.ts";

/** What a job changed in its working folder, so that a later folder can start the same. */

export async function loadOwnFiles(db: Queries, jobId: string): Promise<OwnFiles> {
  const sql = "SELECT paths, deleted FROM own_files WHERE job_id = ?";
  const [row] = await db.query<{ paths: string; deleted: string }>(sql, [jobId]);
  const parse = (text = "{}"): OwnPaths => JSON.parse(text);
  return { own: parse(row?.paths), deleted: parse(row?.deleted) };
}

/** Whether the job's files were home, and its output folder has been deleted since. */
export async function wereRemovedAtHome(db: Queries, { phase, jobId, policyPath, request }: Attempt): Promise<boolean> {
  if (phase.stage !== "over" || phase.outputs !== "home" || !isInside(request.outputDir)) return false;
  if (statOf(join(dirname(policyPath), request.outputDir))) return false;
  return Object.keys((await loadOwnFiles(db, jobId)).own).length > 0;
}

/** Until the list is final it only grows, because a deleted checkpoint may still be the newest one at home. */
export async function saveOwnFiles(
  db: Db,
  { jobId, number }: Pick<Attempt, "jobId" | "number">,
  { own, deleted }: OwnFiles,
  { isFinal }: { isFinal: boolean },
): Promise<void> {
  const merged = (known: OwnFiles): OwnFiles =>
    isFinal ? { own, deleted } : { own: { ...known.own, ...own }, deleted: known.deleted };
  const known = await loadOwnFiles(db, jobId);
  if (JSON.stringify(merged(known)) === JSON.stringify(known)) return;
  await db.transaction(async (tx) => {
    const files = merged(await loadOwnFiles(tx, jobId));
    const row = { job_id: jobId, number, paths: JSON.stringify(files.own), deleted: JSON.stringify(files.deleted) };
    const replace = "number = excluded.number, paths = excluded.paths, deleted = excluded.deleted";
    const isNewer = "own_files.number <= excluded.number";
    await insert(tx, "own_files", [row], `ON CONFLICT (job_id) DO UPDATE SET ${replace} WHERE ${isNewer}`);
  });
}
