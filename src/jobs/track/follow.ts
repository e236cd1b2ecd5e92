import { BrokerError, toBrokerError } from "../../errors/error.ts";
import type { Node } from "../../nodes/node.ts";
import type { RunOutcome, RunState } from "../../nodes/runners/run.ts";
import { connectionKey } from "../../nodes/target.ts";
import { StoreFault } from "../../store/db.ts";
import { type Attempt, type Ending, isDone, type Placed, placementOf } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { saveSources } from "../metrics/store.ts";
import { graceOf, type JobRequest } from "../request.ts";
import { followEnding } from "../restart/follow_ending.ts";
import { isClaimed } from "../schedule/claim.ts";
import { dropLaunchNote } from "../schedule/launch_notes.ts";
import { advance, changeAttempt, placedOn } from "../store.ts";
import { endingOf } from "./ending.ts";
import { withInputHint } from "./missing_input.ts";
import { readEvidence } from "./read_evidence.ts";
import { readMetrics } from "./read_metrics.ts";
import { despiteStoreFault } from "./unsaved.ts";

/** Exits are pushed. Asking is for metrics, and for finding out that a host has gone. */
const ASK_EVERY_MS = 3000;
/** For a run that its next value may stop. */
const ASK_EAGERLY_MS = 500;

async function readEnding(
  node: Node,
  { placement, started }: Placed,
  request: JobRequest,
  state: RunState,
): Promise<Ending | undefined> {
  if (state.state === "unknown" && started && !state.has_processes && !state.may_reappear) {
    const outcome: RunOutcome = { reason: "lost", exit_code: null, signal: null, ended_at: Date.now() / 1000 };
    return endingOf({ outcome, started, log: "", logSize: 0, placement });
  }
  const mayHaveRun = started !== null || placement.isRecovered;
  if (state.state !== "over" || (state.outcome.reason === "never_started" && !mayHaveRun)) return undefined;
  // A tombstone in place of a run that may have started means that its directory was deleted.
  const outcome = state.outcome.reason === "never_started"
    ? { ...state.outcome, reason: "lost" as const }
    : state.outcome;
  const fromLog = await readEvidence(node, state.id, state.log_size, outcome);
  const isUploaded = request.uploadedFrom !== undefined;
  return endingOf(
    { outcome, started: state.started, ...fromLog, logSize: state.log_size, placement, isUploaded },
    request,
  );
}

/** Writes down what a host has said about an attempt's run. */
export async function recordState(
  context: JobContext,
  node: Node,
  attempt: Attempt,
  state: RunState,
): Promise<Attempt> {
  if (attempt.phase.stage !== "placed") return attempt;
  const [update, readEnd] = await Promise.all([
    readMetrics(context.db, node, attempt, state),
    readEnding(node, attempt.phase, attempt.request, state),
  ]);
  // The ending waits for the last metrics, because a waiter ranks the job as soon as it is over.
  if (update?.isBehind) node.link.events.notify();
  const ending = readEnd && !update?.isBehind ? await withInputHint(context.db, attempt, readEnd) : undefined;
  const isHeldBack = readEnd !== undefined && ending === undefined;
  const hasNeverRun = !attempt.phase.started && !readEnd && (state.state === "refused" || state.state === "over");
  if (hasNeverRun) dropLaunchNote(attempt.phase.placement);
  // Another process may have read the same bytes meanwhile. Only the reading that ends the job is always newer.
  const takesMetrics = (current: Attempt): boolean =>
    update !== null && current.phase.stage === "placed" &&
    (ending !== undefined || current.metrics.revision === attempt.metrics.revision);
  const recorded = await changeAttempt(context.db, attempt, (current) => ({
    trigger: isHeldBack ? undefined : { kind: "report", state, ending, isFolderEmpty: update?.isFolderEmpty },
    metrics: takesMetrics(current)
      ? { ...update!.metrics, revision: (current.metrics.revision ?? 0) + 1 }
      : current.metrics,
  }), async (tx, before, after) => {
    if (takesMetrics(before)) await saveSources(tx, before, update!.sources);
    await followEnding(context, tx, {
      before,
      after,
      successor: state.state === "over" ? state.outcome.successor : undefined,
    });
    if (after.metrics.rungValues?.length !== before.metrics.rungValues?.length) await context.afterRung(tx, after);
  });
  if (ending && isDone(recorded)) {
    node.runner.markFetched(state.id).catch((error) => context.report(`mark ${attempt.jobId} as fetched`, error));
  }
  return recorded;
}

/** Notes why asking about a placed attempt gave no report. Only a host that does not answer counts as unreachable. */
export async function recordNoReport(
  context: JobContext,
  node: Node,
  attempt: Attempt,
  cause: unknown,
): Promise<Attempt> {
  if (cause instanceof StoreFault) return despiteStoreFault(context, cause);
  const error = toBrokerError(cause);
  const isUnreachable = error.code === "NODE_UNREACHABLE" || !node.link.isConnected;
  if (!isUnreachable) context.report(`follow ${attempt.jobId}`, error);
  const trigger = { kind: "no_report", runId: placementOf(attempt)!.runId, error: error.body, isUnreachable } as const;
  return await advance(context.db, attempt, trigger).catch((unsaved) => despiteStoreFault(context, unsaved));
}

