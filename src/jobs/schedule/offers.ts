import { BrokerError } from "../../errors/error.ts";
import { SurveyCache } from "../../nodes/gpus/survey_cache.ts";
import type { Node } from "../../nodes/node.ts";
import { type Needs, noFreeGpu } from "../../nodes/runners/offer.ts";
import { tiersOf } from "../../nodes/target.ts";
import type { Policy } from "../../policy/parse.ts";
import { BuildFailure } from "../../workspace/environment/build.ts";
import type { Attempt, BuildRun, Waiting } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { type JobRequest, totalGpus } from "../request.ts";
import { judge } from "./admission.ts";
import { withClaim } from "./claim.ts";
import { EnvironmentSearch } from "./environment.ts";
import { type Answer, askNodes, combinedRefusal } from "./placement.ts";
import { EarlyPreparations } from "./prepare.ts";
import { forRentingJob } from "./renting.ts";
import { startOn, type StartOptions } from "./start.ts";

/** Why an attempt has not started. */
export interface Blocked extends Pick<Waiting, "wantsRental" | "rentalFault"> {
  error: BrokerError;
  /** Waiting cannot help. */
  isFinal: boolean;
  wants: string[];
  /** It waits for files or an environment and not for a GPU, whether or not it may queue. */
  awaits?: string;
  /** The build that it waits for, or that has failed. */
  build?: BuildRun;
  /** The other runs of its sweep need not wait with it. */
  isAlone?: boolean;
  /** It waits for other jobs. */
  parks?: boolean;
  /** Some node has not answered yet, and may still take it. */
  isUndecided?: boolean;
}

export interface DispatchOptions extends Omit<StartOptions, "preparation"> {
  /** The caller has the attempt's claim. */
  isClaimed?: boolean;
  surveys?: SurveyCache;
  /** GPUs that other runs of the same pass are about to take, by the `seq` of each run. */
  promised?: Map<number, string[]>;
  /** Called when the attempt has chosen its GPUs, before its host is prepared. */
  onChosen?(): void;
}

/** Faults of the job itself, as opposed to those of a host, which may be repaired. */
export const OF_THE_JOB = [
  "GUARD_VIOLATION",
  "INVALID_ARGUMENT",
  "POLICY_DENIED",
  "INSUFFICIENT_VRAM",
  "PYTHON_UNAVAILABLE",
  "PYTHON_MODULE_MISSING",
  "ENVIRONMENT_FAILED",
  "DRIVER_LIBRARY_MISMATCH",
  "JOB_NOT_FOUND",
  "DEPENDENCY_FAILED",
];
/** How long a slow node is waited for before the next kind of node is tried. It is asked again afterwards. */
const QUEUE_PATIENCE_MS = 1000;
const LAUNCH_PATIENCE_MS = 4000;
/** How long nothing is rented for a job while a node of our own has yet to answer. */
const RENT_PATIENCE_MS = 30_000;

/** The node's answer, unless a rule keeps the attempt off that node. */
async function underRules(
  { db, rules }: JobContext,
  policy: Policy,
  attempt: Attempt,
  answer: Answer,
): Promise<Answer> {
  if (answer.suitable.length === 0) return answer;
  const { node } = answer;
  const verdict = await judge(db, rules.onNode, {
    policy,
    owner: attempt.owner,
    gpuCount: totalGpus(attempt.request),
    attempt,
    node,
  });
  if (verdict.kind === "admit") return answer;
  return { node, refusal: verdict.error, suitable: (verdict.kind === "wait" && verdict.wants) || [] };
}

/** After an interruption, the node where that happened comes last among its kind. */
function inOrderOfTrying(nodes: Node[], { restart }: JobRequest): Node[][] {
  const isSuspect = ({ id }: Node): boolean => restart?.suspectGpus !== undefined && restart.from === id;
  return tiersOf(nodes).flatMap((tier) => [tier.filter((node) => !isSuspect(node)), tier.filter(isSuspect)]);
}

/** Why a node with GPUs for the attempt could not start it. */
interface NodeFault {
  node: Node;
  error: BrokerError;
}

export interface Search {
  nodes: Node[];
  needs: Needs;
  /** What earlier jobs are waiting for. */
  taken: Set<string>;
  /** The nodes that have been tried already. */
  passedOver: NodeFault[];
}

/** Starts the attempt on the first node that has free GPUs and its environment. Failing that, has the environment built. */
export async function tryOffers(
  context: JobContext,
  policy: Policy,
  attempt: Attempt,
  search: Search,
  options: DispatchOptions,
): Promise<Blocked | "done" | "again"> {
  const [environments, early] = [new EnvironmentSearch(context, policy, attempt), new EarlyPreparations()];
  try {
    if (options.isClaimed && !options.follows) await early.begin(context, policy, attempt, search.nodes, environments);
    return await takeOffers(context, policy, attempt, { ...search, environments, early }, options);
  } finally {
    early.giveUp();
  }
}

