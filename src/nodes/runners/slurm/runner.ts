import { sum } from "../../../base/collections.ts";
import { plural, shorten } from "../../../base/text.ts";
import { BrokerError, invalidArgument, orError } from "../../../errors/error.ts";
import type { Settings, SlurmSettings } from "../../../policy/schema.ts";
import type { Link } from "../../channel/link.ts";
import { fail, type Finding, pass, skip } from "../../finding.ts";
import { type Needs, type NodeOffer, noFreeGpu } from "../offer.ts";
import type { RunSpec, RunState } from "../run.ts";
import { RunFiles } from "../run_files.ts";
import type { Capacity, ClusterView, OfferOptions, Runner } from "../runner.ts";
import { readArguments, type SbatchArguments } from "./arguments.ts";
import { chooseGpus, nameOf, sizesOf } from "./gpu_types.ts";
import { type Partition, partitionOf } from "./partition.ts";
import { type Cluster, resourceOptions, withBatch } from "./submission.ts";
import { translated } from "./verdict.ts";

const FILES_EVERY_MS = 1000;
/** How old sinfo's answer may be when it is shown, and when it only says what kinds of GPU there are. */
const SHOWN_AGE_SEC = 30;
const KINDS_AGE_SEC = 300;
/** NFS may hide a folder for a minute. */
const OUT_OF_SIGHT_MS = 70_000;
/** The host keeps a longer pause of its own before it calls sbatch again. */
const AT_LIMIT_MS = 5000;
const UNKNOWN_PARTITION: Partition = { groups: [], maxMinutes: Infinity };

/** What this process has seen of a cluster lately. */
interface Memory {
  /** The cluster has refused a job for its own limit on how many there may be. */
  atLimit?: { until: number; error: BrokerError };
  /** By run id, since when its folder has been missing. */
  missingSince: Map<string, number>;
}

const memories = new WeakMap<Link, Memory>();

type Wishes = NonNullable<RunSpec["gpu_wishes"]>;

function wishesOf({ minVramGb, aboveVramGb }: Partial<Needs>, { allowed_gpu_names: names }: Settings): Wishes {
  return { minVramGb: minVramGb ?? 0, aboveVramGb: aboveVramGb ?? 0, names };
}

/** Runs through sbatch on a login host. Slurm owns the GPUs, so no lease is taken. */
export class SlurmRunner extends RunFiles implements Runner {
  readonly capabilities = {
    seesGpus: false,
    pinGpu: false,
    reserve: false,
    processes: false,
    limitsTime: true,
    queues: true,
    handsOnGpus: false,
    reportsEnds: false,
  };
  readonly runLimit: NonNullable<Runner["runLimit"]>;
  readonly modules: string[];
  readonly #memory: Memory;

  constructor(private readonly nodeId: string, private readonly settings: SlurmSettings, link: Link) {
    super(link);
    // A project with a higher limit must not wait behind one that is at its own.
    const count = settings.max_submitted;
    this.runLimit = { count, key: "max_submitted", place: `one of ${count} places on ${nodeId}` };
    this.modules = settings.modules;
    this.#memory = memories.get(link) ?? { missingSince: new Map() };
    memories.set(link, this.#memory);
  }

  get #named(): SbatchArguments {
    return readArguments(this.settings);
  }

  async #types(): Promise<ClusterView["types"]> {
    const { groups } = await partitionOf(this.link, this.#named, SHOWN_AGE_SEC);
    const sizeOf = (group: Partition["groups"][number]): number | null => {
      const sizes = sizesOf(group, this.settings.gpu_vram_gb ?? {});
      return sizes.length === 1 ? sizes[0] : null;
    };
    return [...Map.groupBy(groups, (group) => `${nameOf(group)} ${sizeOf(group)}`).values()].map((alike) => ({
      name: nameOf(alike[0]),
      vram_gb: sizeOf(alike[0]),
      gpu_count: sum(alike.map(({ count }) => count)),
      gpus_free: sum(alike.map(({ free }) => free)),
    }));
  }

  async capacity(): Promise<Capacity> {
    const types = await this.#types();
    return {
      gpuCount: sum(types.map(({ gpu_count }) => gpu_count)),
      gpusFree: sum(types.map(({ gpus_free }) => gpus_free)),
      model: [...new Set(types.map(({ name }) => name))].join(", ") || "unknown",
      vramGb: Math.max(0, ...types.map(({ vram_gb }) => vram_gb ?? 0)),
      utilization: null,
      loadAvg: null,
      warnings: [],
    };
  }

