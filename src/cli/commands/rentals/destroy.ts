import type { Command } from "commander";
import { destroyAny } from "../../../tools/rentals/destroy.ts";
import { destroyNode } from "../../../tools/rentals/destroy_node.ts";
import { Exit } from "../../render/output.ts";
import { rentalLines } from "../../render/rental_text.ts";
import { withSession } from "../../session.ts";

export function define(command: Command): void {
  command.argument("<id>", "vast:ID or runpod:ID; bare digits mean Vast.ai").option(
    "--force",
    "even if jobs run or outputs are not home; they are lost",
  );
  withSession(command, async (session) => {
    const [[node_id], { force }] = [command.args, command.opts()];
    const rental = session.remote && !force
      ? await session.call(destroyNode, { node_id })
      : await session.call(destroyAny, { node_id, force });
    session.report(rental, rentalLines);
    if (rental.state === "destroying") throw new Exit(1);
  });
}
