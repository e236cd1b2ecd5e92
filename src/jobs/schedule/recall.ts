import { within } from "../../base/async.ts";
import { orError } from "../../errors/error.ts";
import { type Attempt, placementOf } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { runsAt, spokenFor, unconfirmedLaunches } from "../store.ts";
import { isClaimed } from "./claim.ts";

const PATIENCE_MS = 4000;

/**
 * For an attempt that has just begun to wait. Forbids the followers (`followers.ts`) that wait on their hosts for a GPU which
 * is now its due. Whoever sent them then hears that they never started, and puts them back in line.
 */
export async function recallFollowers({ db, fleet }: JobContext, waiting: Attempt): Promise<void> {
  const recalls = [];
  for (const follower of await unconfirmedLaunches(db)) {
    const { followsOn, target, runId } = placementOf(follower)!;
    // Without a claim, its sender has died or has lost the host, and it waits no longer.
    if (!followsOn || !isClaimed(follower) || follower.sweepId === waiting.sweepId) continue;
    // A new job goes ahead of the sweep's waiting runs, and the follower counts as one of those.
    const [next = follower] = await runsAt(db, follower.sweepId!, ["waiting"], 1);
    const taken = await spokenFor(db, next);
    if (followsOn.some((uuid) => taken.has(uuid))) {
      recalls.push(orError(fleet.node(target).runner.reportOrForbid(runId)));
    }
  }
  if (recalls.length) await within(Promise.all(recalls), Date.now() + PATIENCE_MS);
}
