import { isFullId } from "../base/ids.ts";
import { quote } from "../base/text.ts";
import { BrokerError } from "../errors/error.ts";
import type { Ranking } from "../jobs/metrics/summary.ts";
import { ambiguous, findJob, isIdSuffix, jobsCalled, movedProjectNote } from "../jobs/store.ts";
import { projectNamesOf } from "../policy/approvals.ts";
import type { ProjectRef, WorkScope } from "../policy/source.ts";
import { type Db, insert, placeholders, type Queries } from "../store/db.ts";
import { otherStoresNote } from "../store/open.ts";
import type { HostRecord } from "./hosts.ts";

/** A name for ordinary queued jobs. How it stands is always worked out from them. */
export interface Sweep extends ProjectRef {
  id: string;
  owner: string;
  total: number;
  metric: string | null;
  goal: "min" | "max";
  /** Absent in sweeps from the first release, whose runs have no rank value. */
  rankBy?: Ranking["rankBy"];
  maxParallel: number | null;
  /** For a random search: what its values were drawn with. */
  seed?: number;
  /** For successive halving: the step of its first rung. */
  earlyStopAfter?: number;
  averageOver?: string;
  name?: string;
  note?: string;
  /** What was worth saying at its start. */
  warnings?: string[];
  /** How its runs have fared on each node. A retry forgets the failures. */
  hosts?: HostRecord[];
  /** It was stopped, and gets no further attempts until it is retried. */
  isStopped?: boolean;
}

export async function insertSweep(tx: Queries, sweep: Sweep): Promise<void> {
  await insert(tx, "sweeps", [{
    id: sweep.id,
    project: sweep.project,
    owner: sweep.owner,
    name: sweep.name ?? null,
    created_at: Date.now(),
    record: JSON.stringify(sweep),
  }]);
}

/** `sweep` must have been read in this transaction. */
export async function saveSweep(tx: Queries, sweep: Sweep): Promise<void> {
  await tx.query("UPDATE sweeps SET record = ? WHERE id = ?", [JSON.stringify(sweep), sweep.id]);
}

export async function getSweep(db: Queries, id: string): Promise<Sweep | undefined> {
  const [row] = await db.query<{ record: string }>("SELECT record FROM sweeps WHERE id = ?", [id]);
  return row && JSON.parse(row.record);
}

/** The newest first, with the time of each in epoch ms. */
export async function recentSweeps(
  db: Queries,
  ref: ProjectRef,
  limit: number,
): Promise<{ id: string; createdAt: number }[]> {
  const names = await projectNamesOf(db, ref);
  const rows = await db.query<{ id: string; created_at: number }>(
    `SELECT id, created_at FROM sweeps WHERE project IN (${placeholders(names)}) ORDER BY created_at DESC LIMIT ?`,
    [...names, limit],
  );
  return rows.map(({ id, created_at }) => ({ id, createdAt: created_at }));
}

/** Up to three of the project's sweeps that have this id, else this name, else an id that ends so. */
export async function sweepsCalled(db: Queries, scope: WorkScope, text: string): Promise<Sweep[]> {
  const { project, policyPath, onlyOwner } = scope;
  const where = async (condition: string, value: string): Promise<Sweep[]> =>
    (await db.query<{ record: string }>(`SELECT record FROM sweeps WHERE ${condition}`, [value]))
      .map(({ record }): Sweep => JSON.parse(record))
      .filter((sweep) => sweep.project === project || sweep.policyPath === policyPath)
      .filter(({ owner }) => owner === (onlyOwner ?? owner)).slice(0, 3);
  if (isFullId(text, "sweep")) return await where("id = ?", text);
  const named = await where("name = ?", text);
  return named.length || !isIdSuffix(text) ? named : await where("id LIKE ?", `%${text}`);
}

export async function findSweep(db: Db, ref: ProjectRef, text: string): Promise<Sweep> {
  const found = await sweepsCalled(db, ref, text);
  if (found.length > 1) throw ambiguous(text, found.map(({ id }) => id));
  if (found[0]) return found[0];
  throw new BrokerError("JOB_NOT_FOUND", `This project has no sweep ${quote(text)}.${otherStoresNote(db)}`, {
    hint: await movedProjectNote(db, ref) ?? "list_gpu_jobs shows each job's sweep_id.",
  });
}

/** The full id of the job or sweep that has this name, or whose id ends so. Any other text comes back as it is. */
export async function fullIdOf(db: Queries, ref: WorkScope, text: string): Promise<string> {
  if (isFullId(text, "job") || isSweepId(text)) return text;
  const found = [
    ...(await jobsCalled(db, ref, text)).map(({ jobId, request }) => ({ id: jobId, name: request.name })),
    ...await sweepsCalled(db, ref, text),
  ];
  const named = found.filter(({ name }) => name === text);
  const ids = (named.length ? named : found).map(({ id }) => id);
  if (ids.length > 1) throw ambiguous(text, ids);
  return ids[0] ?? text;
}

export function isSweepId(id: string): boolean {
  return isFullId(id, "sweep");
}

/** The full ids of the jobs and sweeps that a launch's `after` names. */
export async function resolveAfter(db: Db, ref: ProjectRef, texts: string[] = []): Promise<string[]> {
  const ids: string[] = [];
  for (const text of texts) {
    const id = await fullIdOf(db, ref, text);
    ids.push(isSweepId(id) ? (await findSweep(db, ref, id)).id : (await findJob(db, ref, id)).jobId);
  }
  return ids;
}

/** For a job or sweep that has just been made. */
export async function nameWarnings(db: Queries, ref: WorkScope, name: string | undefined): Promise<string[]> {
  if (name === undefined) return [];
  const jobs = (await jobsCalled(db, ref, name)).map(({ request }) => request);
  const namesakes = [...jobs, ...await sweepsCalled(db, ref, name)].filter((each) => each.name === name);
  return namesakes.length > 1
    ? [`Another job or sweep is named ${quote(name)} too, so refer to this one by its id.`]
    : [];
}

export async function maxParallelOf(db: Queries, id: string): Promise<number | null> {
  return (await getSweep(db, id))?.maxParallel ?? null;
}
