import { Memo } from "../../base/collections.ts";
import type { Broker } from "../../broker/broker.ts";
import { BrokerError, invalidArgument, toBrokerError } from "../../errors/error.ts";
import { fieldInShellWords } from "../../errors/shell_words.ts";
import type { Caller } from "../../identity/caller.ts";
import { call } from "../../tools/call.ts";
import { DASHBOARD_TOOLS } from "../../tools/dashboard/all.ts";
import type { AnyTool } from "../../tools/tool.ts";
import { checkHostAndOrigin, checkRate, hostnameOf, HttpRefusal, isLoopback, readJson } from "../gate.ts";
import type { Peer, Route } from "../listen.ts";
import type { RateLimiter } from "../rate_limit.ts";
import { eventStream } from "./event_stream.ts";
import { pageCode } from "./page_code.ts";
import icon from "../../ui/icon.svg" with { type: "text" };
import page from "../../ui/index.html" with { type: "text" };
import baseStyle from "../../ui/styles/base.css" with { type: "text" };
import chartStyle from "../../ui/styles/charts.css" with { type: "text" };
import viewStyle from "../../ui/styles/views.css" with { type: "text" };

export interface DashboardOptions {
  /** The address that the server listens on. */
  hostname: string;
  allowedHosts: string[];
  limiter: RateLimiter;
  broker(): Promise<Broker>;
  callerOf(request: Request, completed: Promise<void>): Promise<Caller | HttpRefusal>;
}

/** Only the page's own script and styles run, no string becomes markup, and nothing is loaded from or sent elsewhere. */
const CONTENT_POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  "style-src 'self'",
  "connect-src 'self'",
  "img-src 'self' data:",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  "require-trusted-types-for 'script'",
].join("; ");

function respond(body: BodyInit, type: string, status = 200): Response {
  const headers = {
    "Content-Type": `${type}; charset=utf-8`,
    "Content-Security-Policy": CONTENT_POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    // nginx would otherwise hold the events back.
    "X-Accel-Buffering": "no",
  };
  return new Response(body, { status, headers });
}

/** A person reads these answers, so their hints name commands and not tools. */
function json(value: unknown, status?: number): Response {
  return respond(JSON.stringify(value, fieldInShellWords), "application/json", status);
}

/** Stricter than for MCP, which lets any page on loopback in: only the dashboard's own page may call. */
function checkSameOrigin({ headers }: Request, allowedHosts: string[]): void {
  const origin = headers.get("origin");
  if (origin === null || URL.parse(origin)?.host === headers.get("host")) return;
  // Behind a proxy, Host may be the proxy's name for this server.
  if (allowedHosts.includes(hostnameOf(origin)) && !isLoopback(hostnameOf(origin))) return;
  const hint = "Open the dashboard at its own address.";
  throw new HttpRefusal(403, new BrokerError("POLICY_DENIED", "The request comes from another page.", { hint }));
}

/** Answers all that is under /ui. The page and its code hold no data, and are the only things served without a token. */
export function dashboardRoutes(options: DashboardOptions): Route {
  const { allowedHosts, callerOf } = options;
  const code = new Memo<string>();

  async function publicFile(path: string): Promise<Response | null> {
    if (path === "/ui" || path === "/ui/") return respond(page, "text/html");
    if (path === "/ui/app.js") return respond(await code.get("page", pageCode), "text/javascript");
    if (path === "/ui/app.css") return respond(baseStyle + viewStyle + chartStyle, "text/css");
    return path === "/ui/icon.svg" ? respond(icon, "image/svg+xml") : null;
  }

  async function answer(request: Request, { remote, completed }: Peer): Promise<Response> {
    const url = URL.parse(request.url) ?? new URL("http://invalid/ui");
    checkHostAndOrigin(request, url, allowedHosts, { isPublic: !isLoopback(options.hostname) });
    checkSameOrigin(request, allowedHosts);
    const file = request.method === "GET" && await publicFile(url.pathname);
    if (file) return file;
    const caller = await callerOf(request, completed);
    checkRate(options.limiter, caller instanceof HttpRefusal ? remote : caller.name);
    if (caller instanceof HttpRefusal) throw caller;
    const broker = await options.broker();
    if (request.method === "GET" && url.pathname === "/ui/events") {
      return respond(eventStream(broker, caller.tokenEnded), "text/event-stream");
    }
    const [, name = ""] = /^\/ui\/api\/(\w+)$/.exec(url.pathname) ?? [];
    if (request.method !== "POST" || !Object.hasOwn(DASHBOARD_TOOLS, name)) {
      throw new HttpRefusal(404, invalidArgument("There is nothing at this path.", "The dashboard is at /ui."));
    }
    const tool: AnyTool = DASHBOARD_TOOLS[name as keyof typeof DASHBOARD_TOOLS];
    const input = await readJson(request);
    try {
      // Only a click leads to manage_gpu_job. All else is asked again every few seconds.
      return json({ result: await call(tool, input, { broker, caller, isRepeated: name !== "manage_gpu_job" }) });
    } catch (error) {
      return json({ error: toBrokerError(error).body });
    }
  }

  return (request, peer) =>
    answer(request, peer).catch((cause) =>
      cause instanceof HttpRefusal
        ? json({ error: cause.error.body }, cause.status)
        : json({ error: toBrokerError(cause).body }, 503)
    );
}
