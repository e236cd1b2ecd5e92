import { cleanLog, shorten } from "../../base/text.ts";
import { diagnose } from "../../errors/diagnose.ts";
import { BrokerError } from "../../errors/error.ts";
import type { Link } from "../channel/link.ts";
import type { RawReading, SmiOutput } from "../channel/replies/host.ts";
import {
  deadGpu,
  type Gpu,
  type GpuProcess,
  gpuQuery,
  OPTIONAL_FIELDS,
  parseGpus,
  parseProcesses,
  PROCESS_QUERY,
} from "./parse.ts";

export interface Reading {
  /** `performance.now()` times. */
  beganAt: number;
  finishedAt: number;
  gpus: Gpu[];
  /** By GPU uuid. A GPU that is missing here has an unknown list. */
  processes: Map<string, GpuProcess[]>;
  loadAvg: number;
  /** The login's CUDA_VISIBLE_DEVICES. */
  visibleDevices: string | null;
  warnings: string[];
  /** The leases just after it. Absent unless the GPUs are those of the reading before. */
  holders?: RawReading["holders"];
}

/** Without persistence mode, nvidia-smi can take half a minute on a healthy host. */
const TIMEOUT_SEC = 60;
const MAX_GPUS = 32;
const RECENT_MS = 2000;
const SLOW_MS = 400;

export function isSlow({ beganAt, finishedAt }: Reading): boolean {
  return finishedAt - beganAt > SLOW_MS;
}

/** nvidia-smi used up all its time. */
class Hung extends BrokerError {}

/** Reads one host's GPUs, one probe at a time, and remembers the last reading. */
export class GpuReader {
  #last: Reading | null = null;
  #probe: Promise<Reading> | null = null;
  #hung: BrokerError | null = null;
  #optional = OPTIONAL_FIELDS;
  /** When the nvidia-smi that has yet to answer was started. */
  #askedAt: number | null = null;

  constructor(private readonly node: string, private readonly link: Link) {}

  /** The newest reading, however old. */
  get last(): Reading | null {
    return this.#last;
  }

  /** Names nvidia-smi as the cause of a wait, if it is that. */
  get silence(): BrokerError | null {
    if (this.#askedAt === null || performance.now() - this.#askedAt < SLOW_MS) return null;
    return new BrokerError("GPU_UNAVAILABLE", `${this.node}: nvidia-smi has not answered yet.`, {
      hint: "It may only be slow. If it stays silent, the driver is hung and the host may need a reboot.",
    });
  }

  /** A reading that began at `since` or later. */
  fresh(since: number = performance.now()): Promise<Reading> {
    return this.#read(({ beganAt }) => beganAt >= since);
  }

  /** A reading up to two seconds old. */
  recent(): Promise<Reading> {
    const since = performance.now() - RECENT_MS;
    return this.#read(({ finishedAt }) => finishedAt >= since);
  }

  /** Renews an ageing reading in the background, so that the job which gets the next free GPU need not wait for one. */
  keepRecent(): void {
    const since = performance.now() - RECENT_MS / 3;
    this.#read(({ finishedAt }) => finishedAt >= since).catch(() => {});
  }

  async #read(willDo: (reading: Reading) => boolean): Promise<Reading> {
    while (!this.#last || !willDo(this.#last)) {
      this.#probe ??= this.#take().finally(() => this.#probe = null);
      // A hung driver costs one time-out; later probes go on behind the scenes.
      if (this.#hung) {
        this.#probe.catch(() => {});
        throw this.#hung;
      }
      await this.#probe;
    }
    return this.#last;
  }

