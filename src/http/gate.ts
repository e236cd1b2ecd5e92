import { isIP } from "node:net";
import { fromUtf8, joinBytes } from "../base/text.ts";
import { BrokerError, invalidArgument } from "../errors/error.ts";
import { ANONYMOUS, type Caller } from "../identity/caller.ts";
import { guessRequestId, MAX_REQUEST_BYTES, rpcRefusal, tooDeep, tooLarge } from "../mcp/limits.ts";
import type { RateLimiter } from "./rate_limit.ts";

/** What a request must get past before a route sees it. Each check throws the response that refuses it. */
export class HttpRefusal extends Error {
  constructor(readonly status: number, readonly error: BrokerError, readonly id: string | number | null = null) {
    super(error.message);
  }

  get headers(): Record<string, string> {
    const { retry_after_seconds: wait } = this.error.body;
    return {
      ...(wait ? { "Retry-After": `${wait}` } : {}),
      ...(this.status === 401 ? { "WWW-Authenticate": "Bearer" } : {}),
    };
  }

  response(): Response {
    return Response.json(rpcRefusal(this.id, this.error), { status: this.status, headers: this.headers });
  }
}

export function isLoopback(host: string): boolean {
  return /^(localhost|\[?::1\]?|127(\.\d{1,3}){3})$/.test(host);
}

export function hostnameOf(authority: string): string {
  return URL.parse(authority.includes("://") ? authority : `http://${authority}`)?.hostname ?? "";
}

/** Against DNS rebinding, and against pages that a browser on this machine has open. */
export function checkHostAndOrigin(
  { headers }: Request,
  url: URL,
  allowed: string[],
  { isPublic }: { isPublic: boolean },
): void {
  const isKnown = (name: string): boolean => isLoopback(name) || allowed.includes(name);
  const refuse = (header: string): HttpRefusal =>
    new HttpRefusal(
      403,
      new BrokerError("POLICY_DENIED", `The ${header} header names a host that this server does not answer for.`, {
        hint: "Start the server with --allowed-host NAME.",
      }),
    );
  const host = hostnameOf(headers.get("host") ?? url.host);
  // An address cannot be rebound.
  if (!isKnown(host) && !(isPublic && isIP(host.replace(/^\[|\]$/g, "")))) throw refuse("Host");
  const origin = headers.get("origin");
  if (origin !== null && hostnameOf(origin) !== host && !isKnown(hostnameOf(origin))) throw refuse("Origin");
}

export function checkRate(limiter: RateLimiter, key: string): void {
  if (limiter.admits(key)) return;
  const message = `More than ${limiter.perSecond} requests a second, the limit for each token.`;
  throw new HttpRefusal(
    429,
    new BrokerError("RATE_LIMITED", message, {
      hint: "Slow down, and use wait_sec instead of polling.",
      retryAfterSeconds: 1,
    }),
  );
}

export const ANYONE: Caller = { name: ANONYMOUS, user: ANONYMOUS, via: "http", scope: "rent" };

export function bearerToken({ headers }: Request): string | undefined {
  return /^Bearer +(\S{1,200})$/i.exec(headers.get("authorization") ?? "")?.[1];
}

async function readBounded({ body }: Request): Promise<string> {
  const parts: Uint8Array[] = [];
  let size = 0;
  // A client that is cut off while it sends would see a reset instead of the reason, so a moderate excess is read and dropped.
  for await (const part of body ?? []) {
    size += part.length;
    if (size <= MAX_REQUEST_BYTES) parts.push(part);
    else if (size > 4 * MAX_REQUEST_BYTES) break;
  }
  if (size > MAX_REQUEST_BYTES) throw new HttpRefusal(413, tooLarge());
  return fromUtf8(joinBytes(parts));
}

export async function readJson(request: Request): Promise<unknown> {
  const length = Number(request.headers.get("content-length") ?? NaN);
  if (length > 4 * MAX_REQUEST_BYTES) throw new HttpRefusal(413, tooLarge());
  const text = length <= MAX_REQUEST_BYTES ? await request.text() : await readBounded(request);
  return parseJson(text);
}

export function parseJson(text: string): unknown {
  const depthFault = tooDeep(text);
  if (depthFault) throw new HttpRefusal(400, depthFault, guessRequestId(text.slice(0, 512), text.slice(-512)));
  try {
    return JSON.parse(text);
  } catch {
    throw new HttpRefusal(400, invalidArgument("The body is not JSON.", "Send one JSON-RPC message."));
  }
}
