import { chunks } from "../../base/collections.ts";
import { type Db, insert, placeholders, type Queries, StoreFault, type Value } from "../../store/db.ts";
import { appendEvents, type NewEvent } from "../../store/events.ts";
import type { Attempt, Phase } from "../attempt.ts";
import { type JobRequest, totalGpus } from "../request.ts";
import { transition, type Trigger } from "../transition.ts";
import { unparkDependents } from "./dependencies.ts";
import { placeAheadOfRuns } from "./line.ts";
import { getAttempt } from "./queries.ts";
import { noteGpusChanged } from "./recent_use.ts";
import { phaseColumns, requestColumns, storedStage } from "./rows.ts";
import { summaryColumns } from "./summary.ts";

/** Every write of an attempt. A change of state also appends to `events`, in the same transaction. */

export type NewAttempt = Omit<Attempt, "seq" | "position">;
export type Change = { trigger?: Trigger } & Partial<Pick<Attempt, "cadence" | "metrics">>;

/** The name in `metric_values` of what a sweep ranks a run by. No metric can have it. */
export const RANK_VALUE = "\u0001rank";

/** The store could not take a change. `attempt` is what it would have held. */
export class Unsaved extends StoreFault {
  constructor(readonly attempt: Attempt, { code, message, body }: StoreFault) {
    super(code, message, { hint: body.hint, retryAfterSeconds: body.retry_after_seconds });
  }
}

function eventOf({ project, owner, jobId }: NewAttempt, state: string): NewEvent {
  return { project, owner, subject: jobId, kind: `job.${state}` };
}

/** The states that a reader of events tells apart: how the job stands, and how its host or its files do. */
function statesOf(phase: Phase): string[] {
  if (phase.stage === "waiting") {
    return [phase.paused ? "paused" : "queued", ...(phase.rentNote?.stop?.needsHuman ? ["cannot_rent"] : [])];
  }
  if (phase.stage === "over") return [phase.lifecycle, `outputs_${phase.outputs}`];
  return [phase.unreachable ? "unreachable" : phase.lifecycle];
}

function eventsBetween(before: Attempt, after: Phase): NewEvent[] {
  const left = statesOf(before.phase);
  return statesOf(after).filter((state) => !left.includes(state)).map((state) => eventOf(before, state));
}

function changed(before: Attempt, { trigger, ...fields }: Change): Attempt {
  return { ...before, ...fields, phase: trigger ? transition(before.phase, trigger, Date.now() / 1000) : before.phase };
}

async function update(tx: Queries, ids: string[], columns: Record<string, Value>): Promise<void> {
  const assignments = Object.keys(columns).map((column) => `${column} = ?`).join(", ");
  for (const batch of chunks(ids, 200)) {
    await tx.query(`UPDATE attempts SET ${assignments} WHERE id IN (${placeholders(batch)})`, [
      ...Object.values(columns),
      ...batch,
    ]);
  }
}

/** Whether the change is one that the job's dependents wait for. */
function settles(before: Phase, after: Phase): boolean {
  return storedStage(after) !== storedStage(before) && ["over", "paused"].includes(storedStage(after));
}

async function aheadOf(tx: Queries, attempt: NewAttempt): Promise<number | null> {
  if (attempt.sweepId) return null;
  const first = Math.min(attempt.aheadOf ?? Infinity, await placeAheadOfRuns(tx, attempt) ?? Infinity);
  return Number.isFinite(first) ? first : null;
}

/** Each becomes its job's latest attempt. */
export async function insertAttempts(
  tx: Queries,
  attempts: NewAttempt[],
  claimedBy: string | null = null,
): Promise<void> {
  const aheadOfs: (number | null)[] = [];
  for (const attempt of attempts) {
    if (attempt.number > 1) await tx.query("UPDATE attempts SET latest = 0 WHERE job_id = ?", [attempt.jobId]);
    aheadOfs.push(await aheadOf(tx, attempt));
  }
  await insert(
    tx,
    "attempts",
    attempts.map((attempt, index) => ({
      id: attempt.id,
      job_id: attempt.jobId,
      number: attempt.number,
      latest: 1,
      project: attempt.project,
      policy_path: attempt.policyPath,
      owner: attempt.owner,
      sweep_id: attempt.sweepId,
      name: (attempt.sweepId ? null : attempt.request.name) ?? null,
      ahead_of: aheadOfs[index],
      gpu_count: totalGpus(attempt.request),
      created_at: attempt.createdAt,
      claimed_by: claimedBy,
      claimed_until: attempt.claimedUntil,
      cadence: JSON.stringify(attempt.cadence),
      metrics: JSON.stringify(attempt.metrics),
      ...requestColumns(attempt),
      ...phaseColumns(attempt.phase),
      ...summaryColumns(attempt),
    })),
  );
  for (const attempt of attempts.filter(({ metrics }) => metrics.series.length)) await saveMetricValues(tx, attempt);
  for (const { owner } of attempts.filter(({ phase }) => phase.stage === "placed")) await noteGpusChanged(tx, owner);
  await appendEvents(tx, attempts.map((attempt) => eventOf(attempt, attempt.phase.lifecycle)));
}

