import { z } from "zod";
import { invalidArgument } from "../../errors/error.ts";
import { OPENAI_ROUTES } from "../../inference/models/forward.ts";
import { findModel, modelNames } from "../../inference/models/model.ts";
import { askModel } from "../../inference/models/route.ts";
import { defineView } from "../dashboard/view.ts";
import { id } from "../parameters.ts";
import { defineTool } from "../tool.ts";

/** For the OpenAI routes and `gpubroker infer`. No server lists it, because its result is a stream. */
export const askModelTool = defineTool({
  name: "ask_model",
  description: "Have a model answer one request. It is started if need be.",
  returns:
    "`answer`, which the caller must read to its end or close; the server's `status`; `node_id`, `reservation_id`",
  scope: "run",
  changes: true,
  startsWork: true,
  usesReservation: true,
  isRepeated: true,
  input: z.strictObject({ workload: id, route: z.string(), payload: z.instanceof(Uint8Array) }),
  async run({ workload, route, payload }, context) {
    const { broker, caller, signal, deadline, onProgress } = context;
    const model = findModel(await context.policy(), workload);
    if (!OPENAI_ROUTES.includes(route) && route !== model.settings.path) {
      throw invalidArgument("The model has no such route.", `Use one of ${OPENAI_ROUTES.join(", ")}.`);
    }
    const request = { model, route, body: payload, signal };
    const answer = await askModel(broker, request, { owner: caller.user, deadline, onProgress });
    const { nodeId, reservationId } = answer.source;
    return { answer, status: answer.head.status, node_id: nodeId, reservation_id: reservationId };
  },
});

export const listModels = defineView({
  name: "list_models",
  description: "The names of the policy's models, or that one of them which is asked for.",
  input: z.strictObject({ workload: id.optional() }),
  async run({ workload }, context) {
    const policy = await context.policy();
    return { models: workload === undefined ? modelNames(policy) : [findModel(policy, workload).name] };
  },
});
