import type { Command } from "commander";
import { Memo } from "../base/collections.ts";
import { openDemo } from "../broker/demo.ts";
import { type Broker, openBroker } from "../broker/open.ts";
import { handOver } from "../broker/reconcile.ts";
import { serveOverStdio } from "../mcp/stdio.ts";

export function define(command: Command): void {
  command.option("--stdio", "for a client that starts the server itself")
    .option("--demo", "a scratch project on simulated nodes; needs no policy or GPU")
    .option("--config <file>", "the policy; default: found upward from here")
    .action(async () => {
      const { stdio, demo, config } = command.optsWithGlobals();
      if (!stdio) command.error("error: choose --stdio");
      if (demo && config) {
        command.error("error: --demo has a policy of its own, so it cannot be combined with --config");
      }
      const opened = new Memo<Broker>();
      const broker = (): Promise<Broker> => opened.get("broker", () => demo ? openDemo() : openBroker({ config }));
      const served = serveOverStdio(broker);
      broker().then(handOver, () => {});
      await served;
      await broker().then((open) => open.close(), () => {});
    });
}
