import { orError } from "../../errors/error.ts";
import type { Built } from "../../nodes/channel/replies/environment.ts";
import type { Node } from "../../nodes/node.ts";
import type { Policy } from "../../policy/parse.ts";
import { isInside } from "../../policy/place.ts";
import { scanAhead, scanScript } from "../../workspace/scan.ts";
import { hasRecentLayout } from "../../workspace/snapshot/layout.ts";
import { type StagedProject, stageProject, uploadText } from "../../workspace/stage.ts";
import type { Attempt } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import type { CarriedFiles } from "./carried.ts";
import type { EnvironmentSearch } from "./environment.ts";
import { showProgress } from "./progress.ts";

/** After this long, what a node has said of its GPUs or its files may no longer hold. */
export const QUICK_STAGING_MS = 1000;
const MAX_EARLY_NODES = 4;

interface Wishes {
  environment: Built | null | Promise<Built | null>;
  carried: CarriedFiles;
}

/** Makes a node ready for an attempt. It begins at once, but sends nothing large until `finish` is called. */
export class Preparation {
  readonly beganAt = Date.now();
  readonly #goAhead = Promise.withResolvers<void>();
  readonly #staged: Promise<StagedProject>;
  #progress: string;

  constructor(
    private readonly context: JobContext,
    private readonly policy: Policy,
    private readonly attempt: Attempt,
    private readonly node: Node,
    wishes: Wishes,
  ) {
    this.#progress = `preparation of ${node.id}`;
    this.#staged = this.#stage(wishes);
    // An error matters only to the caller of `finish`.
    for (const promise of [this.#staged, this.#goAhead.promise]) promise.catch(() => {});
  }

  /** For the chosen node. While it uploads, the job keeps its place in line for just the GPUs in `wants`. */
  async finish(wants: string[]): Promise<StagedProject> {
    this.#goAhead.resolve();
    const reporter = setInterval(() => showProgress(this.context.db, this.attempt, this.#progress, wants), 500);
    return await this.#staged.finally(() => clearInterval(reporter));
  }

  /** Does nothing after `finish`. */
  giveUp(): void {
    this.#goAhead.reject(new Error(`${this.node.id} was not chosen`));
  }

  async #stage({ environment, carried }: Wishes): Promise<StagedProject> {
    const { context, policy, attempt, node } = this;
    const { snapshotId, inputs, entry } = attempt.request;
    const jobs = [...carried.inputs, ...(carried.earlier ? [carried.earlier] : [])].filter(({ outputDir }) =>
      isInside(outputDir)
    );
    const outdated = jobs.flatMap(({ outputDir, leftRuns }) =>
      leftRuns.filter((run) => run.node === node.id).map(({ runId }) => ({ path: outputDir, id: runId }))
    );
    const isScript = !entry.isCommand && !entry.shell;
    const [staged] = await Promise.all([
      stageProject(context, node, {
        policy,
        snapshotId,
        jobId: attempt.jobId,
        environment,
        goAhead: this.#goAhead.promise,
        inputs: [...inputs, ...jobs.map(({ outputDir }) => outputDir)],
        pathInputs: inputs,
        outdated,
        // Offered again after a retry, and each day, which keeps the host from pruning it.
        sweepKey: attempt.sweepId && `${attempt.sweepId} ${attempt.request.preparedAt} ${new Date().getUTCDate()}`,
        onProgress: (what, done, total) => this.#progress = uploadText(node, what, done, total),
      }),
      isScript && orError(scanAhead(context, node, snapshotId, entry.file)),
    ]);
    if (isScript) await scanScript(context, node, { policy, snapshotId, staged, script: entry.file });
    return staged;
  }
}

/** Prepares the likely nodes of a launch while they are still being asked for GPUs, which saves a round trip. */
export class EarlyPreparations {
  readonly #byNode = new Map<string, Preparation>();

  /** Only nodes that have lately run the project are likely, and only a job without other jobs' files is simple enough. */
  async begin(
    context: JobContext,
    policy: Policy,
    attempt: Attempt,
    nodes: Node[],
    environments: EnvironmentSearch,
  ): Promise<void> {
    if (attempt.number > 1 || attempt.request.inputJobs?.length) return;
    for (const node of nodes) {
      if (this.#byNode.size >= MAX_EARLY_NODES || node.target.notReady || !await hasRecentLayout(node.link)) continue;
      const wishes = { environment: environments.readyOn(node), carried: { inputs: [], earlier: null } };
      wishes.environment.catch(() => {});
      this.#byNode.set(node.id, new Preparation(context, policy, attempt, node, wishes));
    }
  }

  /** Undefined if there is none, or it is too old to trust. */
  of(node: Node): Preparation | undefined {
    const preparation = this.#byNode.get(node.id);
    if (preparation && Date.now() - preparation.beganAt < QUICK_STAGING_MS) return preparation;
    // It may hold a turn on the node, which the next preparation needs.
    preparation?.giveUp();
    return undefined;
  }

  giveUp(): void {
    for (const preparation of this.#byNode.values()) preparation.giveUp();
  }
}
