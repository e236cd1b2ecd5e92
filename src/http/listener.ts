import {
  type AuthInfo,
  createMcpHandler,
  isLegacyRequest,
  type Server,
  WebStandardStreamableHTTPServerTransport,
} from "@modelcontextprotocol/server";
import type { Broker } from "../broker/broker.ts";
import { BrokerError, invalidArgument, orError, toBrokerError } from "../errors/error.ts";
import type { Caller } from "../identity/caller.ts";
import { callsAs, createServer, errorResult } from "../mcp/server.ts";
import { API_PATH } from "../remote/wire.ts";
import { answerApi, apiRefusal } from "./api.ts";
import { dashboardRoutes } from "./dashboard/routes.ts";
import { ANYONE, checkHostAndOrigin, checkRate, HttpRefusal, isLoopback, readJson } from "./gate.ts";
import { listen, type ListenOptions, type Peer } from "./listen.ts";
import { Metrics } from "./metrics.ts";
import { errorResponse, refusalOf } from "./openai/errors.ts";
import { answerOpenAi } from "./openai/routes.ts";
import { RateLimiter } from "./rate_limit.ts";
import { TokenCheck } from "./token_check.ts";

export interface HttpOptions extends ListenOptions {
  allowedHosts: string[];
  auth: boolean;
  /** Requests a second for each token; 0 for no limit. */
  rateLimit: number;
  /** Aborted when the server is to finish what it has begun, and leave. */
  draining: AbortSignal;
  broker(): Promise<Broker>;
  log(event: string, fields: Record<string, unknown>): void;
}

/** One request. `entry` becomes its line in the log. */
interface Exchange {
  request: Request;
  url: URL;
  peer: Peer;
  entry: Record<string, unknown>;
}

const PLAIN_NAME = /^[\w./-]{1,100}$/;

/** Without the body, which is parsed already, and without the signal, which Deno aborts after every answer. */
function bodiless({ url, headers }: Request): Request {
  return new Request(url, { method: "POST", headers });
}

/** The SDK's own path for 2025-era clients always answers with an event stream. This one answers with JSON. */
async function serveLegacy(server: Server, request: Request, parsedBody: unknown): Promise<Response> {
  const transport = new WebStandardStreamableHTTPServerTransport({
    sessionIdGenerator: undefined,
    enableJsonResponse: true,
  });
  await server.connect(transport);
  // Nothing is ever streamed, so a client that accepts only JSON is as good as any.
  const lenient = bodiless(request);
  lenient.headers.set("accept", "application/json, text/event-stream");
  try {
    return await transport.handleRequest(lenient, { parsedBody });
  } finally {
    await server.close();
  }
}

/** A caller who is not yet known is told nothing of the store. */
function uncheckable({ body }: BrokerError): BrokerError {
  return BrokerError.from({ ...body, message: "The store, which holds the tokens, cannot be used at the moment." });
}

/** While tokens cannot be checked, a tool call is told so in the form that agents read, and nothing else is served. */
async function refuseUnchecked(request: Request, error: BrokerError): Promise<Response> {
  const { id = null, method } = Object(await readJson(request));
  if (method !== "tools/call") throw new HttpRefusal(503, error, id);
  return Response.json({ jsonrpc: "2.0", id, result: { ...errorResult(error), resultType: "complete" } });
}

/** Gateways route and meter by these. An older client sends none, so they are then taken from the body, if plain. */
function routingOf({ headers }: Request, body: unknown): Record<string, string> {
  const { method, params } = Object(body);
  const plain = (value: unknown): string | null => typeof value === "string" && PLAIN_NAME.test(value) ? value : null;
  const found = {
    "Mcp-Method": headers.get("mcp-method") ?? plain(method),
    "Mcp-Name": headers.get("mcp-name") ?? plain(params?.name),
  };
  return Object.fromEntries(Object.entries(found).filter((entry): entry is [string, string] => entry[1] !== null));
}

