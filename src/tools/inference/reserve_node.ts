import { z } from "zod";
import { TIMED_OUT, within } from "../../base/async.ts";
import { isoTime } from "../../base/ids.ts";
import { BrokerError } from "../../errors/error.ts";
import { callerClaim } from "../../inference/handles.ts";
import { release } from "../../inference/release.ts";
import { reserve } from "../../inference/reservations.ts";
import { nodesNamed } from "../nodes/each_node.ts";
import { forgetNodeList } from "../nodes/list_nodes.ts";
import { gpu_count, id, keyOfCall, request_key, seconds } from "../parameters.ts";
import { defineTool } from "../tool.ts";

export const reserveNode = defineTool({
  name: "reserve_node",
  description:
    "Hold GPUs on a node for inference. The host frees them after ttl_seconds. Repeating the call with the same " +
    "request_key renews the reservation.",
  returns: "`handle`, `reservation_id`, `owner`, `node_id`, `expires_at`",
  scope: "run",
  changes: true,
  startsWork: true,
  input: z.strictObject({ node_id: id.describe("From list_nodes"), ttl_seconds: seconds, gpu_count, request_key }),
  async run(input, context) {
    const { broker, caller, deadline } = context;
    const [node] = await nodesNamed(context, [input.node_id]);
    const key = await keyOfCall(context, "reserve_node");
    const request = {
      policy: await context.policy(),
      node,
      ttlSec: input.ttl_seconds,
      gpuCount: input.gpu_count ?? 1,
      owner: caller.user,
      key,
      // Early enough for the answer to say how far the build is.
      deadline: Date.now() + 0.8 * (deadline - Date.now()),
    };
    const reserving = reserve(broker, request).finally(() => forgetNodeList(broker));
    const reserved = await within(reserving, deadline);
    if (reserved === TIMED_OUT) {
      // The upload goes on, but a reservation that nobody can ask for again must not keep the GPUs.
      if (!key) reserving.then(({ id }) => release(broker, node, id, Infinity)).catch(() => {});
      throw new BrokerError(
        "NODE_UNREACHABLE",
        `${node.id} is not ready yet; code or a model may still be uploading.`,
        {
          hint: "Call again. An upload goes on from where it is.",
          retryAfterSeconds: 10,
        },
      );
    }
    const claims = {
      node: node.id,
      id: reserved.id,
      exp: Math.ceil(reserved.expiresAt / 1000),
      caller: callerClaim(caller),
    };
    return {
      handle: broker.handles.sign({ ...claims, scope: "reserve" }),
      reservation_id: reserved.id,
      owner: caller.user,
      node_id: node.id,
      expires_at: isoTime(reserved.expiresAt),
    };
  },
});