  async clusterView(): Promise<ClusterView> {
    const { partition, clusters } = this.#named;
    const pending = this.link.request("count_pending", { partition, clusters, max_age_sec: SHOWN_AGE_SEC });
    const [types, pending_jobs] = await Promise.all([this.#types(), pending]);
    return { partition: partition ?? null, types, pending_jobs };
  }

  /** sinfo is asked only where its answer can change the request. */
  async #clusterFor(gpuCount: number, wishes: Wishes, { isPooled }: { isPooled: boolean }): Promise<Cluster> {
    const named = this.#named;
    const isChoosy = gpuCount > 0 && Boolean(wishes.minVramGb || wishes.aboveVramGb || wishes.names.length);
    const { groups, maxMinutes } = isChoosy || isPooled
      ? await partitionOf(this.link, named, KINDS_AGE_SEC)
      : UNKNOWN_PARTITION;
    const ofPolicy = { sizes: this.settings.gpu_vram_gb ?? {}, type: named.gpus?.type, gpuCount };
    const choice = gpuCount > 0
      ? chooseGpus(this.nodeId, groups, { ...wishes, ...ofPolicy })
      : { exclude: [], isUnsure: false, count: 0 };
    if (choice instanceof BrokerError) throw choice;
    return { named, choice, maxMinutes, maxSubmitted: this.settings.max_submitted };
  }

  /** Slurm has a queue of its own, so the only thing to wait for here is a place under the limits on our jobs. */
  async offer(needs: Needs, { spokenFor, surveys }: OfferOptions): Promise<NodeOffer> {
    if (needs.shareVramGb) {
      const message = `${this.nodeId} cannot share a GPU, because Slurm gives each job whole ones.`;
      return {
        refusal: invalidArgument(message, "Leave share_vram_gb out, or use a plain host or a rental."),
        suitable: [],
      };
    }
    const cluster = await orError(
      this.#clusterFor(needs.gpuCount, wishesOf(needs, surveys.settings), { isPooled: false }),
    );
    if (cluster instanceof BrokerError) return { refusal: cluster, suitable: [] };
    const [{ atLimit }, suitable] = [this.#memory, [this.runLimit.place]];
    if (atLimit && Date.now() < atLimit.until) return { refusal: atLimit.error, suitable };
    return spokenFor.has(this.runLimit.place) ? this.offerMeanwhile() : { suitable, candidates: [] };
  }

  offerMeanwhile(): NodeOffer {
    return { suitable: [this.runLimit.place], refusal: noFreeGpu(`Earlier jobs are waiting for ${this.nodeId}.`) };
  }

  checks(settings: Settings): Record<string, () => Promise<Finding>> {
    return {
      slurm: async () => {
        const { gpuCount, gpusFree, model } = await this.capacity();
        if (gpuCount > 0) return pass(`${plural(gpuCount, "GPU")} (${model}), ${gpusFree} free`);
        if (this.#named.takesWholeNodes) {
          return skip("the cluster does not count its GPUs, so jobs take whole machines");
        }
        return fail(
          'sinfo shows no GPU. Check the policy\'s partition. If the centre has no GRES, add "--gres=none" to sbatch_args.',
        );
      },
      submission: async () => {
        const { named, choice } = await this.#clusterFor(1, wishesOf({}, settings), { isPooled: false });
        const time = settings.max_job_sec ? Math.ceil(settings.max_job_sec / 60) : named.time;
        const options = [...resourceOptions({ gpu_count: 1 }, named, choice), ...time ? [`--time=${time}`] : []];
        const request = shorten(`sbatch ${options.join(" ")}`, 400);
        const said = await orError(this.link.request("test_submission", { options }));
        if (said instanceof BrokerError) throw BrokerError.from(said.body, `\`${request}\` is refused. `);
        return pass(
          `\`${request}\` is accepted${/ to start at \S+/.exec(said)?.[0].replace(" to", ", and would") ?? ""}`,
        );
      },
    };
  }

  async start(spec: RunSpec, secrets: Record<string, string>): Promise<RunState> {
    const wishes = spec.gpu_wishes ?? { minVramGb: 0, aboveVramGb: 0, names: [] };
    const cluster = await orError(this.#clusterFor(spec.gpu_count, wishes, { isPooled: spec.series !== undefined }));
    if (cluster instanceof BrokerError) return { id: spec.id, state: "refused", error: cluster.body };
    const args = { spec: withBatch({ ...spec, slurm: this.settings }, cluster), secrets };
    const state = await (await this.link.channel()).request("slurm_start", args);
    if (state.state === "refused" && state.error.code === "NO_FREE_GPU") {
      this.#memory.atLimit = {
        until: Date.now() + AT_LIMIT_MS,
        error: BrokerError.from(state.error, `${this.nodeId}: `),
      };
    }
    return this.#translate(state);
  }

  async inspect(ids: string[]): Promise<RunState[]> {
    const states = await this.link.request("slurm_inspect", { ids, clusters: this.#named.clusters });
    return states.map((state) => this.#translate(state));
  }

  async reportOrForbid(id: string): Promise<RunState> {
    return this.#translate(await this.link.request("slurm_report_or_forbid", { id, clusters: this.#named.clusters }));
  }

  stop(id: string, graceSec: number, { hasStarted = false } = {}): Promise<void> {
    const { clusters } = this.#named;
    return this.link.request("slurm_stop", { id, grace_sec: graceSec, has_started: hasStarted, clusters });
  }

  /** Nothing can push from a compute node, so the hint is just that it is time to read the runs' files again. */
  async *changes(signal: AbortSignal): AsyncIterable<void> {
    while (!signal.aborted) yield await this.link.events.wait(FILES_EVERY_MS, signal);
  }

  #translate(state: RunState): RunState {
    const { missingSince } = this.#memory;
    if (state.state === "unknown") {
      const since = missingSince.get(state.id) ?? Date.now();
      missingSince.set(state.id, since);
      return { ...state, may_reappear: Date.now() - since < OUT_OF_SIGHT_MS };
    }
    missingSince.delete(state.id);
    // Slurm may suspend or requeue a job, so no time is known by which it must be over.
    if (state.state === "alive") return { ...state, deadline: null };
    return state.state === "over" ? { ...state, outcome: translated(state.outcome, state.started !== null) } : state;
  }
}
