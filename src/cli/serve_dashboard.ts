import { sha256 } from "../base/hash.ts";
import { randomToken } from "../base/ids.ts";
import type { Broker } from "../broker/broker.ts";
import { BrokerError } from "../errors/error.ts";
import { dashboardRoutes } from "../http/dashboard/routes.ts";
import { bearerToken, type HttpRefusal, isLoopback } from "../http/gate.ts";
import { listen, type Route } from "../http/listen.ts";
import { RateLimiter } from "../http/rate_limit.ts";
import { TokenCheck } from "../http/token_check.ts";
import { type Caller, localCaller } from "../identity/caller.ts";
import type { Address } from "./listening.ts";
import { preload } from "./preload.ts";
import { note, print, printJson, styled } from "./render/output.ts";

const USUAL_PORT = 8642;
const STARTER = localCaller("ui", "run");

/** Aborts at Ctrl-C, a TERM or a closed terminal. */
export function interruption(): AbortSignal {
  const controller = new AbortController();
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
    Deno.addSignalListener(signal, () => controller.signal.aborted ? Deno.exit(1) : controller.abort());
  }
  return controller.signal;
}

/**
 * Prints the dashboard's address with a token that lasts as long as this process, and serves it until `until` aborts.
 * Without `address` it takes the usual port on loopback, or any other if that is in use.
 */
export async function serveDashboard(
  broker: Broker,
  { address, json, until }: { address?: Address; json: boolean; until: AbortSignal },
): Promise<void> {
  const where = address ?? { hostname: "127.0.0.1", port: USUAL_PORT, allowedHosts: [] };
  await preload();
  const token = randomToken(40);
  const storedTokens = new TokenCheck(() => Promise.resolve(broker));
  const routes = dashboardRoutes({
    ...where,
    limiter: new RateLimiter(0),
    broker: () => Promise.resolve({ ...broker, draining: until }),
    async callerOf(request, completed): Promise<Caller | HttpRefusal> {
      // Hashes are compared, so that the time it takes says nothing of the token.
      if (sha256(bearerToken(request) ?? "") === sha256(token)) return STARTER;
      return await storedTokens.callerOf(request, completed);
    },
  });
  const route: Route = (request, peer) =>
    URL.parse(request.url)?.pathname === "/"
      ? Promise.resolve(new Response(null, { status: 302, headers: { Location: "/ui" } }))
      : routes(request, peer);
  let listening: ReturnType<typeof listen>;
  try {
    listening = listen(where, route);
  } catch (error) {
    if (address || !(error instanceof BrokerError)) throw error;
    listening = listen({ ...where, port: 0 }, route);
  }
  // A browser keeps what follows the # to itself, so no proxy or log sees the token.
  const url = `${listening.origin.replace(/\/\/(0\.0\.0\.0|\[::\]):/, `//${Deno.hostname()}:`)}/ui#token=${token}`;
  if (json) printJson({ url });
  else print(url);
  note(styled("dim", "Open that address. Its token lasts until you press Ctrl-C."));
  if (!isLoopback(where.hostname)) {
    note(styled("yellow", "This is plain HTTP, so others on the network can read the token. An SSH tunnel is safer."));
  }
  if (!until.aborted) await new Promise((resolve) => until.addEventListener("abort", resolve));
  await listening.server.shutdown();
}
