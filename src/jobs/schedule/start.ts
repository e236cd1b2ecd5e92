import { randomToken } from "../../base/ids.ts";
import { shorten } from "../../base/text.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import type { EndQuery } from "../../nodes/channel/replies/end.ts";
import type { Built } from "../../nodes/channel/replies/environment.ts";
import { SurveyCache } from "../../nodes/gpus/survey_cache.ts";
import type { Needs } from "../../nodes/runners/offer.ts";
import type { RunSpec } from "../../nodes/runners/run.ts";
import { noteUsedHost } from "../../nodes/used_hosts.ts";
import type { Policy } from "../../policy/parse.ts";
import { policyVariables } from "../../policy/variables.ts";
import type { Queries } from "../../store/db.ts";
import { fetchedRoots, type StagedProject } from "../../workspace/stage.ts";
import type { Attempt, Placement, Waiting } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { totalGpus } from "../request.ts";
import { getAttempt, nextInLane, runsAt, saveChange, spokenFor } from "../store.ts";
import { recordNoReport, recordState } from "../track/follow.ts";
import { judgeAtCommit } from "./admission.ts";
import { carriedFiles, inputsRecord } from "./carried.ts";
import { launchNoteOf, noteLaunch } from "./launch_notes.ts";
import { type Answer, askNode } from "./placement.ts";
import { Preparation, QUICK_STAGING_MS } from "./prepare.ts";
import { offerPruning } from "./prune_host.ts";
import { jobSpec } from "./run_spec.ts";

/** A node that has free GPUs for the attempt and, if it needs one, its environment. */
export type Accepted = Extract<Answer, { candidates: unknown }> & { environment: Built | null; needs: Needs };

/** "again" means that nothing speaks against the node, but that the attempt must be placed afresh. */
export type StartResult = "done" | "again" | BrokerError;

export interface StartOptions {
  /** The node's preparation, if it has begun already. */
  preparation?: Preparation;
  /** The run whose GPUs the attempt waits for on the node. */
  follows?: RunSpec["follows"];
  /** How long the caller will wait for the job's end. */
  endWaitSec?: number;
}

const WATCHED_MS = 1000;
const MAX_NAMED_LEFT_BEHIND = 12;

function placementFor(
  policy: Policy,
  { node: { target }, environment }: Accepted,
  staged: StagedProject,
  spec: RunSpec,
): Placement {
  const more = staged.leftBehind.length - MAX_NAMED_LEFT_BEHIND;
  const named = staged.leftBehind.slice(0, MAX_NAMED_LEFT_BEHIND).map((path) => shorten(path, 80));
  return {
    runId: spec.id,
    target,
    hostState: staged.state,
    hostHome: staged.home,
    tree: staged.tree,
    folder: { owner: spec.id, exclude: policy.settings.fetch_exclude },
    hasEnvironment: environment !== null || undefined,
    hasCpuTorch: (spec.gpu_count > 0 && environment?.torch?.cuda === null) || undefined,
    sharedGpu: spec.share_vram_gb ? spec.gpu_candidates[0].uuid : undefined,
    followsOn: spec.follows && spec.gpu_candidates.map(({ uuid }) => uuid),
    workspace: staged.workspace,
    roots: fetchedRoots(policy),
    writable: [...spec.write_roots, ...spec.cache_roots],
    leftBehind: more > 0 ? [...named, `… and ${more} more`] : named,
  };
}

function endQueryOf({ request }: Attempt, { workspace, roots, folder }: Placement, waitSec: number): EndQuery {
  const fetch = workspace ? { workspace, roots, output_dir: request.outputDir, exclude: folder!.exclude } : null;
  return { wait_sec: waitSec, fetch };
}

/** Gives a place in line to the next of its sweep or lane, so that no later job slips in before that one has been tried. */
async function passPlaceOn(tx: Queries, attempt: Attempt, { wants }: Waiting): Promise<void> {
  if (wants.length === 0) return;
  const [next] = attempt.sweepId ? await runsAt(tx, attempt.sweepId, ["waiting"], 1) : [await nextInLane(tx, attempt)];
  if (next) await saveChange(tx, next, { trigger: { kind: "inherit_place", wants } });
}

