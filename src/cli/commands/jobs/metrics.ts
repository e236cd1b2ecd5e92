import type { Command } from "commander";
import { STEP_NAMES } from "../../../jobs/metrics/reader.ts";
import { readJobMetrics } from "../../../tools/jobs/read_job_metrics.ts";
import { viewBriefs } from "../../../tools/shell/views.ts";
import { toolFlags } from "../../flags.ts";
import { argsText, differingArgs, warningLines } from "../../render/job_text.ts";
import { styled } from "../../render/output.ts";
import { plot } from "../../render/plot.ts";
import { withSession } from "../../session.ts";

const PLOTTED_POINTS = 200;

export function define(command: Command): void {
  command.argument("<id...>", "jobs or sweeps: their names, their ids, or the ids' last characters");
  const flags = toolFlags(command, readJobMetrics, { omit: ["job_ids"] });
  withSession(command, async (session) => {
    const input = { points: session.json ? undefined : PLOTTED_POINTS, ...flags(), job_ids: command.args };
    const result = await session.callForAll(readJobMetrics, input, "series");
    const ids = [...new Set(result.series.map(({ job_id }) => job_id))];
    const { jobs } = await session.call(viewBriefs, { job_ids: ids });
    const shownArgs = differingArgs(jobs.map(({ args }) => args));
    const labels = new Map(
      jobs.map(({ job_id, name }, at) => [job_id, [job_id, name, argsText(shownArgs[at])].filter(Boolean).join("  ")]),
    );
    session.report(result, ({ series, warnings }) => {
      const asked = series.filter(({ name }) => command.opts().names || !STEP_NAMES.includes(name));
      const plots = [...Map.groupBy(asked, ({ name }) => name)].flatMap(([name, curves]) => [
        styled("bold", name),
        ...plot(curves.map(({ job_id, points }) => ({ label: labels.get(job_id)!, points }))),
        "",
      ]);
      return [...(plots.length ? plots.slice(0, -1) : ["No metrics."]), ...warningLines([...new Set(warnings)])];
    });
  });
}
