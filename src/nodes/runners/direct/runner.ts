import { mean } from "../../../base/collections.ts";
import { plural } from "../../../base/text.ts";
import { BrokerError, invalidArgument, orError } from "../../../errors/error.ts";
import type { Settings } from "../../../policy/schema.ts";
import type { EndQuery } from "../../channel/replies/end.ts";
import type { Connection } from "../../connection.ts";
import { fail, type Finding, pass } from "../../finding.ts";
import {
  type GpuStatus,
  gpusWithout,
  isAllowed,
  type NodeSurvey,
  nominalGb,
  surveyNode,
} from "../../gpus/availability.ts";
import { isSlow } from "../../gpus/reader.ts";
import { hiddenBy } from "../../gpus/visible.ts";
import type { Target } from "../../target.ts";
import { type Needs, type NodeOffer, noFreeGpu } from "../offer.ts";
import type { RunSpec, RunState } from "../run.ts";
import { RunFiles } from "../run_files.ts";
import type { Capacity, FilePart, FileRange, OfferOptions, Runner } from "../runner.ts";
import { anyGpuOf, fits, gpuOffer, isOpenTo } from "./gpu_offer.ts";

function oneMachine(nodeId: string): BrokerError {
  return invalidArgument(
    `${nodeId} is one machine. A job across machines needs Slurm, which gives it all of them at once or none.`,
    "Leave node_count out and raise gpu_count, or use a [slurm] cluster of the policy.",
  );
}

/** Runs on a host whose helper takes the GPUs and forks the supervisor itself. */
export class DirectRunner extends RunFiles implements Runner {
  readonly capabilities = {
    seesGpus: true,
    pinGpu: true,
    reserve: true,
    processes: true,
    limitsTime: false,
    queues: false,
    handsOnGpus: true,
    reportsEnds: true,
  };

  constructor(private readonly target: Target, private readonly connection: Connection) {
    super(connection.link);
  }

  async capacity(settings: Settings, age: "recent" | "fresh"): Promise<Capacity> {
    const { reading, gpus: all } = await this.#survey(settings, age);
    const gpus = all.filter(({ allowed }) => allowed);
    const [largest] = gpus.toSorted((a, b) => (b.total ?? 0) - (a.total ?? 0));
    return {
      gpuCount: gpus.length,
      gpusFree: gpus.filter(({ availability }) => availability === "available").length,
      model: largest?.name ?? "unknown",
      vramGb: nominalGb(largest?.total ?? 0),
      utilization: mean(gpus.map(({ utilization }) => utilization)),
      loadAvg: reading.loadAvg,
      warnings: [...reading.warnings, ...notesOnHidden(all)],
    };
  }

  /** Accepts on a recent reading, and refuses only on a fresh one. */
  async offer(needs: Needs, { spokenFor, surveys, askedAt = Date.now(), endingRun }: OfferOptions): Promise<NodeOffer> {
    if (needs.nodeCount) return { refusal: oneMachine(this.target.id), suitable: [] };
    if (needs.gpuCount === 0) return await this.#coreOffer(spokenFor);
    if (endingRun) return await this.#offerAfter(endingRun, needs, { spokenFor, surveys });
    for (const age of ["recent", "fresh"] as const) {
      const survey = await surveys.survey(this.target, this.connection, age);
      if (survey instanceof BrokerError) return { refusal: survey, suitable: [] };
      const offer = gpuOffer(this.target, survey.gpus, needs, surveys.settings, spokenFor);
      // No reading can free a GPU that is leased or promised.
      const open = survey.gpus.filter((gpu) => isOpenTo(gpu, needs) && !spokenFor.has(gpu.uuid));
      const isHopeless = offer.suitable.length > 0 && open.length < needs.gpuCount;
      if (isHopeless) this.connection.gpus.keepRecent();
      // A slow nvidia-smi never answers within one try, so its reading may be from an earlier try for the same run.
      const since = isSlow(survey.reading)
        ? Math.min(surveys.since, performance.now() - (Date.now() - askedAt))
        : surveys.since;
      if (!offer.refusal || isHopeless || survey.reading.beganAt >= since) return offer;
    }
    throw new Error("a fresh reading is older than the cache that asked for it");
  }

