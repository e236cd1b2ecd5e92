import type { Command } from "commander";
import { z } from "zod";
import { adopt } from "../cloud/rent.ts";
import { rentalView } from "../cloud/view.ts";
import { awaitRental, isSettledIn } from "../tools/rentals.ts";
import { defineTool } from "../tools/tool.ts";
import { Exit } from "./output.ts";
import { rentalLines } from "./rental_text.ts";
import { withSession } from "./session.ts";

const adoptNode = defineTool({
  name: "adopt",
  description: "Make a node of an instance that gpubroker did not create.",
  returns: "A rental",
  scope: "rent",
  changes: true,
  startsWork: true,
  input: z.strictObject({ node_id: z.string() }),
  async run({ node_id }, context) {
    const rental = await adopt(context.broker, await context.policy(), context.caller.name, node_id);
    return rentalView(await awaitRental(context, rental, context.deadline, isSettledIn));
  },
});

export function define(command: Command): void {
  command.argument("<id>", "from `gpubroker instances`");
  withSession(command, async (session) => {
    const rental = await session.call(adoptNode, { node_id: command.args[0] });
    session.report(rental, rentalLines);
    if (rental.error) throw new Exit(1);
  });
}
