import { BrokerError } from "../errors/error.ts";
import type { JobContext } from "../jobs/context.ts";
import { judge, judgeAtCommit, type NodeDemand } from "../jobs/schedule/admission.ts";
import { judgeEarly } from "../jobs/schedule/dispatch.ts";
import { dropHold, putHold } from "../jobs/schedule/limits.ts";
import { askNode } from "../jobs/schedule/placement.ts";
import { offerPruning } from "../jobs/schedule/prune_host.ts";
import { projectKey } from "../jobs/schedule/run_spec.ts";
import { END_OF_LINE, spokenFor } from "../jobs/store.ts";
import { SurveyCache } from "../nodes/gpus/survey_cache.ts";
import type { Node } from "../nodes/node.ts";
import { type NodeOffer, noFreeGpu } from "../nodes/runners/offer.ts";
import type { RunSpec, RunStart } from "../nodes/runners/run.ts";
import type { Policy } from "../policy/parse.ts";
import { quotaOf } from "../policy/quotas.ts";
import { refOf } from "../policy/source.ts";
import { policyVariables } from "../policy/variables.ts";
import { environmentFiles } from "../workspace/environment/recipe.ts";
import { scanScript } from "../workspace/scan.ts";
import { confinedSpec, stageProject } from "../workspace/stage.ts";
import { workloadEnvironments } from "./environments.ts";
import { expired } from "./release.ts";
import { recordNode } from "./store.ts";
import { workloadScripts, workloadTable } from "./workloads.ts";

const DEFAULT_MAX_TTL_SEC = 86_400;

export interface ReserveRequest {
  policy: Policy;
  node: Node;
  ttlSec: number;
  gpuCount: number;
  owner: string;
  /** Until when it may wait for an environment to be built. */
  deadline: number;
  /** For a model. The policy then has that one workload. */
  model?: RunSpec["model"];
}

export function longestTtlSec({ settings }: Policy): number {
  return settings.max_job_sec ?? DEFAULT_MAX_TTL_SEC;
}

/** The best GPUs that are free: those that fit the most demanding workload, else the next, and so on. */
async function bestOffer(
  context: JobContext,
  request: ReserveRequest,
): Promise<[NodeOffer & { refusal?: undefined }, number]> {
  const { policy, node, gpuCount, model } = request;
  const taken = await spokenFor(context.db, { ...refOf(policy), ...END_OF_LINE });
  const demands = Object.values(policy.settings.workloads).map(({ min_vram_gb }) => min_vram_gb ?? 0);
  const surveys = new SurveyCache(policy.settings);
  let last: NodeOffer | undefined;
  for (const minVramGb of new Set([...demands, ...model ? [] : [0]].sort((a, b) => b - a))) {
    last = await askNode(node, { gpuCount, gpuIndex: null, minVramGb }, { spokenFor: taken, surveys });
    if (!last.refusal) return [last, minVramGb];
  }
  const open = last!.suitable.filter((uuid) => !taken.has(uuid));
  if (await context.freeIdleGpu({ policy, gpuCount, wants: open })) return await bestOffer(context, request);
  throw last!.refusal;
}

function demandOf({ policy, node, gpuCount, owner, model }: ReserveRequest, id: string): NodeDemand {
  return { policy, owner, gpuCount, holdId: id, node, isModel: model !== undefined };
}

/** Refuses before any upload what no model can give way for: a node that is closed, or a quota that is full. */
async function checkWorthPreparing(context: JobContext, request: ReserveRequest, id: string): Promise<void> {
  const onNode = await judge(context.db, context.rules.onNode, demandOf(request, id));
  if (onNode.kind !== "admit") throw onNode.error;
  if (quotaOf(request.policy.settings, request.owner, "max_gpus") === undefined) return;
  const early = await judgeEarly(context, demandOf(request, id));
  if (early.kind !== "admit" && early.error.code === "QUOTA_EXCEEDED") throw early.error;
}

/** Brings the project to the node, takes GPUs there, and starts the loop that runs the workloads. */
export async function startReservation(context: JobContext, request: ReserveRequest, id: string): Promise<RunStart> {
  const { policy, node, ttlSec, gpuCount, model } = request;
  const labelName = model ? `model ${Object.keys(policy.settings.workloads)[0]}` : "reservation";
  await checkWorthPreparing(context, request, id);
  await bestOffer(context, request);
  const scripts = workloadScripts(policy);
  const { id: snapshotId } = await context.snapshots.take(policy, [
    ...scripts.values(),
    ...environmentFiles(policy.settings.environment),
  ]);
  const environments = await workloadEnvironments(context, request, { snapshotId, scripts });
  // A script's own environment is for that script alone.
  const environment = policy.settings.environment?.file === "script" ? null : [...environments.values()][0];
  const staged = await stageProject(context, node, { policy, snapshotId, environment });
  const pythonOf = (workload: string): string => environments.get(workload)?.python ?? staged.python;
  for (const [name, script] of scripts) {
    await scanScript(context, node, { policy, snapshotId, staged: { ...staged, python: pythonOf(name) }, script });
  }
  // Asked again, because uploading a model may have taken long.
  const [{ candidates }, vramGb] = await bestOffer(context, request);
  const { plain, secrets } = policyVariables(policy.settings, node.id);
  const spec: RunSpec = {
    ...confinedSpec(policy, staged),
    id,
    kind: "reservation",
    label: { job_id: id, project_key: projectKey(policy.project), name: labelName },
    environments: [...new Set([...environments.values()].map(({ folder }) => folder))],
    argv: [],
    env: plain,
    cache_env: plain,
    gpu_count: gpuCount,
    gpu_candidates: candidates,
    time_limit_sec: ttlSec,
    output_dir: null,
    files: {},
    loop_format: 2,
    model,
    workloads: workloadTable(policy, pythonOf, { vramGb, leftBehind: staged.leftBehind }),
  };
  await hold(context, request, id);
  // Unlike a job, it may be asked for twice: it is tied to this node, and ends by itself if nobody learns of it.
  const state = await node.runner.start(spec, secrets).catch(() => node.runner.start(spec, secrets));
  offerPruning(context, node);
  if (state.state === "alive") return state.started;
  await dropHold(context.db, id);
  const error = state.state === "refused" ? state.error : state.state === "over" ? state.outcome.error : undefined;
  if (error?.code === "NO_FREE_GPU") throw noFreeGpu(`Other runs took the free GPUs of ${node.id} first.`);
  throw error ? BrokerError.from(error, `${node.id}: `) : expired();
}

/** Makes the reservation count toward `max_gpus`, or renews that. */
export async function hold(
  context: JobContext,
  request: ReserveRequest,
  id: string,
): Promise<void> {
  const { policy, node, ttlSec, gpuCount, owner } = request;
  const demand = demandOf(request, id);
  let early = await judgeEarly(context, demand);
  while (early.kind === "wait" && await context.freeIdleGpu({ policy, gpuCount, wants: early.wants ?? [] })) {
    early = await judgeEarly(context, demand);
  }
  if (early.kind !== "admit") throw early.error;
  await context.db.transaction(async (tx) => {
    const verdict = await judgeAtCommit(tx, context.rules, demand);
    if (verdict.kind !== "admit") throw verdict.error;
    const expiresAt = Date.now() + ttlSec * 1000;
    const held = { id, project: policy.project, owner, target: node.target, gpuCount, expiresAt };
    await putHold(tx, held);
    await recordNode(tx, held);
    await context.afterHold(tx, node.target, policy);
  }, { durable: true });
}