  offerMeanwhile(needs: Needs, settings: Settings): NodeOffer {
    const { last, silence } = this.connection.gpus;
    const refusal = noFreeGpu(silence?.message ?? `${this.target.id} is still being asked.`);
    if (needs.gpuCount === 0) return { refusal, suitable: [this.#cores] };
    if (!last) return { refusal, suitable: [anyGpuOf(this.target)] };
    const fitting = last.gpus.filter((gpu) =>
      isAllowed(gpu, this.target, settings) && !hiddenBy(gpu, last, this.target) && fits(gpu, needs)
    );
    return { refusal, suitable: fitting.length < needs.gpuCount ? [] : fitting.map(({ uuid }) => uuid) };
  }

  checks(settings: Settings): Record<string, () => Promise<Finding>> {
    return { nvidia_smi: async () => judgeGpus(await this.#survey(settings, "fresh")) };
  }

  async start(spec: RunSpec, secrets: Record<string, string>, end?: EndQuery): Promise<RunState> {
    const channel = await this.link.channel();
    if (end) this.connection.ends.ask(channel, spec.id, end);
    // Never sent twice: a refusal of the second request would say nothing about a first that is still on its way.
    return await channel.request("start", { spec, secrets });
  }

  async inspect(ids: string[]): Promise<RunState[]> {
    const reported = ids.flatMap((id) => this.connection.ends.get(id)?.state ?? []);
    return reported.length === ids.length ? reported : await this.link.request("inspect", { ids });
  }

  override async readFile(id: string, file: string, range: FileRange): Promise<FilePart> {
    const whole = this.connection.ends.get(id)?.files.get(file);
    if (!whole) return await super.readFile(id, file, range);
    return { bytes: whole.subarray(range.offset, range.offset + range.length), size: whole.length };
  }

  reportOrForbid(id: string): Promise<RunState> {
    return this.link.request("report_or_forbid", { id });
  }

  stop(id: string, graceSec: number): Promise<void> {
    return this.link.request("stop", { id, grace_sec: graceSec });
  }

  async *changes(signal: AbortSignal): AsyncIterable<void> {
    for (let seen = 0; !signal.aborted;) {
      if (this.link.events.count === seen) await this.link.events.wait(Infinity, signal);
      seen = this.link.events.count;
      yield;
    }
  }

  async #offerAfter(runId: string, needs: Needs, { spokenFor, surveys }: OfferOptions): Promise<NodeOffer> {
    const now = await surveys.survey(this.target, this.connection, "fresh");
    if (now instanceof BrokerError) return { refusal: now, suitable: [] };
    const gpus = await gpusWithout(runId, this.link, surveys.settings, now);
    const others = now.gpus.filter(({ holder }) => holder?.run_id !== runId).map(({ uuid }) => uuid);
    return gpuOffer(this.target, gpus, needs, surveys.settings, new Set([...spokenFor, ...others]));
  }

  /** What a job without a GPU waits for here. */
  get #cores(): string {
    return `cores of ${this.target.id}`;
  }

  /** A job without a GPU takes one of the host's cores, and needs no nvidia-smi. */
  async #coreOffer(spokenFor: Set<string>): Promise<NodeOffer> {
    const cores = await orError(this.link.request("count_cores", {}));
    if (cores instanceof BrokerError) return { refusal: cores, suitable: [] };
    const suitable = [this.#cores];
    if (cores.free > 0 && !spokenFor.has(this.#cores)) return { suitable, candidates: [] };
    const all = plural(cores.total, "core");
    const message = `${this.target.id} runs one CPU job on each of its ${all}, and none is free for this one.`;
    return { suitable, refusal: noFreeGpu(message) };
  }

  async #survey(settings: Settings, age: "recent" | "fresh"): Promise<NodeSurvey> {
    const askedAt = performance.now();
    return surveyNode({ target: this.target, link: this.link }, settings, await this.connection.gpus[age](), askedAt);
  }
}

function notesOnHidden(gpus: GpuStatus[]): string[] {
  const hidden = gpus.filter((gpu) => gpu.hiddenBy);
  return hidden.length ? [`${hidden[0].hiddenBy} leaves out GPU ${hidden.map(({ index }) => index).join(", ")}`] : [];
}

function judgeGpus({ reading, gpus }: NodeSurvey): Finding {
  const usable = gpus.filter(({ allowed, availability }) => allowed && availability !== "unknown_unavailable");
  const found = [
    `${plural(gpus.length, "GPU")} (${[...new Set(gpus.map(({ name }) => name))].join(", ")})`,
    ...reading.warnings,
    ...notesOnHidden(gpus),
  ].join("; ");
  if (usable.length) return pass(`${found}; ${usable.length} usable`, { gpu_count: gpus.length });
  const limits = gpus.every((gpu) => gpu.hiddenBy) ? "CUDA_VISIBLE_DEVICES" : "allowed_gpu_names and gpu_indices";
  return fail(`${found}, but none is usable: ${gpus.find(({ allowed }) => allowed)?.why ?? `see ${limits}`}.`);
}
