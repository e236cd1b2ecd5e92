import type { Command } from "commander";
import type { JobView } from "../../../jobs/report/view.ts";
import { countsText, type SweepView } from "../../../sweeps/view.ts";
import { waitForJobs } from "../../../tools/jobs/wait_for_jobs.ts";
import { toolFlags } from "../../flags.ts";
import { showProgress } from "../../follow.ts";
import { jobsTable, troubleLines, waitingForText } from "../../render/job_text.ts";
import { Exit, progress } from "../../render/output.ts";
import { rentalLines } from "../../render/rental_text.ts";
import { sweepLines } from "../../render/sweep_text.ts";
import { type Session, withSession } from "../../session.ts";

type Waited = Awaited<ReturnType<typeof waitForJobs.run>>;

function sweepProgress(sweep: SweepView): string {
  const { counts: { queued, running }, waiting_for } = sweep;
  return countsText(sweep) + (waiting_for && !queued && !running ? `; ${waitingForText(waiting_for)}` : "");
}

/** Unlike the tool, waits for as long as it takes, unless `waitSec` says otherwise. */
export async function waitWithProgress(
  session: Session,
  ids: string[],
  { until, waitSec }: { until?: string; waitSec?: number } = {},
): Promise<Waited> {
  const deadline = Date.now() + (waitSec ?? Infinity) * 1000;
  while (true) {
    const wait_sec = Math.max(0, Math.min(1, (deadline - Date.now()) / 1000));
    const calling = session.callForAll(waitForJobs, { job_ids: ids, until, wait_sec }, "jobs");
    const result = await (Date.now() < deadline ? session.unlessAway(calling) : calling);
    if (!result) continue;
    if (result.done || Date.now() >= deadline) return result;
    const starting = result.rentals.find(({ waiting_for }) => waiting_for);
    const over = result.jobs.filter(({ outputs }) => outputs && outputs !== "pending");
    if (starting) progress(`${starting.node_id}: ${starting.waiting_for}`);
    else if (ids.length === 1 && result.sweeps.length) progress(sweepProgress(result.sweeps[0]));
    else if (ids.length === 1 && result.jobs.length) showProgress(result.jobs[0] as JobView);
    else progress(`${over.length} of ${ids.length} done`);
  }
}

export function define(command: Command): void {
  command.argument("<id...>", "ids, or their last characters");
  command.addHelpText(
    "after",
    "\nExits 0 if what it waited for succeeded.",
  );
  toolFlags(command, waitForJobs, {
    only: ["until", "wait_sec"],
    descriptions: { wait_sec: "Default: as long as it takes" },
  });
  withSession(command, async (session) => {
    const result = await waitWithProgress(session, command.args, command.opts());
    const boards = await Promise.all(result.sweeps.map((sweep) => sweepLines(session, sweep)));
    session.report(result, ({ jobs, rentals }) => [
      ...boards.flat(),
      ...(jobs.length ? jobsTable(jobs) : []),
      ...jobs.flatMap((job) => {
        const lines = troubleLines(job as JobView);
        return lines.length && jobs.length > 1
          ? [`${job.job_id}${job.name ? ` [${job.name}]` : ""}:`, ...lines]
          : lines;
      }),
      ...rentals.flatMap(rentalLines),
    ]);
    const failures = [
      ...result.jobs.filter(({ outputs, job_lifecycle }) =>
        outputs === "lost" || (outputs && job_lifecycle !== "succeeded")
      ),
      ...result.sweeps.filter(({ state, counts: { succeeded = 0 }, pruned = 0, total }) =>
        state !== "active" && (succeeded === 0 || succeeded + pruned !== total)
      ),
      ...result.rentals.filter(({ state }) => state !== "ready" && state !== "starting"),
    ];
    if (!result.done || failures.length) throw new Exit(1);
  });
}
