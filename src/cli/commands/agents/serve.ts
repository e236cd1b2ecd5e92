import type { Command } from "commander";
import { Memo } from "../../../base/collections.ts";
import type { Broker } from "../../../broker/broker.ts";
import { openDemo } from "../../../broker/demo.ts";
import { handOver } from "../../../broker/keeper/reconcile.ts";
import { openBroker, type OpenOptions } from "../../../broker/open.ts";
import { locatePolicy } from "../../../policy/locate.ts";
import { inWorktreeOf } from "../../../policy/worktree.ts";
import { findLink, type Link } from "../../../remote/link.ts";
import { allowedHostFlag, parseNumber } from "../../flags.ts";
import { preload } from "../../preload.ts";

/** A wrong address fails each call with its reason, which an agent can read, and not the start. */
async function serveThrough(link: Link): Promise<void> {
  const [{ serveOverStdio }, { RemoteBroker }] = await Promise.all([
    import("../../../mcp/stdio.ts"),
    import("../../../remote/remote_broker.ts"),
    preload(),
  ]);
  let remote: InstanceType<typeof RemoteBroker> | undefined;
  await serveOverStdio((tool, input, context) => (remote ??= new RemoteBroker(link)).call(tool, input, context));
  await remote?.close();
}

export function define(command: Command): void {
  command.option("--stdio", "for a client that starts the server itself")
    .option(
      "--http",
      "MCP at /mcp, models at /v1, the dashboard at /ui, and remote gpubrokers; needs GPU_BROKER_SECRET",
    )
    .option("--listen <addr:port>", "where to listen", "127.0.0.1:8000")
    .addOption(allowedHostFlag())
    .option("--tls-cert <file>", "a PEM certificate chain")
    .option("--tls-key <file>", "its PEM key")
    .option("--no-auth", "ask for no token; loopback only")
    .option("--rate-limit <n>", "requests a second for each token; 0 for no limit", parseNumber, 100)
    .option("--demo", "a scratch project on simulated nodes; needs no policy or GPU, and implies --no-auth")
    .option("--config <file>", "the policy; default: found upward from here")
    .action(async () => {
      const { stdio, http, demo, config: named } = command.optsWithGlobals();
      const config = named && stdio ? inWorktreeOf(Deno.cwd(), locatePolicy(named, Deno.cwd())!) : named;
      if (stdio === http) command.error("error: choose one of --stdio and --http");
      const link = stdio && !demo && findLink(config, Deno.cwd());
      if (link) return await serveThrough(link);
      if (demo && config) {
        command.error("error: --demo has a policy of its own, so it cannot be combined with --config");
      }
      // Opened on demand, and again after a failure, so that a store that is down does not stop the server.
      const opened = new Memo<Broker>();
      let broker: () => Promise<Broker>;
      const opener = (options: OpenOptions): typeof broker =>
        broker = () => opened.get("broker", () => demo ? openDemo(options) : openBroker({ ...options, config }));
      if (http) {
        await preload();
        await (await import("./serve_http.ts")).serveHttp(command, opener);
      } else {
        const served = (await import("../../../mcp/stdio.ts")).serveOwnBroker(opener({}));
        broker!().then(handOver).finally(preload).catch(() => {});
        await served;
      }
      await broker!().then((open) => open.close(), () => {});
    });
}
