import { hasAllFiles } from "../../nodes/end_reports.ts";
import type { Attempt } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { keepFollowing } from "../track/follow.ts";
import { keepFetching } from "../track/outputs.ts";

export interface Glance<T> {
  value: T;
  isDone: boolean;
  /** The attempts whose nodes are worth listening to. */
  active: Attempt[];
}

/** What other processes record is found by asking the store. */
const STORE_POLL_MS = 100;

/** Whether its files are home in less time than it takes the keeper to notice. */
function isQuickToFetch({ fleet }: JobContext, { phase }: Attempt): boolean {
  if (phase.stage !== "over" || !phase.placement) return false;
  const { workspace, target, runId } = phase.placement;
  const report = fleet.node(target).ends.get(runId);
  return !workspace || Boolean(report?.changes && hasAllFiles(report.changes.files, report));
}

/** Looks until it is done or time is up, and returns the last look. */
export async function waitFor<T>(
  context: JobContext,
  { deadline, signal }: { deadline: number; signal?: AbortSignal },
  glance: () => Promise<Glance<T>>,
): Promise<Glance<T>> {
  while (true) {
    const seen = context.activity.count;
    const now = await glance();
    if (now.isDone || Date.now() >= deadline || signal?.aborted || context.draining.aborted) return now;
    try {
      context.ensureKeeper();
    } catch (error) {
      context.report("keeper", error);
    }
    keepFollowing(context, now.active);
    keepFetching(context, now.active.filter((attempt) => isQuickToFetch(context, attempt)));
    await context.activity.waitSince(seen, Math.min(STORE_POLL_MS, deadline - Date.now()), signal);
  }
}
