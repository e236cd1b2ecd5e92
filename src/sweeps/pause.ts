import { type Attempt, type Over, placementOf } from "../jobs/attempt.ts";
import type { QueuePass } from "../jobs/schedule/queue.ts";
import { advanceAll, hasRunAt, hasSucceededRun, runsAt, runsWith, unsuccessfulSweepsInLine } from "../jobs/store.ts";
import type { Db, Queries } from "../store/db.ts";

/** A sweep whose first runs all fail alike is held back, so that one mistake does not fail every run. */

export const AWAITS_RETRY = "a retry of its sweep, whose first runs all failed";
const FAILURES_TO_PAUSE = 3;
/** A node whose nvidia-smi fails slowly may look as if it were about to answer for ever. */
const ANSWER_PATIENCE_MS = 60_000;

export interface FirstFailures {
  /** When the newest code that failed was taken. A run with later code may be the mend. */
  preparedAt: number;
  /** The node that they all failed on, if the sweep may use others too. That node alone may be at fault. */
  onlyNode: string | null;
}

/** Null unless the runs that have ended all failed with one code. One success ends that for good. */
export async function firstFailures(db: Queries, sweepId: string): Promise<FirstFailures | null> {
  if (await hasSucceededRun(db, sweepId)) return null;
  const failed = await runsWith(db, sweepId, ["failed"], 50);
  const codes = new Set(failed.map(({ phase }) => (phase as Over).error!.code));
  if (failed.length < FAILURES_TO_PAUSE || codes.size > 1) return null;
  const nodes = new Set(failed.map((run) => run.request.host === null ? placementOf(run)?.target.id : undefined));
  return {
    preparedAt: Math.max(...failed.map(({ request }) => request.preparedAt)),
    onlyNode: nodes.size === 1 ? [...nodes][0] ?? null : null,
  };
}

export function hasFailingCode({ request }: Attempt, failures: FirstFailures): boolean {
  return request.preparedAt <= failures.preparedAt;
}

/** Sets the waiting runs aside, so that no keeper waits for them. Not while another runs, which may yet succeed. */
async function pauseIfIdle(tx: Queries, sweepId: string, policyPath: string): Promise<void> {
  const failures = await firstFailures(tx, sweepId);
  if (!failures || await hasRunAt(tx, sweepId, ["placed"])) return;
  const waiting = await runsAt(tx, sweepId, ["waiting"]);
  if (waiting.some((run) => run.claimedUntil > Date.now() || run.policyPath !== policyPath)) return;
  await advanceAll(tx, waiting.filter((run) => hasFailingCode(run, failures)), {
    kind: "pause",
    waitingFor: AWAITS_RETRY,
  });
}

/** Pauses the failing sweeps of one keeper's queue. */
export class SweepPauser {
  /** When each failing sweep began to wait for a node's answer. */
  #undecidedSince = new Map<string, number>();

  constructor(private readonly db: Db) {}

  /**
   * Makes a pass over the checkout's queue. Then pauses each sweep that was failing, unless it found another node to
   * try or a node still has time to answer.
   */
  async around(policyPath: string, pass: () => Promise<QueuePass>): Promise<QueuePass> {
    const { db } = this;
    const failing: string[] = [];
    for (const sweepId of await unsuccessfulSweepsInLine(db)) {
      if (await firstFailures(db, sweepId)) failing.push(sweepId);
    }
    const result = await pass();
    const now = performance.now();
    const undecidedSince = new Map<string, number>();
    for (const sweepId of failing) {
      const since = this.#undecidedSince.get(sweepId) ?? now;
      if (result.undecidedSweeps.includes(sweepId) && now - since < ANSWER_PATIENCE_MS) {
        undecidedSince.set(sweepId, since);
      } else {
        await db.transaction((tx) => pauseIfIdle(tx, sweepId, policyPath));
      }
    }
    this.#undecidedSince = undecidedSince;
    return result;
  }
}
