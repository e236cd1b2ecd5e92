import { orError } from "../../errors/error.ts";
import { SurveyCache } from "../../nodes/gpus/survey_cache.ts";
import type { Db } from "../../store/db.ts";
import { type Attempt, type Over, placementOf } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { lastSucceededRuns, nextRunInLine, spokenFor } from "../store.ts";
import { withClaim } from "./claim.ts";
import { tryNodes } from "./dispatch.ts";
import { lackingVariables } from "./queue.ts";

/**
 * Between two short runs of a sweep, a GPU would be idle for a round trip and a start. So where the runs take about the same
 * time, the next is sent just before one ends. This follower waits on the host, and takes the GPUs if that run succeeds.
 * It is an ordinary start in all else: it passes every rule, and goes back to the queue if its host refuses it.
 */

const LEAD_MS = 800;
/** The rules are not asked again while a follower waits, so it does not wait long. */
const WAIT_SEC = 1.3;
const [SHORTEST_MS, LONGEST_MS] = [1000, 60_000];
const MAX_SPREAD_MS = 400;
const [FEWEST_SAMPLES, MOST_SAMPLES] = [3, 5];
const LOOK_EVERY_MS = 100;

/** By run id: when this process first saw it running. A host's clock may differ from ours. */
const runs = new Map<string, { seenAt: number; hasFollower: boolean }>();

/** How long the sweep's runs take. Null unless they are short, and about alike. */
async function usualDurationMs(db: Db, sweepId: string): Promise<number | null> {
  const durations = (await lastSucceededRuns(db, sweepId, MOST_SAMPLES)).map(({ phase }) => {
    const { started, endedAt } = phase as Over;
    return 1000 * (endedAt - (started?.started_at ?? 0));
  });
  const least = Math.min(...durations);
  const isSteady = durations.length >= FEWEST_SAMPLES && Math.max(...durations) - least <= MAX_SPREAD_MS;
  return isSteady && least >= SHORTEST_MS && least <= LONGEST_MS ? least : null;
}

function ageMs(attempt: Attempt): number {
  return performance.now() - runs.get(placementOf(attempt)!.runId)!.seenAt;
}

async function sendFollowers(context: JobContext, sweepId: string, running: Attempt[]): Promise<void> {
  const { db } = context;
  const ages = running.map(ageMs);
  const durationMs = await usualDurationMs(db, sweepId) ?? Infinity;
  const ending = running.filter((_, index) => ages[index] > durationMs - LEAD_MS && ages[index] < durationMs);
  const cursor = { policyPath: running[0].policyPath, sweepId, afterSeq: 0, isRepeat: false };
  // A run that is repeated goes first, and may need another GPU.
  if (ending.length === 0 || await nextRunInLine(db, { ...cursor, isRepeat: true })) return;
  const policy = await orError(context.policy.forNewWork());
  if (policy instanceof Error) return;
  const surveys = new SurveyCache(policy.settings);
  let taken: Set<string> | undefined;
  for (const { runId, target } of ending.map((attempt) => placementOf(attempt)!)) {
    const [next, run] = [await nextRunInLine(db, cursor), runs.get(runId)];
    if (!next || lackingVariables(policy, next).length) return;
    taken ??= await spokenFor(db, next);
    if (!run) continue;
    cursor.afterSeq = next.seq;
    run.hasFollower = true;
    const options = { isClaimed: true, surveys, follows: { id: runId, wait_sec: WAIT_SEC } };
    const only = { node: context.fleet.node(target), taken };
    // Whatever keeps it from starting, the queue's own pass meets and records too.
    orError(withClaim(db, next.id, () => tryNodes(context, policy, next, options, only)))
      .then(() => context.activity.notify());
  }
}

/** Sends the followers that are due for these attempts, for as long as it is called. */
export function keepSendingFollowers(context: JobContext, attempts: Attempt[]): void {
  const running = attempts.filter(({ sweepId, request, phase }) =>
    sweepId && request.gpuCount > 0 && !request.shareVramGb && phase.lifecycle === "running" &&
    context.fleet.node(phase.placement.target).runner.capabilities.handsOnGpus
  );
  const ids = new Set(running.map((attempt) => placementOf(attempt)!.runId));
  for (const id of runs.keys()) if (!ids.has(id)) runs.delete(id);
  for (const id of ids) if (!runs.has(id)) runs.set(id, { seenAt: performance.now(), hasFollower: false });
  const candidates = running.filter((attempt) =>
    !runs.get(placementOf(attempt)!.runId)!.hasFollower && ageMs(attempt) > SHORTEST_MS - LEAD_MS &&
    ageMs(attempt) < LONGEST_MS
  );
  for (const [sweepId, group] of Map.groupBy(candidates, ({ sweepId }) => sweepId!)) {
    context.tasks.offer(
      `followers ${sweepId}`,
      { everyMs: LOOK_EVERY_MS },
      () => sendFollowers(context, sweepId, group),
    );
  }
}
