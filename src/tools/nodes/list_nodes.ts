import { z } from "zod";
import { round } from "../../base/collections.ts";
import type { Broker } from "../../broker/broker.ts";
import { nodeIdOf } from "../../cloud/rental.ts";
import { currentRentals, rentalView } from "../../cloud/view.ts";
import { BrokerError } from "../../errors/error.ts";
import { workloadsFitting } from "../../inference/workloads.ts";
import { listDrains } from "../../nodes/drains.ts";
import type { Node } from "../../nodes/node.ts";
import type { Settings } from "../../policy/schema.ts";
import { pageOf } from "../paging.ts";
import { cursor } from "../parameters.ts";
import { defineTool, type ToolContext } from "../tool.ts";
import { askEach, drainedMark, nodesNamed, simulatedMark } from "./each_node.ts";

const TTL_MS = 1000;

interface Capacity {
  model: string;
  vram: number;
  load: number;
  gpu_count: number;
  gpus_free: number;
  workloads: string[];
  error?: { code: string; message: string };
}

export interface NodeListing extends Capacity {
  id: string;
  kind: string;
  price: number;
  state?: string;
  deadline?: string | null;
  drained?: true;
  simulated?: true;
}

interface Listing {
  nodes: NodeListing[];
  next_cursor?: string;
}

const NOTHING: Capacity = { model: "unknown", vram: 0, load: 1, gpu_count: 0, gpus_free: 0, workloads: [] };
const cache = new WeakMap<Broker, { hash: string; until: number; nodes: Promise<NodeListing[]> }>();

/** For a call that has just changed what is free. */
export function forgetNodeList(broker: Broker): void {
  cache.delete(broker);
}

async function capacityOf({ runner }: Node, settings: Settings): Promise<Capacity> {
  const { gpuCount, gpusFree, model, vramGb } = await runner.capacity(settings, "recent");
  return {
    model,
    vram: vramGb,
    load: round(1 - gpusFree / (gpuCount || 1), 2),
    gpu_count: gpuCount,
    gpus_free: gpusFree,
    workloads: runner.capabilities.reserve && gpuCount > 0 ? workloadsFitting(settings, vramGb) : [],
  };
}

async function survey(context: ToolContext, settings: Settings): Promise<NodeListing[]> {
  const rentals = await currentRentals(context.broker);
  const rentalFields = (id: string): Partial<NodeListing> => {
    const rental = rentals.find((candidate) => nodeIdOf(candidate) === id);
    if (!rental) return {};
    const { state, price, deadline, model, gpu_count } = rentalView(rental);
    return { state, price, deadline, ...(state === "ready" ? {} : { model, gpu_count, vram: rental.vramGb }) };
  };
  const answers = await askEach(context, await nodesNamed(context), (node) => capacityOf(node, settings));
  const drains = await listDrains(context.broker.db);
  return answers.map(([node, answer]) => ({
    id: node.id,
    kind: node.target.kind,
    price: 0,
    ...(answer instanceof BrokerError ? { ...NOTHING, error: { code: answer.code, message: answer.message } } : answer),
    ...rentalFields(node.id),
    ...drainedMark(drains, node),
    ...simulatedMark(node),
  }));
}

export const listNodes = defineTool({
  name: "list_nodes",
  description:
    "The nodes that can be reserved for inference or given jobs, with their GPUs, price, load and workloads.",
  returns:
    "As text, a JSON array; structured, `nodes[]`: `id`, `kind`, `model`, `vram` (GB a GPU), `price` (USD an hour), " +
    "`load` (the share of its GPUs that are not free), `gpu_count`, `gpus_free`, `workloads`, `drained`, `error`, and for a rental " +
    "`state` and `deadline`. `_meta` has `ttlMs` and `cacheScope`",
  scope: "read",
  changes: false,
  input: z.strictObject({ cursor }),
  text: ({ nodes }: Listing): NodeListing[] => nodes,
  meta: { ttlMs: TTL_MS, cacheScope: "private" },
  async run(input, context): Promise<Listing> {
    const { hash, settings } = await context.policy();
    let entry = cache.get(context.broker);
    if (entry?.hash !== hash || entry.until < Date.now()) {
      const fresh = entry = { hash, until: Infinity, nodes: survey(context, settings) };
      fresh.nodes.then(() => fresh.until = Date.now() + TTL_MS, () => fresh.until = 0);
      cache.set(context.broker, fresh);
    }
    const { items: nodes, next_cursor } = pageOf(await entry.nodes, input.cursor);
    return { nodes, next_cursor };
  },
});
