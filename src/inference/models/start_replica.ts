import { sleep } from "../../base/async.ts";
import { randomToken } from "../../base/ids.ts";
import { BrokerError, orError, toBrokerError } from "../../errors/error.ts";
import type { JobContext } from "../../jobs/context.ts";
import { judgeEarly } from "../../jobs/schedule/dispatch.ts";
import { askNodes, combinedRefusal } from "../../jobs/schedule/placement.ts";
import { END_OF_LINE, spokenFor } from "../../jobs/store.ts";
import { checkGpuCount } from "../../jobs/submit/request.ts";
import { SurveyCache } from "../../nodes/gpus/survey_cache.ts";
import type { Node } from "../../nodes/node.ts";
import type { RunStart } from "../../nodes/runners/run.ts";
import { tiersOf } from "../../nodes/target.ts";
import { refOf } from "../../policy/source.ts";
import { forWorkload } from "../explain.ts";
import { longestTtlSec, startReservation } from "../start.ts";
import {
  heldReplicas,
  insertReplica,
  liveReplicas,
  recordRefusal,
  recordStarted,
  renewClaim,
  type Reservation,
} from "../store.ts";
import { isInTheWay } from "./give_way.ts";
import type { Model } from "./model.ts";

/** If the broker that starts a replica dies, another may start one after this long. */
const CLAIM_MS = 8000;
const NODE_PATIENCE_MS = 4000;
const BUILD_PATIENCE_MS = 3_600_000;
const BUSY_MODEL_PAUSE_MS = 500;
/** Before its time is up, a replica leaves this long, or a tenth of its life, for the requests in flight. */
const RETIRING_SEC = 600;

export interface StartWish {
  model: Model;
  owner: string;
  /** By id, the nodes that have failed this request. */
  passedOver: Set<string>;
  /** How the first of those failed, which says more than that no other is left. */
  firstFailure?: BrokerError;
  /** Until when it may wait for another model to become idle. */
  waitUntil: number;
}

export function isUsable({ target }: Reservation, passedOver: Set<string>): boolean {
  return !target || !passedOver.has(target.id);
}

/**
 * Of all the requests in all the brokers that want one more replica, one gets an id for it. `known` are the replicas that
 * the caller has found unable to take its request. Those of them that are `closing` make room for the new one.
 */
export function claimReplica(
  { db }: JobContext,
  { model, owner, passedOver }: StartWish,
  { known, closing }: { known: Reservation[]; closing: Set<string> },
): Promise<{ id: string } | "changed" | "at_limit"> {
  return db.transaction(async (tx) => {
    const live = (await liveReplicas(tx, model.key)).filter((replica) => isUsable(replica, passedOver));
    if (live.some(({ id }) => !known.some((other) => other.id === id))) return "changed";
    if (live.filter(({ id }) => !closing.has(id)).length >= model.settings.max_replicas) return "at_limit";
    const id = `reservation-${randomToken(24)}`;
    const claim = { workload: model.name, modelKey: model.key, claimedUntil: Date.now() + CLAIM_MS };
    await insertReplica(tx, { id, project: model.policy.project, owner }, claim);
    return { id };
  });
}

function startOn(context: JobContext, { model, owner }: StartWish, node: Node, id: string): Promise<RunStart> {
  const { name, settings, policy } = model;
  const ttlSec = longestTtlSec(policy);
  return startReservation(context, {
    policy: { ...policy, settings: { ...policy.settings, workloads: { [name]: settings } } },
    node,
    ttlSec,
    gpuCount: settings.gpu_count,
    owner,
    deadline: Date.now() + BUILD_PATIENCE_MS,
    model: { idle_sec: settings.idle_sec, retire_after_sec: ttlSec - Math.min(RETIRING_SEC, ttlSec / 10) },
  }, id);
}

interface Blocked {
  error: BrokerError;
  /** What would do if it were free, and no job is waiting for. */
  wants: string[];
}

async function tryNodes(context: JobContext, wish: StartWish, id: string): Promise<RunStart | Blocked> {
  const { policy, settings } = wish.model;
  const verdict = await judgeEarly(context, {
    policy,
    owner: wish.owner,
    gpuCount: settings.gpu_count,
    holdId: id,
    isModel: true,
  });
  if (verdict.kind === "refuse") throw verdict.error;
  if (verdict.kind === "wait") return { error: forWorkload(verdict.error), wants: verdict.wants ?? [] };
  const nodes = (await context.targets(policy)).map((target) => context.fleet.node(target))
    .filter((node) => node.runner.capabilities.reserve && !wish.passedOver.has(node.id));
  const needs = { gpuCount: settings.gpu_count, gpuIndex: null, minVramGb: settings.min_vram_gb ?? 0 };
  const taken = await spokenFor(context.db, { ...refOf(policy), ...END_OF_LINE });
  const options = { spokenFor: taken, surveys: new SurveyCache(policy.settings) };
  const [refusals, wants] = [[] as BrokerError[], [] as string[]];
  for (const tier of tiersOf(nodes)) {
    for await (const { node, refusal, suitable } of askNodes(tier, needs, options, NODE_PATIENCE_MS)) {
      const started = refusal ?? await orError(startOn(context, wish, node, id));
      if (!(started instanceof BrokerError)) return started;
      refusals.push(refusal || started.code === "NO_FREE_GPU" ? forWorkload(started) : started);
      if (started.code === "NO_FREE_GPU") wants.push(...suitable.filter((uuid) => !taken.has(uuid)));
    }
  }
  return { error: nodes.length ? combinedRefusal(refusals) : noNode(), wants };
}

function noNode(): BrokerError {
  return new BrokerError("NO_FREE_GPU", "The project has no plain host and no rental, and a model needs one.", {
    hint: "Add a host to the policy's nodes, or rent one with `gpubroker rent`.",
    retryAfterSeconds: 30,
  });
}

/** Takes a free GPU, else that of an idle model. For one that is busy, it waits a while. */
async function findGpus(context: JobContext, wish: StartWish, id: string): Promise<RunStart> {
  const { policy, settings } = wish.model;
  // The request that wants the replica has not had the policy's roots checked.
  await context.policy.forNewWork();
  checkGpuCount(policy, settings.gpu_count);
  while (true) {
    const before = await heldReplicas(context.db);
    const tried = await tryNodes(context, wish, id);
    if (!("error" in tried)) return tried;
    const demand = { policy, gpuCount: settings.gpu_count, wants: tried.wants };
    if (await context.freeIdleGpu(demand)) continue;
    // A model that has gone meanwhile is worth another look too.
    const others = [...before, ...await heldReplicas(context.db)].filter((other) => other.id !== id);
    const mayWait = Date.now() < wish.waitUntil && !context.draining.aborted;
    if (!mayWait || !others.some((other) => isInTheWay(other, demand))) throw tried.error;
    await sleep(BUSY_MODEL_PAUSE_MS, context.draining);
  }
}

/** Starts the replica that the caller has claimed. Whoever waits for it finds the outcome in the store. */
export async function startReplica(context: JobContext, wish: StartWish, id: string): Promise<void> {
  const { db, report } = context;
  const renew = (): Promise<void> => renewClaim(db, id, Date.now() + CLAIM_MS).catch((error) => report("model", error));
  const renewing = setInterval(renew, CLAIM_MS / 4);
  try {
    const { gpus } = await findGpus(context, wish, id);
    await recordStarted(db, id, gpus.map(({ uuid }) => uuid!));
  } catch (cause) {
    await recordRefusal(db, id, (wish.firstFailure ?? toBrokerError(cause)).body);
  } finally {
    clearInterval(renewing);
  }
}
