import type { Command } from "commander";
import { z } from "zod";
import { findRental } from "../cloud/rental.ts";
import { destroyRental } from "../tools/rentals.ts";
import { defineTool } from "../tools/tool.ts";
import { Exit } from "./output.ts";
import { rentalLines } from "./rental_text.ts";
import { withSession } from "./session.ts";

/** Unlike destroy_node, it can force, and it covers every project in the store. */
const destroyAny = defineTool({
  name: "destroy",
  description: "End a rental.",
  returns: "A rental",
  scope: "rent",
  changes: true,
  input: z.strictObject({ node_id: z.string(), force: z.boolean().default(false) }),
  run: async ({ node_id, force }, context) =>
    destroyRental(context, await findRental(context.broker.db, null, node_id), { force }),
});

export function define(command: Command): void {
  command.argument("<id>", "vast:ID, or the bare instance id").option(
    "--force",
    "even if jobs run or outputs are not home; they are lost",
  );
  withSession(command, async (session) => {
    const rental = await session.call(destroyAny, { node_id: command.args[0], force: command.opts().force });
    session.report(rental, rentalLines);
    if (rental.state === "destroying") throw new Exit(1);
  });
}