async function takeOffers(
  context: JobContext,
  policy: Policy,
  attempt: Attempt,
  { nodes, needs, taken, passedOver, environments, early }: Search & {
    environments: EnvironmentSearch;
    early: EarlyPreparations;
  },
  options: DispatchOptions,
): Promise<Blocked | "done" | "again"> {
  const { request } = attempt;
  const claiming = <T>(work: () => Promise<T>): Promise<T | null> =>
    options.isClaimed ? work() : withClaim(context.db, attempt.id, work);
  const surveys = options.surveys ?? new SurveyCache(policy.settings);
  const [faults, refusals] = [[...passedOver], [] as BrokerError[]];
  let mayGetOurs = false;
  // The GPUs that it waits for, on nodes with its environment and on nodes without.
  const [wants, wantsAfterBuild]: string[][] = [[], []];
  const patienceMs = options.isClaimed ? LAUNCH_PATIENCE_MS : QUEUE_PATIENCE_MS;
  const asking = { spokenFor: taken, surveys, askedAt: attempt.createdAt, endingRun: options.follows?.id };
  let isUndecided = false;
  for (const tier of inOrderOfTrying(nodes, request)) {
    // A free host of our own is worth a build, even if a rental or a cluster has the environment.
    if (environments.isLackedByFreeNode) break;
    for await (const answer of askNodes(tier, needs, asking, patienceMs)) {
      const admitted = await underRules(context, policy, attempt, answer);
      const offer = request.rent ? await forRentingJob(context.db, policy, attempt, admitted) : admitted;
      const { refusal } = offer;
      mayGetOurs ||= offer.node.target.kind !== "rental" && Boolean(admitted.refusal?.body.retryable);
      isUndecided ||= offer.isSlow ?? false;
      const isWorthWaitingFor = request.queue && offer.suitable.length > 0 && !offer.isSlow;
      const environment = !refusal || isWorthWaitingFor
        ? await environments.look(offer.node, { isFree: !refusal })
        : null;
      if (environment instanceof BrokerError) {
        faults.push({ node: offer.node, error: environment });
        continue;
      }
      if (offer.refusal) {
        refusals.push(offer.refusal);
        (environment === "lacking" ? wantsAfterBuild : wants).push(...offer.suitable);
        continue;
      }
      if (environment === "lacking") continue;
      // A share leaves its GPU open to the next job, which must see it there first.
      const chosen = offer.candidates.slice(0, needs.shareVramGb ? 0 : request.gpuCount).map(({ uuid }) => uuid);
      if (chosen.length) {
        options.promised?.set(attempt.seq, chosen);
        options.onChosen?.();
      }
      const result = await claiming(() =>
        startOn(context, policy, attempt, { ...offer, environment, needs }, {
          ...options,
          preparation: early.of(offer.node),
        })
      ).finally(() => {
        surveys.forget(offer.node.target);
        options.promised?.delete(attempt.seq);
      }) ?? "done";
      if (typeof result === "string") return result;
      if (result.code === "GUARD_VIOLATION") throw result;
      faults.push({ node: offer.node, error: result });
    }
  }
  const build = environments.isWorthBuilding
    ? await claiming(() => environments.build({ isLaunch: Boolean(options.isClaimed) })) ?? "done"
    : null;
  if (typeof build === "string") return build;
  if (build && "error" in build) {
    const others = nodes.filter(({ id }) => id !== build.node.id);
    return await tryOffers(
      context,
      policy,
      attempt,
      { nodes: others, needs, taken, passedOver: [...passedOver, build] },
      options,
    );
  }
  // A build on a busy node brings no GPU.
  const isDecided = !isUndecided || Date.now() - attempt.createdAt > RENT_PATIENCE_MS;
  const wantsRental = (request.rent && isDecided && !environments.isLackedByFreeNode) || undefined;
  if (!build) {
    const allWants = [...new Set([...wants, ...wantsAfterBuild])];
    const fault = request.rent &&
      faults.find(({ node, error }) => node.target.kind === "rental" && OF_THE_JOB.includes(error.code));
    // Another rental would be paid for, and meet the same fault.
    if (fault && !mayGetOurs && allWants.length === 0) return blockedBy(request, [fault.error], []);
    const rentalFault = fault && { node: fault.node.id, error: fault.error.body };
    const errors = [...faults.map(({ error }) => error), ...refusals];
    return { ...blockedBy(request, errors, allWants), isUndecided, wantsRental, rentalFault };
  }
  const error = noFreeGpu(`The job waits for ${build.text}.`);
  return { error, isFinal: false, wants: [...new Set(wants)], awaits: build.text, build: build.run, wantsRental };
}

function blockedBy({ queue, queuesAfterBuild }: JobRequest, refusals: BrokerError[], wants: string[]): Blocked {
  const error = combinedRefusal(refusals);
  const isFinal = refusals.length > 0 && refusals.every(({ code }) => OF_THE_JOB.includes(code));
  const failed = refusals.find((refusal) => refusal instanceof BuildFailure);
  if (!failed) return { error, isFinal, wants };
  const build = { target: failed.node.target, runId: failed.runId };
  // Only a job that asked to queue waits, after a failed build, for hosts that are down.
  const isOver = (!queue || queuesAfterBuild) && error.code !== "NO_FREE_GPU";
  return isOver ? { error: failed, isFinal: true, wants, build } : { error, isFinal, wants, build };
}
