import { dirname, join } from "node:path";
import { newId } from "../base/ids.ts";
import { statOf } from "../base/paths.ts";
import { isInside, type Place } from "../policy/place.ts";
import type { ProjectRef } from "../policy/source.ts";
import type { Attempt } from "./attempt.ts";
import { restarted } from "./cadence.ts";
import { NO_METRICS } from "./metrics/summary.ts";
import type { JobRequest } from "./request.ts";
import type { NewAttempt } from "./store.ts";
import { IN_QUEUE } from "./transition.ts";
import { costUsd } from "./usage.ts";

/** Makes attempts, which the caller then stores. */

export function newAttempt(
  { project, policyPath }: ProjectRef,
  fields: Pick<Attempt, "jobId" | "number" | "owner" | "sweepId" | "request" | "cadence">,
): NewAttempt {
  const { jobId, number, owner, sweepId, request, cadence } = fields;
  return {
    id: newId("attempt"),
    jobId,
    number,
    project,
    policyPath,
    owner,
    sweepId,
    createdAt: Date.now(),
    claimedUntil: 0,
    request,
    phase: IN_QUEUE,
    cadence,
    metrics: NO_METRICS,
  };
}

export function logOfAttempt(log: Place, number: number): Place {
  return log.replace(/(\.attempt\d+)?\.log$/, `.attempt${number}.log`);
}

/** The next attempt of a job that is over. `changes` is, for instance, what was prepared from the current code. */
export function nextAttempt(ref: ProjectRef, last: Attempt, changes: Partial<JobRequest>): NewAttempt {
  const number = last.number + 1;
  const log = logOfAttempt(last.request.log, number);
  const request = {
    ...last.request,
    movedFrom: undefined,
    restart: undefined,
    ...changes,
    log,
    earlierCostUsd: costUsd(last) || undefined,
  };
  return newAttempt(ref, { ...last, number, request, cadence: restarted(last.cadence) });
}

/**
 * The next attempt, for a retry that a caller asks for. A store that was put back from a backup may have forgotten an
 * attempt with that number, whose log then stays as it is.
 */
export function retriedAttempt(ref: ProjectRef, last: Attempt, changes: Partial<JobRequest>): NewAttempt {
  const next = nextAttempt(ref, last, changes);
  const isTaken = (log: Place): boolean =>
    isInside(log) && log.includes(last.jobId) && statOf(join(dirname(ref.policyPath), log)) !== null;
  let { log } = next.request;
  if (!isTaken(log)) return next;
  const warning = `An attempt that the store has forgotten wrote ${log}. The job's files may be that attempt's.`;
  while (isTaken(log)) log = log.replace(/\.attempt\d+\.log$/, ".again$&");
  return { ...next, request: { ...next.request, log, warnings: [warning, ...next.request.warnings ?? []] } };
}
