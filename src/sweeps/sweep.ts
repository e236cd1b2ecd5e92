import { randomInt } from "node:crypto";
import { newId } from "../base/ids.ts";
import { BrokerError, invalidArgument } from "../errors/error.ts";
import type { JobContext } from "../jobs/context.ts";
import type { Ranking } from "../jobs/metrics/summary.ts";
import { newAttempt } from "../jobs/next_attempt.ts";
import { graceOf, totalGpus } from "../jobs/request.ts";
import { advanceAll, forgetDependencies, hasRunAt, insertAttempts, runsAt, runsOf } from "../jobs/store.ts";
import { type LaunchInput, type LaunchOptions } from "../jobs/submit/launch.ts";
import { commandWordsOf, defaultPlaces, prepareRequest } from "../jobs/submit/request.ts";
import { passSmokeGate } from "../jobs/submit/smoke_gate.ts";
import { checkVariablesAgree, keeperNeedsOf } from "../jobs/submit/variables.ts";
import { requestStop, shortenGrace } from "../jobs/track/stop.ts";
import { whyPastGpuQuota } from "../policy/quotas.ts";
import { sharedFolderWarning } from "../policy/roots.ts";
import { StoreFault } from "../store/db.ts";
import { bindKey, earlierResult } from "../store/request_keys.ts";
import { expandRuns, placeholderWarning, rangeWarning, type RunsInput } from "./expand.ts";
import { goalWarning } from "./ranking.ts";
import { getSweep, insertSweep, saveSweep, type Sweep } from "./store.ts";

export interface SweepInput extends Omit<LaunchInput, "queue" | "output_file">, RunsInput {
  max_parallel?: number;
  metric?: string;
  goal?: Ranking["goal"];
  rank_by?: Ranking["rankBy"];
  early_stop_after?: number;
}

const MAX_DRAWN_SEED = 1_000_000;

/** One snapshot and one transaction. The keeper starts the runs. */
export async function startSweep(
  context: JobContext,
  input: SweepInput,
  { policy, owner, key }: Omit<LaunchOptions, "deadline">,
): Promise<Sweep> {
  const { db } = context;
  const earlier = await earlierResult(db, key);
  if (earlier) return (await getSweep(db, earlier))!;
  if (!input.metric && (input.early_stop_after || input.average_over)) {
    throw invalidArgument(
      "Stopping runs early, and means, need a metric to go by.",
      "Name the metric that ranks the runs.",
    );
  }
  const seed = input.seed ?? (input.samples ? randomInt(MAX_DRAWN_SEED) : undefined);
  const runs = expandRuns({ ...input, seed });
  const { role, cadence } = await passSmokeGate(context, policy, input);
  const common = await prepareRequest(context, policy, input);
  const pastQuota = whyPastGpuQuota(policy.settings, owner, totalGpus(common));
  if (pastQuota) throw pastQuota;
  const { metric = null, goal = "min", rank_by: rankBy = "last", max_parallel: maxParallel = null } = input;
  const ranking = metric === null ? undefined : { metric, goal, rankBy, firstRung: input.early_stop_after };
  const warnings = [
    runs.length > 1 ? sharedFolderWarning(policy) : null,
    placeholderWarning(input),
    rangeWarning(input),
    goalWarning(input),
  ];
  const sweep = {
    id: newId("sweep"),
    project: policy.project,
    policyPath: policy.path,
    owner,
    total: runs.length,
    metric,
    goal,
    rankBy,
    maxParallel,
    seed,
    earlyStopAfter: input.early_stop_after,
    averageOver: input.average_over,
    name: input.name,
    note: input.note,
    warnings: [...common.warnings ?? [], ...warnings.filter((warning) => warning !== null)],
  };
  const attempts = runs.map((run) => {
    const jobId = newId("job");
    const request = {
      ...common,
      ...defaultPlaces(policy, jobId),
      ...run,
      commandWords: commandWordsOf(input),
      role,
      ranking,
      queue: true,
    };
    return newAttempt(sweep, { jobId, number: 1, owner, sweepId: sweep.id, request, cadence });
  });
  const id = await db.transaction(async (tx) => {
    const bound = await bindKey(tx, key, sweep.id);
    if (bound !== sweep.id) return bound;
    await checkVariablesAgree(tx, policy.path, common);
    await insertSweep(tx, sweep);
    await insertAttempts(tx, attempts);
    return bound;
  }, { durable: true });
  context.ensureKeeper(keeperNeedsOf(common));
  return (await getSweep(db, id))!;
}

/** One transaction, so that no run gets past it on its way between the queue and a host. Hosts hear of it afterwards. */
export async function stopSweep(context: JobContext, { id }: Sweep, askedGraceSec: number | undefined): Promise<void> {
  const { db } = context;
  const graceSec = askedGraceSec ?? graceOf((await runsOf(db, id, 1))[0].request);
  try {
    const before = await db.transaction(async (tx) => {
      await saveSweep(tx, { ...(await getSweep(tx, id))!, isStopped: true });
      await forgetDependencies(tx, id);
      const runs = await runsAt(tx, id, ["waiting", "paused", "placed"]);
      await advanceAll(tx, runs, { kind: "stop", graceSec });
      return runs;
    });
    await Promise.all(before.map((run) => shortenGrace(context, run, graceSec)));
  } catch (error) {
    if (!(error instanceof StoreFault)) throw error;
    // Without the store, the runs that hosts have can still be stopped there.
    await Promise.all((await runsAt(db, id, ["placed"])).map((run) => requestStop(context, run, graceSec)));
    if (!await hasRunAt(db, id, ["waiting"])) return;
    throw BrokerError.from(error.body, "The sweep's running runs are being stopped, but its queued ones stay queued. ");
  }
}
