import { isDone } from "../jobs/attempt.ts";
import { latestAttempt } from "../jobs/store/queries.ts";
import { sweepRound, sweepState } from "../jobs/store/runs.ts";
import type { Queries } from "../store/db.ts";

export interface News {
  /** What has happened. A conversation is told of each event once. */
  event?: string;
  /** Fixed wording and ids, never a job's own text: an agent may take it for the user's words. */
  text?: string;
  isOver: boolean;
}

async function newsOfJob(db: Queries, jobId: string): Promise<News> {
  const job = await latestAttempt(db, jobId);
  if (!job) return { isOver: true };
  const { id, phase: { lifecycle }, cadence: { dueAt } } = job;
  const look = `Call manage_gpu_job with job_id "${jobId}".`;
  if (isDone(job)) {
    return { event: `over ${id}`, text: `GPU job ${jobId} is over: ${lifecycle}. ${look}`, isOver: true };
  }
  if (dueAt > Date.now()) return { isOver: false };
  return {
    event: `due ${id} ${dueAt}`,
    text: `GPU job ${jobId} (${lifecycle}) is due for a check. ${look}`,
    isOver: false,
  };
}

async function newsOfSweep(db: Queries, id: string): Promise<News> {
  if (await sweepState(db, id) === "active") return { isOver: false };
  const text = `GPU sweep ${id} has ended or paused. Call manage_gpu_job with job_id "${id}".`;
  return { event: `over ${id} ${await sweepRound(db, id)}`, text, isOver: true };
}

/** What there is to tell an agent about a job or a sweep. */
export function newsOf(db: Queries, subject: string): Promise<News> {
  return (subject.startsWith("sweep-") ? newsOfSweep : newsOfJob)(db, subject);
}
