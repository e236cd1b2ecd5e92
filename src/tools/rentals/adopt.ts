import { z } from "zod";
import { adopt } from "../../cloud/rent.ts";
import { rentalView } from "../../cloud/view.ts";
import { defineTool } from "../tool.ts";
import { awaitRental, isSteady } from "./common.ts";

export const adoptNode = defineTool({
  name: "adopt",
  description: "Make a node of an instance that gpubroker did not create.",
  returns: "A rental",
  scope: "rent",
  changes: true,
  humanOnly: true,
  startsWork: true,
  input: z.strictObject({ node_id: z.string().max(200) }),
  async run({ node_id }, context) {
    const rental = await adopt(context.broker, await context.policy(), context.caller.user, node_id);
    return rentalView(await awaitRental(context, rental, context.deadline, isSteady));
  },
});
