import { dirname, join } from "node:path";
import { isFullId } from "../../base/ids.ts";
import { statOf } from "../../base/paths.ts";
import { quote } from "../../base/text.ts";
import { BrokerError, invalidArgument } from "../../errors/error.ts";
import type { ProjectRef, WorkScope } from "../../policy/source.ts";
import type { Db, Queries } from "../../store/db.ts";
import { otherStoresNote } from "../../store/open.ts";
import type { Attempt } from "../attempt.ts";
import { OF_PROJECT, ofProject, selectAttempts } from "./rows.ts";

/** Whether `text` could be the last characters of an id. */
export function isIdSuffix(text: string): boolean {
  return /^[a-z2-9]{4,10}$/.test(text);
}

/** Up to three of the project's jobs that have this id, else this name, else an id that ends so. */
export async function jobsCalled(db: Queries, ref: WorkScope, text: string): Promise<Attempt[]> {
  const where = (condition: string, value: string): Promise<Attempt[]> =>
    selectAttempts(db, `${condition} AND latest + 0 = 1 AND ${OF_PROJECT} LIMIT 3`, [value, ...ofProject(ref)]);
  if (isFullId(text, "job")) return await where("job_id = ?", text);
  const named = await where("name = ?", text);
  return named.length || !isIdSuffix(text) ? named : await where("job_id LIKE ?", `%${text}`);
}

export function ambiguous(text: string, ids: string[]): BrokerError {
  return invalidArgument(
    `${quote(text)} could mean several jobs or sweeps.`,
    `Give an id, such as: ${ids.join(", ")}.`,
  );
}

/** Accepts a job's id, the end of one, or a name that only one job has. */
export async function findJob(db: Db, ref: ProjectRef, text: string): Promise<Attempt> {
  const found = await jobsCalled(db, ref, text);
  if (found.length > 1) throw ambiguous(text, found.map(({ jobId }) => jobId));
  if (found[0]) return found[0];
  throw new BrokerError("JOB_NOT_FOUND", `This project has no job ${quote(text)}.${otherStoresNote(db)}`, {
    hint: await movedProjectNote(db, ref) ?? "list_gpu_jobs, or `gpubroker jobs`, shows the ids.",
  });
}

/** Where the history is, if the project's folder seems to have been renamed or moved. */
export async function movedProjectNote(db: Queries, { policyPath }: ProjectRef): Promise<string | undefined> {
  const others = await db.query<{ policy_path: string; project: string }>(
    "SELECT DISTINCT policy_path, project FROM approvals WHERE policy_path <> ?",
    [policyPath],
  );
  for (const { policy_path: path, project } of others.filter(({ policy_path }) => !statOf(policy_path))) {
    const recent = await selectAttempts(db, "project = ? AND latest = 1 ORDER BY seq DESC LIMIT 20", [project]);
    const isHere = ({ request }: Attempt): boolean =>
      [request.log, request.outputDir, request.entry.file].some((place) => statOf(join(dirname(policyPath), place)));
    if (!recent.some((job) => job.policyPath === path && isHere(job))) continue;
    return `Earlier jobs are filed under ${dirname(path)}, which is no longer there. ` +
      `Add \`--config ${path}\` to a command, such as \`gpubroker jobs\`, to see them.`;
  }
  return undefined;
}