/** For a launch that was refused: as if it had never been asked for. */
export async function withdrawAttempt(tx: Queries, attempt: NewAttempt): Promise<void> {
  const { id, jobId, number } = attempt;
  await tx.query("DELETE FROM attempts WHERE id = ?", [id]);
  await tx.query("DELETE FROM metric_values WHERE attempt_id = ?", [id]);
  await tx.query("UPDATE attempts SET latest = 1 WHERE job_id = ? AND number = ?", [jobId, number - 1]);
  await appendEvents(tx, [eventOf(attempt, "withdrawn")]);
  await unparkDependents(tx, [attempt]);
}

/** Puts each new attempt in the stead of one with its number that never ran, so that no script sees a number skipped. */
export async function replaceAttempts(tx: Queries, attempts: NewAttempt[]): Promise<void> {
  for (const { jobId, number } of attempts) {
    await tx.query("DELETE FROM attempts WHERE job_id = ? AND number = ?", [jobId, number]);
  }
  await insertAttempts(tx, attempts);
}

async function saveMetricValues(tx: Queries, { id, project, sweepId, metrics }: NewAttempt): Promise<void> {
  await tx.query("DELETE FROM metric_values WHERE attempt_id = ?", [id]);
  const common = { attempt_id: id, project, sweep_id: sweepId };
  const values = metrics.series.flatMap(([name, { latest }]) =>
    latest === null ? [] : { ...common, name, value: latest }
  );
  if (metrics.rankValue !== undefined) values.push({ ...common, name: RANK_VALUE, value: metrics.rankValue });
  await insert(tx, "metric_values", values);
}

/** `before` must have been read in this transaction. */
export async function saveChange(tx: Queries, before: Attempt, change: Change): Promise<Attempt> {
  const after = changed(before, change);
  await update(tx, [after.id], {
    ...phaseColumns(after.phase),
    ...(after.phase.stage === "over" ? summaryColumns(after) : {}),
    cadence: JSON.stringify(after.cadence),
    metrics: JSON.stringify(after.metrics),
  });
  await appendEvents(tx, eventsBetween(before, after.phase));
  if ((before.phase.stage === "placed") !== (after.phase.stage === "placed")) await noteGpusChanged(tx, after.owner);
  if (after.metrics.revision !== before.metrics.revision) await saveMetricValues(tx, after);
  if (settles(before.phase, after.phase)) await unparkDependents(tx, [after]);
  return after;
}

/** Applies one trigger to many attempts that were read in this transaction. Those that end up alike share a statement. */
export async function advanceAll(tx: Queries, attempts: Attempt[], trigger: Trigger): Promise<void> {
  const nowSec = Date.now() / 1000;
  const steps = attempts.map((before) => ({ before, phase: transition(before.phase, trigger, nowSec) }));
  for (const alike of Map.groupBy(steps, ({ phase }) => JSON.stringify(phase)).values()) {
    await update(tx, alike.map(({ before }) => before.id), phaseColumns(alike[0].phase));
  }
  await appendEvents(tx, steps.flatMap(({ before, phase }) => eventsBetween(before, phase)));
  const leaving = steps.filter(({ before, phase }) => before.phase.stage === "placed" && phase.stage !== "placed");
  for (const owner of new Set(leaving.map(({ before }) => before.owner))) await noteGpusChanged(tx, owner);
  await unparkDependents(
    tx,
    steps.filter(({ before, phase }) => settles(before.phase, phase)).map(({ before }) => before),
  );
}

/** Changes what an attempt will run. It must have been read in this transaction, and is left alone unless it waits. */
export async function reviseRequest(tx: Queries, attempt: Attempt, changes: Partial<JobRequest>): Promise<void> {
  if (attempt.phase.stage !== "waiting") return;
  const revised = { ...attempt, request: { ...attempt.request, ...changes } };
  await update(tx, [attempt.id], { ...requestColumns(revised), ...summaryColumns(revised) });
}

/**
 * Applies `decide` to the attempt as it is in the store. A change that `known` shows to be none costs no write. Throws
 * `Unsaved` if the store cannot be written.
 */
export async function changeAttempt(
  db: Db,
  known: Attempt,
  decide: (current: Attempt) => Change,
  alongWithIt?: (tx: Queries, before: Attempt, after: Attempt) => Promise<void>,
): Promise<Attempt> {
  const expected = changed(known, decide(known));
  if (JSON.stringify(expected) === JSON.stringify(known)) return known;
  try {
    return await db.transaction(async (tx) => {
      const before = await getAttempt(tx, known.id);
      if (!before) return known;
      const after = await saveChange(tx, before, decide(before));
      await alongWithIt?.(tx, before, after);
      return after;
    });
  } catch (error) {
    throw error instanceof StoreFault ? new Unsaved({ ...expected, unsaved: error.body }, error) : error;
  }
}

/** Applies a trigger to the attempt as it is in the store. */
export function advance(db: Db, known: Attempt, trigger: Trigger): Promise<Attempt> {
  return changeAttempt(db, known, () => ({ trigger }));
}
