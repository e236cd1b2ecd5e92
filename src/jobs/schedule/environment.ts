import { Memo } from "../../base/collections.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import type { Built, EnvironmentState } from "../../nodes/channel/replies/environment.ts";
import type { Node } from "../../nodes/node.ts";
import type { Policy } from "../../policy/parse.ts";
import { NodeEnvironment } from "../../workspace/environment/build.ts";
import type { Attempt, BuildRun } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { environmentNeedOf } from "../request.ts";
import { showProgress } from "./progress.ts";

export const QUEUE_TASK = "queue";
/** A build from cached packages is often done by then, and the launch can start its job without the keeper. */
const QUICK_BUILD_SEC = 3;

export interface AwaitedBuild {
  run: BuildRun;
  text: string;
}

export interface CannotBuild {
  node: Node;
  error: BrokerError;
}

/** Sorts the nodes that could run an attempt by whether they have its environment, and has one of the others build it. */
export class EnvironmentSearch {
  readonly #lacking: { environment: NodeEnvironment; state: EnvironmentState; isFree: boolean }[] = [];
  readonly #states = new Memo<[NodeEnvironment | null, EnvironmentState | BrokerError | null]>();
  #isOnBusyNode = false;

  constructor(
    private readonly context: JobContext,
    private readonly policy: Policy,
    private readonly attempt: Attempt,
  ) {}

  /** Some node could run the attempt at once if it had the environment. */
  get isLackedByFreeNode(): boolean {
    return this.#lacking.some(({ isFree }) => isFree);
  }

  /** Each node is asked once. */
  #stateOn(node: Node): Promise<[NodeEnvironment | null, EnvironmentState | BrokerError | null]> {
    return this.#states.get(node.id, async () => {
      const need = environmentNeedOf(this.attempt.request);
      const environment = await NodeEnvironment.of(this.context, this.policy, node, need);
      return [environment, environment && await orError(environment.state())];
    });
  }

  /** Null if the node needs none. Rejects in all the cases in which `look` gives no environment. */
  async readyOn(node: Node): Promise<Built | null> {
    const [, state] = await this.#stateOn(node);
    if (state instanceof BrokerError || (state && state.state !== "ready")) throw new Error(`${node.id} is not ready`);
    return state;
  }

  /** Null if the node needs none, and "lacking" if it has yet to build it. The error is that of a failed build. */
  async look(node: Node, { isFree }: { isFree: boolean }): Promise<Built | null | "lacking" | BrokerError> {
    const { request } = this.attempt;
    const [environment, state] = await this.#stateOn(node);
    if (state instanceof BrokerError) return state;
    if (!environment || !state || state.state === "ready") {
      this.#isOnBusyNode ||= !isFree;
      return state as Built | null;
    }
    const failure = state.state === "absent" && environment.failureSince(state, request.preparedAt);
    if (failure) return failure;
    this.#lacking.push({ environment, state, isFree });
    return "lacking";
  }

  /** A busy node builds only if no node has the environment, so that it is there when a GPU comes free. */
  get isWorthBuilding(): boolean {
    return this.isLackedByFreeNode || (this.#lacking.length > 0 && !this.#isOnBusyNode);
  }

  /** Joins a build, or starts one. "again" if the environment is ready after all. */
  async build({ isLaunch }: { isLaunch: boolean }): Promise<AwaitedBuild | CannotBuild | "again"> {
    const { context, attempt } = this;
    const choices = this.#lacking.filter(({ isFree }) => isFree || !this.isLackedByFreeNode);
    const { environment } = choices.find(({ state }) => state.state === "building") ?? choices[0];
    const report = (text: string): void => showProgress(context.db, attempt, text);
    const state = await orError(environment.start(attempt.request.preparedAt, report));
    if (state instanceof BrokerError) return { node: environment.node, error: state };
    if (state.state === "ready") return "again";
    if (isLaunch && state.age_sec < QUICK_BUILD_SEC) {
      const after = await orError(environment.awaitBuild(QUICK_BUILD_SEC - state.age_sec));
      if (after instanceof BrokerError || after.state !== "building") return "again";
    }
    context.tasks.offer(`environment ${environment.node.id} ${environment.key}`, { everyMs: 0 }, async () => {
      const now = await orError(environment.awaitBuild());
      if (!(now instanceof BrokerError) && now.state !== "building") context.tasks.hasten(QUEUE_TASK);
    });
    return { run: { target: environment.node.target, runId: state.run_id }, text: environment.progressText(state) };
  }
}
