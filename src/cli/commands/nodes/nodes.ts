import type { Command } from "commander";
import { listNodes } from "../../../tools/nodes/list_nodes.ts";
import { styled } from "../../render/output.ts";
import { mentionRentals } from "../../render/rental_text.ts";
import { table } from "../../render/table.ts";
import { withSession } from "../../session.ts";

export function define(command: Command): void {
  withSession(command, async (session) => {
    await mentionRentals(session);
    session.report(await session.callForAll(listNodes, {}, "nodes"), ({ nodes }) =>
      table(
        ["NODE", "KIND", "GPU", "VRAM", "FREE", "PRICE", "WORKLOADS"],
        nodes.map((node) => [
          node.id,
          node.drained || node.state ? `${node.kind} (${node.drained ? "drained" : node.state})` : node.kind,
          node.model,
          node.vram ? `${node.vram} GB` : null,
          `${node.gpus_free}/${node.gpu_count}`,
          node.price ? `$${node.price.toFixed(3)}/h` : null,
          node.error ? styled("red", `${node.error.code} ${node.error.message}`) : node.workloads.join(", "),
        ]),
      ));
  });
}
