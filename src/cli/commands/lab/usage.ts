import type { Command } from "commander";
import { sum } from "../../../base/collections.ts";
import { printable, usd } from "../../../base/text.ts";
import { gpuHoursText } from "../../../overview/words.ts";
import { viewUsage } from "../../../tools/admin/usage.ts";
import { toolFlags } from "../../flags.ts";
import { csvLines } from "../../render/csv.ts";
import { print, styled } from "../../render/output.ts";
import { table } from "../../render/table.ts";
import { withSession } from "../../session.ts";

export function define(command: Command): void {
  const flags = toolFlags(command, viewUsage);
  command.option("--csv", "print CSV, for a spreadsheet");
  withSession(command, async (session) => {
    if (command.opts().csv && session.json) command.error("error: choose one of --csv and --json");
    const usage = await session.call(viewUsage, flags());
    const { since, by, rows } = usage;
    if (command.opts().csv) {
      // A name is cleaned first, because what is left of it may start a formula.
      const cells = rows.map((row) => [printable(row[by]!), row.gpu_hours, row.cost_usd, row.runs]);
      return print(...csvLines([[by, "gpu_hours", "cost_usd", "runs"], ...cells]));
    }
    const totalOf = (field: "gpu_hours" | "cost_usd"): number => sum(rows.map((row) => row[field]));
    session.report(usage, () =>
      rows.length === 0 ? [`Nothing has run since ${since}.`] : [
        ...table(
          [by.toUpperCase(), "GPU HOURS", "COST", "RUNS"],
          rows.map((row) => [row[by], gpuHoursText(row.gpu_hours), usd(row.cost_usd), row.runs]),
        ),
        styled("dim", `${gpuHoursText(totalOf("gpu_hours"))} GPU hours and ${usd(totalOf("cost_usd"))} since ${since}`),
      ]);
  });
}
