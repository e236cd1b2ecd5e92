import { z } from "zod";
import { round } from "../../base/collections.ts";
import { BrokerError, type ErrorBody } from "../../errors/error.ts";
import { listDrains } from "../../nodes/drains.ts";
import type { Node } from "../../nodes/node.ts";
import type { Settings } from "../../policy/schema.ts";
import { pageOf } from "../paging.ts";
import { cursor } from "../parameters.ts";
import { defineTool } from "../tool.ts";
import { askEach, drainedMark, nodesNamed, simulatedMark } from "./each_node.ts";

interface Summary {
  status: "online" | "offline";
  gpu_count: number;
  gpus_free: number;
  utilization_avg_pct: number | null;
  load_avg: number | null;
  error: ErrorBody | null;
  warnings?: string[];
}

async function summarize(node: Node, settings: Settings): Promise<Summary> {
  const { gpuCount, gpusFree, utilization, loadAvg, warnings } = await node.runner.capacity(settings, "fresh");
  return {
    status: "online",
    gpu_count: gpuCount,
    gpus_free: gpusFree,
    utilization_avg_pct: utilization && round(utilization, 1),
    load_avg: loadAvg && round(loadAvg, 2),
    error: null,
    warnings: warnings.length ? warnings : undefined,
  };
}

function offline({ body }: BrokerError): Summary {
  return { status: "offline", gpu_count: 0, gpus_free: 0, utilization_avg_pct: null, load_avg: null, error: body };
}

export const clusterInfo = defineTool({
  name: "cluster_info",
  description: "One line for each node: whether it is usable, and how many of its GPUs are free.",
  returns:
    "`nodes[]`: `host`, `status` (`online`, `offline`), `gpu_count`, `gpus_free`, `utilization_avg_pct`, `load_avg`, `error`, `warnings`, `drained`",
  scope: "read",
  changes: false,
  input: z.strictObject({ cursor }),
  async run(input, context) {
    const { settings } = await context.policy();
    const answers = await askEach(context, await nodesNamed(context), (node) => summarize(node, settings));
    const drains = await listDrains(context.broker.db);
    const rows = answers.map(([node, answer]) => ({
      host: node.id,
      ...(answer instanceof BrokerError ? offline(answer) : answer),
      ...drainedMark(drains, node),
      ...simulatedMark(node),
    }));
    const { items: nodes, next_cursor } = pageOf(rows, input.cursor);
    return { nodes, next_cursor };
  },
});
