import type { Command } from "commander";
import { undrainTool } from "../../../tools/admin/drains.ts";
import { withSession } from "../../session.ts";

export function define(command: Command): void {
  command.argument("<host>", "as `gpubroker drain` lists it");
  withSession(command, async (session) => {
    session.report(
      await session.call(undrainTool, { host: command.args[0] }),
      ({ host, status }) => [status === "undrained" ? `${host} takes work again.` : `${host} was not drained.`],
    );
  });
}
