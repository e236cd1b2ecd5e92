import { BrokerError, messageOf } from "../errors/error.ts";

export interface ListenOptions {
  hostname: string;
  /** 0 for any that is free. */
  port: number;
  tls?: { cert: string; key: string };
}

/** Where a request comes from. */
export interface Peer {
  remote: string;
  /** Resolves once the answer has been sent, or the client has left. */
  completed: Promise<void>;
}

export type Route = (request: Request, peer: Peer) => Promise<Response>;

/** Starts a server. `origin` is its address, with the port that it got. */
export function listen(
  { hostname, port, tls }: ListenOptions,
  route: Route,
): { server: Deno.HttpServer; origin: string } {
  try {
    const server = Deno.serve(
      { hostname, port, ...tls, onListen: () => {} },
      (request, { remoteAddr, completed }) =>
        route(request, { remote: remoteAddr.hostname, completed: completed.catch(() => {}) }),
    );
    const host = hostname.includes(":") ? `[${hostname}]` : hostname;
    return { server, origin: `${tls ? "https" : "http"}://${host}:${server.addr.port}` };
  } catch (cause) {
    const orFiles = tls ? ", and check that the certificate and the key are PEM files that belong together" : "";
    throw new BrokerError("INVALID_ARGUMENT", `Cannot listen on ${hostname}:${port}: ${messageOf(cause)}`, {
      hint: `Choose another address with --listen${orFiles}.`,
    });
  }
}
