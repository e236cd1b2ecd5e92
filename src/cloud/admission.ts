import { formatDuration } from "../base/text.ts";
import type { Attempt } from "../jobs/attempt.ts";
import { allowsBids, hasRestartLeft } from "../jobs/request.ts";
import { ADMIT, type NodeDemand, type Verdict } from "../jobs/schedule/admission.ts";
import { usageOf } from "../jobs/usage.ts";
import { noFreeGpu } from "../nodes/runners/offer.ts";
import type { Queries } from "../store/db.ts";
import { whyNotReady } from "./access.ts";
import { hasDeadTimer, type Rental } from "./rental.ts";
import { leadMs } from "./start_script.ts";
import { lookUpRental, saveRental } from "./store.ts";
import { jobEnded } from "./transitions.ts";

// Which work a rental takes.

/** A job is expected to need this much of the longest time that one has taken on the same rental. */
const RUN_TIME_MARGIN = 1.2;

/** A time limit that is longer than this part of a rental's life counts as that much, or no rental would ever take the job. */
const MOST_OF_A_LIFE = 0.75;

type Job = Pick<Attempt, "jobId" | "sweepId" | "request">;

/** Whether the rental's end is likely to come before that of the job, which would then fail. */
function wouldCutShort(rental: Rental, { jobId, sweepId, request }: Job, leftMs: number): boolean {
  const { forJob, wasBusy, longestRunMs, createdAt, deadline } = rental;
  // No other rental would serve it better than the new one that it has waited for.
  const isItsOwn = (forJob === jobId || sweepId !== null) && !wasBusy && longestRunMs === undefined;
  if (isItsOwn || hasRestartLeft(request)) return false;
  const limitMs = Math.min((request.timeLimitSec ?? 0) * 1000, (deadline! - createdAt) * MOST_OF_A_LIFE);
  return leftMs < Math.max(limitMs, (longestRunMs ?? 0) * RUN_TIME_MARGIN);
}

/** Why a job, or else a reservation, is kept off a rental that has the GPUs for it. */
export function whyKeptOff(rental: Rental, job: Job | undefined, now: number): string | null {
  if (hasDeadTimer(rental)) return "has lost its timer, and takes no new work";
  if (!job || job.request.host !== null) return null;
  if (rental.isBid && !allowsBids(job.request)) return "is interruptible, which the job does not allow";
  if (rental.forJob === undefined) return null;
  const leftMs = rental.deadline! - leadMs(rental) - now;
  return leftMs <= 0 || wouldCutShort(rental, job, leftMs)
    ? `ends in ${formatDuration(Math.max(0, leftMs) / 1000)}, which is too soon for the job`
    : null;
}

export function isForOthers({ isPersonal, owner }: Rental, user: string): boolean {
  return Boolean(isPersonal) && owner !== user;
}

export async function rentalIsOpen(db: Queries, { node, owner, attempt }: NodeDemand): Promise<Verdict> {
  if (node.target.kind !== "rental") return ADMIT;
  const rental = (await lookUpRental(db, node.id))!;
  const why = isForOthers(rental, owner)
    ? `is paid from the quota of ${rental.owner}`
    : whyKeptOff(rental, attempt, Date.now());
  const error = whyNotReady(rental) ?? (why === null ? null : noFreeGpu(`${node.id} ${why}.`));
  return error ? { kind: "wait", error } : ADMIT;
}

/** Notes on a rental how long a job has run there. */
export async function recordJobEnding(tx: Queries, ended: Attempt): Promise<void> {
  const target = ended.phase.stage === "over" && ended.phase.placement?.target;
  const usage = usageOf(ended);
  if (!target || target.kind !== "rental" || !usage) return;
  const rental = await lookUpRental(tx, target.id);
  if (rental) await saveRental(tx, rental, jobEnded(rental, usage.endedAt! - usage.startedAt));
}