  async #take(): Promise<Reading> {
    try {
      this.#last = await this.#query();
      this.#hung = null;
      return this.#last;
    } catch (error) {
      this.#hung = error instanceof Hung ? error : null;
      throw error;
    }
  }

  async #run(queries: string[][], uuids: string[] = []): Promise<RawReading> {
    const askedAt = this.#askedAt = performance.now();
    try {
      return await this.link.request("nvidia_smi", { queries, uuids, timeout_sec: TIMEOUT_SEC });
    } catch (error) {
      const hasTimedOut = error instanceof BrokerError && performance.now() - askedAt > (TIMEOUT_SEC - 1) * 1000;
      throw hasTimedOut ? new Hung(error.code, error.message, error.body) : error;
    } finally {
      this.#askedAt = null;
    }
  }

  async #query(): Promise<Reading> {
    await this.link.channel();
    const beganAt = performance.now();
    const known = this.#last?.gpus.map(({ uuid }) => uuid) ?? [];
    const raw = await this.#run([gpuQuery(this.#optional), PROCESS_QUERY], known);
    const [main] = raw.outputs;
    if (this.#optional.length && (main.exit_code === 2 || /not a valid field/.test(main.text))) {
      // One unknown field fails the whole query. The newest is the likeliest culprit.
      this.#optional = this.#optional.slice(0, -1);
      return await this.#query();
    }
    const reading: Reading = {
      beganAt,
      finishedAt: 0,
      gpus: [],
      processes: new Map(),
      loadAvg: raw.load_avg,
      visibleDevices: raw.visible_devices,
      warnings: [],
    };
    this.#add(reading, raw);
    if (/device handle/i.test(main.text)) await this.#readOneByOne(reading);
    if (reading.gpus.every(({ name }) => name === "unknown")) throw this.#failure(main);
    reading.warnings = [
      ...main.text.split("\n").filter((line) => /^WARNING/.test(line)),
      ...reading.gpus.flatMap(({ index, fault }) => fault ? [`GPU ${index} has failed: ${fault}`] : []),
    ];
    const holders = reading.gpus.every(({ uuid }) => known.includes(uuid)) ? raw.holders : undefined;
    return { ...reading, holders, finishedAt: performance.now() };
  }

  #add(reading: Reading, { outputs: [main, apps], memory_kib: ram }: RawReading): Gpu[] {
    const gpus = parseGpus(main.text, this.#optional);
    const processes = parseProcesses(apps.text, apps.exit_code);
    for (const gpu of gpus) {
      const own = processes?.filter(({ uuid }) => uuid === gpu.uuid);
      if (own) reading.processes.set(gpu.uuid, own);
      if (!gpu.unified || ram.MemAvailable === undefined) continue;
      gpu.total = Math.floor(ram.MemTotal / 1024);
      gpu.free = Math.floor(ram.MemAvailable / 1024);
      gpu.used = gpu.total - gpu.free;
    }
    reading.gpus.push(...gpus);
    return gpus;
  }

  /** One dead GPU can fail the whole command, although the others answer when asked alone. */
  async #readOneByOne(reading: Reading): Promise<void> {
    const before = reading.gpus;
    reading.gpus = [];
    for (let index = 0; index < MAX_GPUS; index++) {
      const only = ["-i", String(index)];
      const raw = await this.#run([[...gpuQuery(this.#optional), ...only], [...PROCESS_QUERY, ...only]]);
      const { text } = raw.outputs[0];
      if (this.#add(reading, raw).length) continue;
      if (!/device handle|GPU is lost|Unknown Error/i.test(text)) break;
      reading.gpus.push(deadGpu(index, shorten(text.trim(), 200)));
    }
    const unique = new Map([...before, ...reading.gpus].map((gpu) => [gpu.index, gpu]));
    reading.gpus = [...unique.values()].sort((a, b) => a.index - b.index);
  }

  #failure({ text, exit_code }: SmiOutput): BrokerError {
    const said = shorten(cleanLog(text).trim().replace(/\s+/g, " "), 300) || "nothing";
    const cause = diagnose(text, "host") ?? {
      code: exit_code === 18 ? "NVML_VERSION_MISMATCH" as const : "GPU_UNAVAILABLE" as const,
      hint: "Run nvidia-smi on the host to see why, and use another host meanwhile.",
    };
    return BrokerError.from({ ...cause, message: `${this.node}: nvidia-smi (exit ${exit_code}) said: ${said}` });
  }
}
