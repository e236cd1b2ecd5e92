import { invalidArgument } from "../errors/error.ts";
import type { Attempt, Over, Waiting } from "../jobs/attempt.ts";
import type { JobContext } from "../jobs/context.ts";
import { retriedAttempt } from "../jobs/next_attempt.ts";
import { dependenciesAreMet, followRetry } from "../jobs/schedule/dependencies.ts";
import { advanceAll, insertAttempts, latestAttempt, reviseRequest, runsAt, runsOf, runsWith } from "../jobs/store.ts";
import { checkArguments, type CommonRequest } from "../jobs/submit/request.ts";
import { prepareRetry, type RetryInput } from "../jobs/submit/retry.ts";
import { checkVariablesAgree, keeperNeedsOf } from "../jobs/submit/variables.ts";
import type { Policy } from "../policy/parse.ts";
import { refOf } from "../policy/source.ts";
import type { Queries } from "../store/db.ts";
import { firstFailures } from "./pause.ts";
import { getSweep, saveSweep, type Sweep } from "./store.ts";

async function checkInputs(db: Queries, sweepId: string, { inputJobs = [] }: CommonRequest): Promise<void> {
  for (const { jobId } of inputJobs) {
    if ((await latestAttempt(db, jobId))?.sweepId !== sweepId) continue;
    throw invalidArgument(`${jobId} is a run of this sweep, and cannot be its input.`, "Start a new sweep from it.");
  }
}

/** The failed runs. If there are none and nothing waits, those that were stopped, but not the pruned ones. */
async function runsToRepeat(tx: Queries, sweepId: string, waiting: Attempt[]): Promise<Attempt[]> {
  const failed = await runsWith(tx, sweepId, ["failed", "process_gone_unknown_outcome"]);
  if (failed.length || waiting.length) return failed;
  return (await runsWith(tx, sweepId, ["cancelled"])).filter(({ phase }) => (phase as Over).stopReason !== "pruned");
}

/**
 * Queues the failed runs again, with the current code, and lets them use every node again. Runs that were held back get
 * that code too, and all waiting runs get this caller's variables. Returns how many runs are queued.
 */
export async function retrySweep(
  context: JobContext,
  policy: Policy,
  { id }: Sweep,
  input: RetryInput,
): Promise<number> {
  const { db } = context;
  if (input.args) {
    throw invalidArgument("A sweep's runs each have their own arguments.", "Retry one run, or start a new sweep.");
  }
  const [sample] = await runsOf(db, id, 1);
  const prepared = await prepareRetry(context, policy, sample, input);
  if (input.inputs) await checkInputs(db, id, prepared);
  const { forwarded, variableMarks, priority, rent, host, gpuIndex, maxRestarts } = prepared;
  const renting = input.rent === undefined ? {} : { rent, host, gpuIndex, maxRestarts };
  const usable = new Set((await context.targets(policy)).filter(({ notReady }) => !notReady).map(({ id }) => id));
  const queued = await db.transaction(async (tx) => {
    await checkVariablesAgree(tx, policy.path, prepared, id);
    const isFailing = await firstFailures(tx, id) !== null;
    const waiting = await runsAt(tx, id, ["waiting", "paused"]);
    const heldBack = new Set(waiting.filter(({ phase }) => isFailing || (phase as Waiting).paused));
    for (const run of waiting) {
      const changes = heldBack.has(run) ? prepared : { forwarded, variableMarks, priority, ...renting };
      await reviseRequest(tx, run, { ...changes, movedFrom: [] });
    }
    await advanceAll(tx, [...heldBack], { kind: "resume" });
    const repeats = (await runsToRepeat(tx, id, waiting)).map((last) => retriedAttempt(refOf(policy), last, prepared));
    for (const { request } of [...heldBack, ...repeats]) checkArguments([...request.args, ...input.resume_args ?? []]);
    await insertAttempts(tx, repeats);
    await followRetry(tx, { ...sample.request, ...prepared }, [id, ...repeats.map(({ jobId }) => jobId)]);
    const verdict = await dependenciesAreMet(tx, { attempt: repeats[0] && await latestAttempt(tx, repeats[0].jobId) });
    if (verdict.kind === "refuse") throw verdict.error;
    const sweep = (await getSweep(tx, id))!;
    // A success on a node that is gone must not have the remaining nodes left out in its favour.
    const hosts = sweep.hosts?.filter(({ node, hasSucceeded }) => hasSucceeded && usable.has(node));
    await saveSweep(tx, { ...sweep, hosts, isStopped: false });
    return waiting.length + repeats.length;
  }, { durable: true });
  context.ensureKeeper(keeperNeedsOf(prepared));
  return queued;
}