/** Binds the attempt to a node before the node hears of it. Null if it is no longer waiting. */
function commit(
  context: JobContext,
  policy: Policy,
  attempt: Attempt,
  { node, candidates }: Accepted,
  placement: Placement,
): Promise<Attempt | BrokerError | "again" | null> {
  return context.db.transaction(async (tx) => {
    const current = await getAttempt(tx, attempt.id);
    if (current?.phase.stage !== "waiting" || current.phase.paused) return null;
    // A sweep's retry gives its waiting runs new code.
    if (current.request.snapshotId !== attempt.request.snapshotId) return null;
    // A more urgent job may have joined the line since the node was asked.
    const taken = await spokenFor(tx, attempt, { afterSeq: attempt.seq });
    if (candidates.some(({ uuid }) => taken.has(uuid))) return "again";
    const verdict = await judgeAtCommit(tx, context.rules, {
      policy,
      owner: attempt.owner,
      gpuCount: totalGpus(attempt.request),
      attempt,
      node,
      sharedGpu: placement.sharedGpu,
    });
    if (verdict.kind !== "admit") return verdict.error;
    const placed = await saveChange(tx, current, { trigger: { kind: "place", placement } });
    await passPlaceOn(tx, current, current.phase);
    return placed;
  }, { durable: true });
}

/** Tries one node. An error comes back only when it is certain that the attempt has not started there. */
export async function startOn(
  context: JobContext,
  policy: Policy,
  attempt: Attempt,
  offer: Accepted,
  { preparation, follows, endWaitSec }: StartOptions,
): Promise<StartResult> {
  const { node } = offer;
  const began = Date.now();
  const carried = await carriedFiles(context.db, attempt);
  preparation ??= new Preparation(context, policy, attempt, node, { environment: offer.environment, carried });
  const wants = offer.candidates.slice(0, attempt.request.gpuCount).map(({ uuid }) => uuid);
  const staged = await orError(preparation.finish(wants));
  if (staged instanceof BrokerError) return staged;
  let { candidates } = offer;
  if (Date.now() - began > QUICK_STAGING_MS) {
    // Both the policy and the GPUs may have changed during a long upload.
    if ((await context.policy.forNewWork()).hash !== policy.hash) return "again";
    const others = offer.suitable.filter((uuid) =>
      candidates.length > 0 && !candidates.some((gpu) => gpu.uuid === uuid)
    );
    const renewed = await askNode(node, offer.needs, {
      spokenFor: new Set(others),
      surveys: new SurveyCache(policy.settings),
    });
    if (renewed.refusal) return "again";
    candidates = renewed.candidates;
  }
  const runId = `${attempt.id}-${randomToken(4)}`;
  const spec = { ...jobSpec(policy, attempt, staged, { nodeId: node.id, runId, candidates, carried }), follows };
  try {
    noteUsedHost(context.stateFolder, node.target);
  } catch (error) {
    context.report(`note ${node.id}`, error);
  }
  const launchNote = launchNoteOf(context, policy, attempt);
  // The host takes the job's files out of its folder unasked, which a job that may have gone on elsewhere forbids.
  const asksForEnd = endWaitSec && !spec.may_be_left && node.runner.capabilities.reportsEnds;
  const watchedUntil = asksForEnd ? Date.now() + WATCHED_MS : undefined;
  const placement = {
    ...placementFor(policy, offer, staged, spec),
    ...inputsRecord(attempt, carried),
    launchNote,
    watchedUntil,
  };
  const placed = await commit(context, policy, attempt, { ...offer, candidates }, placement);
  if (placed === null) return "done";
  if (placed === "again" || placed instanceof BrokerError) return placed;
  noteLaunch(context, placed, placement);

  // If the reply is lost, the run may have started or not. The host then reports it, or forbids it for good.
  const { forwarded, variableMarks } = attempt.request;
  const { secrets } = policyVariables(policy.settings, node.id, variableMarks && forwarded);
  const end = asksForEnd ? endQueryOf(placed, placement, endWaitSec) : undefined;
  const state = await orError(node.runner.start(spec, secrets, end).catch(() => node.runner.reportOrForbid(spec.id)));
  if (state instanceof BrokerError) {
    // The run may have started, so the attempt stays on this node until the host answers.
    await recordNoReport(context, node, placed, state);
    return "done";
  }
  const recorded = await recordState(context, node, placed, state).catch((error) =>
    recordNoReport(context, node, placed, error)
  );
  if (attempt.sweepId && state.state === "alive" && state.started.is_new_folder) {
    // The run after this one starts before this one's folder has been emptied. Without a spare it only starts later.
    node.link.request("make_spare", { id: spec.id }).catch(() => {});
  }
  offerPruning(context, node);
  if (recorded.phase.stage !== "waiting") return "done";
  if (state.state !== "refused" || state.error.code === "NO_FREE_GPU") return "again";
  return BrokerError.from(state.error, `${node.id}: `);
}
