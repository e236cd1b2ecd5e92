import { formatDuration, numberText, shorten } from "../../base/text.ts";
import type { JobView } from "../../jobs/report/view.ts";
import { ownSettings } from "../../overview/parameters.ts";
import type { Mean } from "../../sweeps/means.ts";
import { countsText, type SweepView } from "../../sweeps/view.ts";
import { viewLeaders } from "../../tools/shell/views.ts";
import type { Session } from "../session.ts";
import {
  argsText,
  differingArgs,
  jobLines,
  lifecycleText,
  ownerText,
  sparkline,
  stateText,
  waitingForText,
  warningLines,
} from "./job_text.ts";
import { errorLines, type Line, styled } from "./output.ts";
import { table } from "./table.ts";

function meanText({ value, spread, count, total }: Mean): string | null {
  return value === null
    ? null
    : `${numberText(value)}${spread === null ? "" : ` ± ${numberText(spread)}`} (${count} of ${total})`;
}

/** The sweep, and its leaderboard. */
export async function sweepLines(session: Session, view: SweepView): Promise<Line[]> {
  const { leaders } = await session.call(viewLeaders, { sweep_id: view.sweep_id });
  const allArgs = leaders.map(({ args }) => args);
  const shownArgs = view.average_over
    ? ownSettings(allArgs, view.average_over).map((settings) => settings.join(" "))
    : differingArgs(allArgs).map(argsText);
  const rows = leaders.map(({ job, points: ranked, value, mean }, index) => {
    const points = ranked ?? [];
    const curve = sparkline(points.filter((_, at) => at % Math.ceil(points.length / 12) === 0));
    return [
      index + 1,
      mean ? meanText(mean) : ranked ? numberText(value) : null,
      curve,
      job.job_id,
      lifecycleText(job),
      formatDuration(job.runtime_sec ?? 0),
      shorten(shownArgs[index], 600),
    ];
  });
  return [
    [
      styled("bold", view.sweep_id),
      view.name ? ` [${view.name}] ` : " ",
      ownerText(view),
      stateText(view.state),
      `, ${countsText(view)}${view.seed === undefined ? "" : ` (seed ${view.seed})`}`,
    ],
    ...(view.note ? [`# ${view.note}`] : []),
    ...(view.waiting_for ? [waitingForText(view.waiting_for)] : []),
    ...(rows.length
      ? table(
        [
          "#",
          `${view.average_over ? "mean " : ""}${view.rank_by === "best" ? "best " : ""}${view.metric}`,
          `(${view.goal})`,
          "JOB",
          "STATE",
          "TIME",
          "ARGS",
        ],
        rows,
      )
      : []),
    ...warningLines(view.warnings),
    ...(view.error ? errorLines(view.error) : []),
  ];
}

export async function reportJobOrSweep(session: Session, result: JobView | SweepView): Promise<void> {
  const lines = "job_id" in result ? jobLines(result) : await sweepLines(session, result);
  session.report(result, () => lines);
}
