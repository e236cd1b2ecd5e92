import { z } from "zod";
import { TIMED_OUT, within } from "../base/async.ts";
import { isoTime } from "../base/ids.ts";
import { BrokerError, invalidArgument } from "../errors/error.ts";
import { callerClaim } from "../inference/handles.ts";
import { release, reserve } from "../inference/reservations.ts";
import { dispatch, resultOf } from "../inference/tasks.ts";
import { nodesNamed } from "./each_node.ts";
import { forgetNodeList } from "./list_nodes.ts";
import { gpu_count, id, keyOfCall, request_key, seconds, wait_sec, waitDeadline } from "./parameters.ts";
import { defineTool } from "./tool.ts";

const handle = z.string().describe("From reserve_node");

export const reserveNode = defineTool({
  name: "reserve_node",
  description:
    "Hold GPUs on a node for inference. The host frees them after ttl_seconds. Repeating the call with the same " +
    "request_key renews the reservation.",
  returns: "`handle`, `node_id`, `expires_at`",
  scope: "run",
  changes: true,
  startsWork: true,
  input: z.strictObject({ node_id: id.describe("From list_nodes"), ttl_seconds: seconds, gpu_count, request_key }),
  async run(input, context) {
    const { broker, caller, deadline } = context;
    const [node] = await nodesNamed(context, [input.node_id]);
    const key = await keyOfCall(context, "reserve_node", input);
    const request = {
      policy: await context.policy(),
      node,
      ttlSec: input.ttl_seconds,
      gpuCount: input.gpu_count ?? 1,
      owner: caller.name,
      key,
    };
    const reserving = reserve(broker, request).finally(() => forgetNodeList(broker));
    const reserved = await within(reserving, deadline);
    if (reserved === TIMED_OUT) {
      // The upload goes on, but a reservation that nobody can ask for again must not keep the GPUs.
      if (!key) reserving.then(({ id }) => release(broker, { node: node.id, id }, Infinity)).catch(() => {});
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
      handle: await broker.handles.sign({ ...claims, scope: "reserve" }),
      node_id: node.id,
      expires_at: isoTime(reserved.expiresAt),
    };
  },
});

export const dispatchInference = defineTool({
  name: "dispatch_inference",
  description:
    "Send a payload to one of the policy's workloads on a reserved node. Returns at once; get_result has the answer.",
  returns: "`task_id`, `status` `pending`, `node_id`",
  scope: "run",
  changes: true,
  startsWork: true,
  input: z.strictObject({
    handle,
    payload: z.unknown().describe("Any JSON: a script's stdin, or the body POSTed to a model server"),
    workload: id.optional().describe("Default: the first"),
    request_key,
  }),
  async run(input, context) {
    const { broker, caller } = context;
    const claims = await broker.handles.verify(input.handle, "reserve", caller);
    if (input.payload === undefined) throw invalidArgument("payload is required.", "It may be any JSON, even null.");
    // A renewed handle stands for the same reservation, so it is the same request.
    const key = await keyOfCall(context, "dispatch_inference", { ...input, ...{ handle: claims.id } });
    const task = await dispatch(broker, claims, {
      policy: await context.policy(),
      payload: input.payload,
      workload: input.workload,
      key,
    });
    return {
      task_id: await broker.handles.sign({ ...claims, scope: "task", task }),
      status: "pending",
      node_id: claims.node,
    };
  },
});

export const getResult = defineTool({
  name: "get_result",
  description: "A task's status and output. It stays readable after the reservation ends.",
  returns:
    "`status` (`pending`, `completed`, `failed`), `output` (a string), `next_offset` (null once complete), `size`, `error`",
  scope: "read",
  changes: false,
  input: z.strictObject({
    task_id: z.string().describe("From dispatch_inference"),
    wait_sec: wait_sec.describe("Wait this long for it. Default 0"),
    offset: z.int().nonnegative().default(0).describe("next_offset of the previous page"),
  }),
  async run({ task_id, wait_sec, offset }, context) {
    const { broker, caller, signal } = context;
    const claims = await broker.handles.verify(task_id, "task", caller);
    return await resultOf(broker, claims, { offset, deadline: waitDeadline(context, wait_sec), signal });
  },
});

export const releaseNode = defineTool({
  name: "release_node",
  description: "End a reservation early and free its GPUs. Safe to call again.",
  returns: "`status` `released`, `node_id`",
  scope: "run",
  changes: true,
  input: z.strictObject({ handle }),
  async run(input, { broker, caller, deadline }) {
    const claims = await broker.handles.verify(input.handle, "reserve", caller);
    await release(broker, claims, deadline);
    forgetNodeList(broker);
    return { status: "released", node_id: claims.node };
  },
});