/** A name that now leads to another machine must not be believed when it says that it knows of no such run. */
export async function checkSameHost(node: Node, hostState: string): Promise<void> {
  const { state } = await node.link.facts();
  if (state === hostState) return;
  throw new BrokerError(
    "NODE_UNREACHABLE",
    `${node.id} now keeps its runs in ${state}, and this one is in ${hostState}.`,
    {
      hint:
        "The name leads to another machine, or the host was renamed. If the job is gone for good: `gpubroker stop --abandon`.",
    },
  );
}

/** Whether whoever was launching the run has died before the host made a record of it. */
function isLaunchAbandoned(attempt: Attempt, { started, lifecycle }: Placed, state: RunState): boolean {
  if (state.state !== "unknown" || started || state.has_processes || isClaimed(attempt)) return false;
  // A queued run had a record once.
  return lifecycle !== "queued" || !state.may_reappear;
}

async function followOne(context: JobContext, node: Node, attempt: Attempt, seen: RunState): Promise<Attempt> {
  const phase = attempt.phase as Placed;
  await checkSameHost(node, phase.placement.hostState);
  let state = seen;
  const isStopOwed = phase.lifecycle === "stopping" && state.state !== "over" &&
    !(state.state === "alive" && state.stopping);
  if (isStopOwed) {
    await node.runner.stop(state.id, phase.graceSec ?? graceOf(attempt.request), {
      hasStarted: phase.started !== null,
    });
    [state] = await node.runner.inspect([state.id]);
  } else if (isLaunchAbandoned(attempt, phase, state)) {
    state = await node.runner.reportOrForbid(state.id);
  }
  return await recordState(context, node, attempt, state);
}

/** Asks one node about attempts that are placed on it. A node that does not answer changes nothing but a flag. */
export async function refreshOnNode(context: JobContext, node: Node, attempts: Attempt[]): Promise<Attempt[]> {
  const states = node.runner.inspect(attempts.map((attempt) => placementOf(attempt)!.runId));
  return await Promise.all(
    attempts.map((attempt, index) =>
      states.then((all) => followOne(context, node, attempt, all[index]))
        .catch((error) => recordNoReport(context, node, attempt, error))
    ),
  );
}

function byNode(context: JobContext, attempts: Attempt[]): [key: string, Node, Attempt[]][] {
  const placed = attempts.filter(({ phase }) => phase.stage === "placed");
  return [...Map.groupBy(placed, (attempt) => connectionKey(placementOf(attempt)!.target))]
    .map(([key, group]) => [key, context.fleet.node(placementOf(group[0])!.target), group]);
}

/** Asks about the attempts that are placed, all nodes at once, and returns those as they are now. */
export async function refresh(context: JobContext, attempts: Attempt[]): Promise<Attempt[]> {
  return (await Promise.all(byNode(context, attempts).map(([, node, group]) => refreshOnNode(context, node, group))))
    .flat();
}

/** Whether the host is about to say of the run, unasked, all that a question would find out. */
function isAboutToReport(node: Node, attempt: Attempt): boolean {
  const { lifecycle, placement, started } = attempt.phase as Placed;
  if (lifecycle === "stopping") return false;
  if (Date.now() < (placement.watchedUntil ?? 0) && !node.ends.get(placement.runId)) return true;
  return started ? node.ends.isDueSoon(placement.runId) : Boolean(placement.followsOn) && isClaimed(attempt);
}

/** Keeps the store up to date for these attempts' nodes, in the background, for as long as it is called. */
export function keepFollowing(context: JobContext, attempts: Attempt[]): void {
  for (const [key, node, onNode] of byNode(context, attempts)) {
    const group = onNode.filter((attempt) => !isAboutToReport(node, attempt));
    const [first] = group;
    if (!first) continue;
    const reasons = group.map((attempt) =>
      `${placementOf(attempt)!.runId} ${attempt.phase.lifecycle} ${isClaimed(attempt)}`
    );
    context.tasks.offer(`follow ${first.project} ${key}`, {
      everyMs: group.some(({ request }) => request.ranking?.firstRung) ? ASK_EAGERLY_MS : ASK_EVERY_MS,
      reasons: [...reasons, `hint ${node.hints.count}`],
    }, async () => {
      const all = await placedOn(context.db, node.id, first);
      const here = all.filter((attempt) => connectionKey(placementOf(attempt)!.target) === key);
      const due = here.filter((attempt) => !isAboutToReport(node, attempt));
      if (due.length) await refreshOnNode(context, node, due);
    });
  }
}
