import { within } from "../base/async.ts";
import { BrokerError, settled } from "../errors/error.ts";
import type { ProjectRef } from "../policy/source.ts";
import { type Attempt, waiting } from "./attempt.ts";
import { changePhase, selectAttempts } from "./attempt_store.ts";
import type { JobContext } from "./context.ts";
import { lackingVariables, recordBlocked, tryToStart, waitingText } from "./dispatch.ts";
import { Look } from "./placement.ts";

/** A start that takes longer, because of an upload, goes on beside the rest of the pass. */
const START_PATIENCE_MS = 1500;
const MAX_PER_PASS = 1000;

function nextInLine({ db }: JobContext, { policyPath }: ProjectRef): Promise<Attempt[]> {
  const condition =
    "stage = 'waiting' AND sweep_id IS NULL AND policy_path = ? AND claimed_until < ? ORDER BY seq LIMIT ?";
  return selectAttempts(db, condition, [policyPath, Date.now(), MAX_PER_PASS]);
}

/** One pass over the queue, in order. Returns the variables for want of which jobs were passed over. */
export async function advanceQueue(context: JobContext, ref: ProjectRef): Promise<string[]> {
  const line = await nextInLine(context, ref);
  const hold = (attempt: Attempt, reason: string): Promise<Attempt> =>
    changePhase(context.db, attempt, "waiting", () => waiting(reason));
  const policy = await settled(context.policy.forNewWork());
  if (policy instanceof BrokerError) {
    for (const attempt of line) await hold(attempt, waitingText(policy));
    return [];
  }
  const lacking = new Set<string>();
  let look = new Look(policy.settings);
  let lookedAt = Date.now();
  for (const attempt of line) {
    const lacks = lackingVariables(policy, attempt);
    if (lacks.length) {
      for (const name of lacks) lacking.add(name);
      await hold(attempt, `a broker that has ${lacks.join(", ")}: run any gpubroker command where that is set`);
      continue;
    }
    if (Date.now() - lookedAt > 2000) [look, lookedAt] = [new Look(policy.settings), Date.now()];
    const trying = tryToStart(context, policy, attempt, { look }).then((blocked) =>
      blocked && recordBlocked(context, attempt, blocked)
    );
    await within(trying, Date.now() + START_PATIENCE_MS);
  }
  return [...lacking];
}
