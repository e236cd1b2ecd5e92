import type { Command } from "commander";
import { allowedHostFlag } from "../../flags.ts";
import { addressOf } from "../../listening.ts";
import { note } from "../../render/output.ts";
import { interruption, serveDashboard } from "../../serve_dashboard.ts";
import { withSession } from "../../session.ts";

export function define(command: Command): void {
  command.option("--listen <addr:port>", "where to listen; default: 127.0.0.1:8642, or a free port if that is in use")
    .addOption(allowedHostFlag());
  withSession(command, async (session) => {
    const { listen, allowedHost } = command.opts();
    if (session.remote && listen === undefined) {
      await session.remote.describe();
      if (!session.json) note("The server has the dashboard. Open this address, and paste your token there.");
      return session.report({ url: `${session.remote.server}/ui` }, ({ url }) => [url]);
    }
    const { broker, json } = session;
    if (allowedHost && !listen) command.error("error: --allowed-host needs --listen");
    const address = listen === undefined ? undefined : addressOf(command, listen);
    broker.policy.requirePath();
    await serveDashboard(broker, { address, json, until: interruption() });
  });
}
