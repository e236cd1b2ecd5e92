import type { Command } from "commander";
import { drainTool, type DrainView, viewDrains } from "../../../tools/admin/drains.ts";
import { jobsTable } from "../../render/job_text.ts";
import type { Line } from "../../render/output.ts";
import { withSession } from "../../session.ts";

function drainLines({ host, since, reason, jobs, reservations }: DrainView): Line[] {
  const isEmpty = jobs.length + reservations.length === 0;
  return [
    `${host} is drained since ${since}${reason ? ` (${reason})` : ""}. ${
      isEmpty ? "Nothing runs on it." : "This goes on there:"
    }`,
    ...jobs.length ? jobsTable(jobs) : [],
    ...reservations.map(({ reservation_id, owner, model }) =>
      `${reservation_id}  ${model ? `the model ${model}` : owner}`
    ),
  ];
}

export function define(command: Command): void {
  command.argument("[host]", "a node of any project of the store; without it, the drained hosts are listed")
    .option("--reason <text>", "what waiting jobs are told");
  withSession(command, async (session) => {
    const [[host], { reason }] = [command.args, command.opts()];
    if (host !== undefined) return session.report(await session.call(drainTool, { host, reason }), drainLines);
    if (reason !== undefined) command.error("error: --reason needs a host");
    session.report(
      await session.call(viewDrains),
      ({ drains }) => drains.length ? drains.flatMap(drainLines) : ["No host is drained."],
    );
  });
}
