import { Counter, Gauge, Histogram, Registry } from "prom-client";
import type { Broker } from "../broker/broker.ts";
import { type Gauges, readGauges } from "../broker/gauges.ts";

/** A reading serves all the scrapes of this long, since anyone who reaches the port can ask for one. */
const READING_LIFE_MS = 1000;

type Values = number | Record<string, number> | null;

// deno-fmt-ignore
const PROJECT_GAUGES: [name: string, help: string, valuesOf: (gauges: Gauges) => Values][] = [
  ["gpubroker_gpus", "GPUs of the nodes that answer: all, those that are free, and those that the project holds", ({ gpus }) => gpus],
  ["gpubroker_hosts", "The project's nodes", ({ hosts }) => hosts],
  ["gpubroker_jobs", "The project's jobs that have not ended", ({ jobs }) => jobs],
  ["gpubroker_queue_oldest_seconds", "How long the oldest waiting job has waited", ({ oldestQueuedSec }) => oldestQueuedSec],
  ["gpubroker_budget_usd", "The project's budget for rentals", ({ usd }) => usd],
  ["gpubroker_rentals_usd_per_hour", "What the project's rentals cost now", ({ usdPerHour }) => usdPerHour],
  ["gpubroker_policy_approved", "0 while a change to the policy awaits approval, and nothing new starts", ({ isApproved }) => Number(isApproved)],
];

/** Without a reading the gauges are left out, because a zero would pass for a fact. */
function projectText(gauges: Gauges | null): Promise<string> {
  const registers = [new Registry()];
  const help = "1 if the store and an approved policy could be read";
  new Gauge({ name: "gpubroker_project_readable", help, registers }).set(gauges ? 1 : 0);
  for (const [name, help, valuesOf] of PROJECT_GAUGES) {
    const values = gauges && valuesOf(gauges);
    if (values === null) continue;
    const gauge = new Gauge({ name, help, registers, labelNames: typeof values === "number" ? [] : ["state"] });
    if (typeof values === "number") gauge.set(values);
    else for (const [state, value] of Object.entries(values)) gauge.set({ state }, value);
  }
  return registers[0].metrics();
}

/** What /metrics serves: this replica's own counters, and the project's gauges, which all replicas give alike. */
export class Metrics {
  readonly #registry = new Registry();
  readonly requests = new Counter({
    name: "gpubroker_http_requests_total",
    help: "Requests to /mcp, /api and /v1 by status",
    labelNames: ["status"],
    registers: [this.#registry],
  });
  readonly calls = new Counter({
    name: "gpubroker_tool_calls_total",
    help: "Tool calls by result: ok or an error code",
    labelNames: ["tool", "result"],
    registers: [this.#registry],
  });
  readonly seconds = new Histogram({
    name: "gpubroker_http_request_seconds",
    help: "Time until the answer to such a request begins",
    registers: [this.#registry],
  });
  readonly #memory = new Gauge({
    name: "process_resident_memory_bytes",
    help: "Resident memory",
    registers: [this.#registry],
  });
  #reading: { text: Promise<string>; until: number } | undefined;

  constructor(private readonly broker: () => Promise<Broker>) {}

  async response(): Promise<Response> {
    if (!this.#reading || Date.now() > this.#reading.until) {
      const text = this.broker().then(readGauges).catch(() => null).then(projectText);
      const reading = this.#reading = { text, until: Infinity };
      text.then(() => reading.until = Date.now() + READING_LIFE_MS);
    }
    this.#memory.set(Deno.memoryUsage().rss);
    const text = `${await this.#registry.metrics()}\n${await this.#reading.text}`;
    return new Response(text, { headers: { "Content-Type": this.#registry.contentType } });
  }
}
