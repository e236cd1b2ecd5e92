import { readUpTo } from "../../base/streams.ts";
import { fromUtf8 } from "../../base/text.ts";
import type { Broker } from "../../broker/broker.ts";
import { BrokerError, invalidArgument } from "../../errors/error.ts";
import type { Caller } from "../../identity/caller.ts";
import { OPENAI_ROUTES } from "../../inference/models/forward.ts";
import { MAX_REQUEST_BYTES, tooDeep } from "../../mcp/limits.ts";
import { auditCut, call } from "../../tools/call.ts";
import { askModelTool, listModels } from "../../tools/inference/ask_model.ts";
import { HttpRefusal } from "../gate.ts";
import { respondWith } from "./respond.ts";

/** A request that has passed the token check and the rate limit. */
export interface OpenAiCall {
  request: Request;
  path: string;
  broker: Broker;
  caller: Caller;
  /** What goes into the request's line in the log. */
  entry: Record<string, unknown>;
  log(event: string, fields: Record<string, unknown>): void;
}

/** As for other servers, a model was "created" when the server started. */
const CREATED = Math.floor(Date.now() / 1000);

function tooLarge(): BrokerError {
  return new BrokerError("LIMIT_EXCEEDED", "The request is larger than 8 MiB, the limit.", {
    hint: "Send fewer inputs or smaller images at a time.",
  });
}

/** Refuses a body as soon as it is known to be too large. */
async function readBody(request: Request): Promise<Uint8Array> {
  const length = Number(request.headers.get("content-length") ?? NaN);
  if (length > MAX_REQUEST_BYTES) throw tooLarge();
  const body = length >= 0 || !request.body ? await request.bytes() : await readUpTo(request.body, MAX_REQUEST_BYTES);
  if (!body) throw tooLarge();
  return body;
}

function modelNamedIn(body: Uint8Array): string {
  const text = fromUtf8(body);
  const depthFault = tooDeep(text);
  if (depthFault) throw new HttpRefusal(400, depthFault);
  let model: unknown;
  try {
    model = JSON.parse(text)?.model;
  } catch {
    throw invalidArgument("The body is not JSON.", "Send one JSON object, in UTF-8 and not compressed.");
  }
  if (typeof model === "string" && model.trim() && model.length <= 200) return model;
  throw invalidArgument('The body has no "model" that is a name.', "GET /v1/models lists the names.");
}

async function answerModels({ path, broker, caller }: OpenAiCall): Promise<Response> {
  const workload = path.slice("/v1/models/".length) || undefined;
  const { models } = await call(listModels, { workload }, { broker, caller });
  const data = models.map((id) => ({ id, object: "model", created: CREATED, owned_by: "gpubroker" }));
  return Response.json(workload ? data[0] : { object: "list", data });
}

async function answerWithModel({ request, path, broker, caller, entry, log }: OpenAiCall): Promise<Response> {
  const payload = await readBody(request);
  const input = { workload: modelNamedIn(payload), route: path, payload };
  const context = { broker, caller, signal: request.signal, auditsLater: true };
  const { answer, node_id, reservation_id } = await call(askModelTool, input, context);
  const known = { workload: input.workload, node_id, reservation_id };
  Object.assign(entry, known);
  const onCut = (error: BrokerError): void => {
    log("cut", { ...entry, code: error.code, message: error.message });
    auditCut(askModelTool, { ...known, route: path }, context, error);
  };
  return respondWith(answer, { onCut, tokenEnded: caller.tokenEnded });
}

/** Throws a `BrokerError` or an `HttpRefusal`. */
export function answerOpenAi(asked: OpenAiCall): Promise<Response> {
  const { path, request } = asked;
  const isModels = /^\/v1\/models(\/|$)/.test(path);
  const hint = `The routes are GET /v1/models, and POST ${OPENAI_ROUTES.join(", ")}.`;
  if (!isModels && !OPENAI_ROUTES.includes(path)) {
    throw new HttpRefusal(404, invalidArgument("There is nothing at this path.", hint));
  }
  asked.entry.route = isModels ? "/v1/models" : path;
  if (request.method !== (isModels ? "GET" : "POST")) {
    throw new HttpRefusal(405, invalidArgument("This path does not take that method.", hint));
  }
  return isModels ? answerModels(asked) : answerWithModel(asked);
}
