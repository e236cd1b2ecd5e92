import { usd } from "../../../base/text.ts";
import { isLoopback } from "../../../http/gate.ts";
import type { Description } from "../../../remote/remote_broker.ts";

/** What `init` and `doctor` say of a server. */

export const REFUSES_UPLOADS =
  "The server's policy lacks accept_uploads = true, so it runs none of this checkout's code.";

export function accountText({ user, scope, project, max_gpus, max_usd }: Description): string {
  const quotas = [max_gpus !== undefined && `max_gpus ${max_gpus}`, max_usd !== undefined && `max_usd ${usd(max_usd)}`];
  return `${user} in ${project} (${[`scope ${scope}`, ...quotas].filter(Boolean).join(", ")})`;
}

export function plainHttpWarning(server: string): string[] {
  const { protocol, hostname } = new URL(server);
  return protocol === "http:" && !isLoopback(hostname)
    ? ["This is plain HTTP, so others on the network can read your token and your code."]
    : [];
}