/** Stateless Streamable HTTP at /mcp, remote clients at /api, models at /v1, and the dashboard at /ui. Resolves once it has drained. */
export async function serveOverHttp(options: HttpOptions): Promise<void> {
  const { broker, log, draining } = options;
  const metrics = new Metrics(broker);
  const limiter = new RateLimiter(options.rateLimit);
  const tokens = new TokenCheck(broker);
  const onCall = (tool: string, result: string): void => metrics.calls.inc({ tool, result });
  const serverFor = (caller: Caller): Server => createServer({ callTool: callsAs(caller, broker), onCall });
  const modern = createMcpHandler(({ authInfo }) => serverFor(authInfo!.extra!.caller as Caller), {
    legacy: "reject",
  });
  const exposure = { isPublic: !isLoopback(options.hostname) };
  // The dashboard shows jobs' files, so it asks for a token even where MCP does not.
  const dashboard = dashboardRoutes({
    ...options,
    limiter,
    callerOf: (request, completed) => tokens.callerOf(request, completed),
  });
  let inFlight = 0;
  const closeIfDrained = (): void => void (draining.aborted && inFlight === 0 && modern.close());

  /** Gives an error, instead of throwing it, if the store cannot say whose token it is. */
  async function admit({ request, url, peer, entry }: Exchange): Promise<Caller | BrokerError> {
    checkHostAndOrigin(request, url, options.allowedHosts, exposure);
    const caller = options.auth ? await orError(tokens.callerOf(request, peer.completed)) : ANYONE;
    if (caller instanceof BrokerError) return uncheckable(caller);
    checkRate(limiter, caller instanceof HttpRefusal ? peer.remote : caller.name);
    if (caller instanceof HttpRefusal) throw caller;
    entry.caller = caller.name;
    return caller;
  }

  async function answerV1(exchange: Exchange): Promise<Response> {
    const { request, url, entry } = exchange;
    try {
      const caller = await admit(exchange);
      if (caller instanceof BrokerError) throw new HttpRefusal(503, caller);
      return await answerOpenAi({ request, path: url.pathname, broker: await broker(), caller, entry, log });
    } catch (cause) {
      const refusal = cause instanceof HttpRefusal ? cause : refusalOf(toBrokerError(cause));
      entry.code = refusal.error.code;
      return errorResponse(refusal);
    }
  }

  async function answerRemote(exchange: Exchange): Promise<Response> {
    const { request, url: { pathname: path }, entry } = exchange;
    entry.route = path.slice(0, 100);
    try {
      const caller = await admit(exchange);
      if (caller instanceof BrokerError) throw new HttpRefusal(503, caller);
      return await answerApi({ request, path, broker: await broker(), caller, onCall });
    } catch (cause) {
      const refusal = cause instanceof HttpRefusal ? cause : refusalOf(toBrokerError(cause));
      entry.code = refusal.error.code;
      return apiRefusal(refusal);
    }
  }

  async function answerMcp(exchange: Exchange): Promise<Response> {
    const { request, entry } = exchange;
    const caller = await admit(exchange);
    if (caller instanceof BrokerError) return await refuseUnchecked(request, caller);
    if (request.method !== "POST") return new Response(null, { status: 405, headers: { Allow: "POST" } });
    const parsedBody = await readJson(request);
    // A batch would be many calls for the price of one.
    for (const _ of Array.isArray(parsedBody) ? parsedBody.slice(1) : []) checkRate(limiter, caller.name);
    const authInfo: AuthInfo = { token: "", clientId: caller.name, scopes: [caller.scope], extra: { caller } };
    const response = await isLegacyRequest(request, parsedBody)
      ? await serveLegacy(serverFor(caller), request, parsedBody)
      : await modern.fetch(bodiless(request), { parsedBody, authInfo });
    for (const [name, value] of Object.entries(routingOf(request, parsedBody))) {
      response.headers.set(name, value);
      entry[name.toLowerCase().replace("-", "_")] = value.slice(0, 100);
    }
    return response;
  }

  function answererOf(path: string): ((exchange: Exchange) => Promise<Response>) | null {
    if (path === "/mcp") return answerMcp;
    if (path.startsWith(API_PATH)) return answerRemote;
    return /^\/v1(\/|$)/.test(path) ? answerV1 : null;
  }

  async function route(request: Request, peer: Peer): Promise<Response> {
    const url = URL.parse(request.url) ?? new URL("http://invalid/mcp");
    if (url.pathname === "/healthz") {
      return Response.json({ status: draining.aborted ? "draining" : "ok" }, { status: draining.aborted ? 503 : 200 });
    }
    if (url.pathname === "/metrics") return await metrics.response();
    if (/^\/ui(\/|$)/.test(url.pathname)) return await dashboard(request, peer);
    const answer = answererOf(url.pathname);
    if (!answer) {
      return new HttpRefusal(
        404,
        invalidArgument(
          "There is nothing at this path.",
          "MCP is at /mcp, models are under /v1, and the dashboard is at /ui.",
        ),
      ).response();
    }
    const [began, entry] = [performance.now(), { remote: peer.remote }];
    inFlight++;
    const response = await answer({ request, url, peer, entry }).catch((cause) => {
      const refusal = cause instanceof HttpRefusal
        ? cause
        : new HttpRefusal(toBrokerError(cause).body.retryable ? 503 : 500, toBrokerError(cause));
      Object.assign(entry, { code: refusal.error.code });
      return refusal.response();
    });
    inFlight--;
    closeIfDrained();
    const ms = performance.now() - began;
    metrics.requests.inc({ status: response.status });
    metrics.seconds.observe(ms / 1000);
    log("request", { ...entry, status: response.status, ms: Math.round(ms * 10) / 10 });
    return response;
  }

  const { server, origin } = listen(options, route);
  log("listening", { url: `${origin}/mcp`, models: `${origin}/v1`, dashboard: `${origin}/ui`, auth: options.auth });
  draining.addEventListener("abort", () => {
    log("draining", { in_flight: inFlight });
    closeIfDrained();
    server.shutdown();
  });
  await server.finished;
}
