import { constants } from "node:os";
import { formatDuration, printable, usd } from "../base/text.ts";
import type { LogCursor, LogPiece } from "../jobs/report/follow_log.ts";
import type { JobView } from "../jobs/report/view.ts";
import { followJob } from "../tools/shell/follow_job.ts";
import {
  lifecycleText,
  metricsText,
  nearPath,
  onPlaceText,
  outputsText,
  troubleLines,
  waitingForText,
} from "./render/job_text.ts";
import { clearProgress, type Line, note, progress, write } from "./render/output.ts";
import type { Session } from "./session.ts";

export function showProgress(job: JobView): void {
  if (job.waiting_for) progress(waitingForText(job.waiting_for));
  else if (job.host_error) progress(`${job.host_error.code}: ${job.host_error.message}`);
  else if (job.outputs_error) progress(`outputs pending: ${job.outputs_error.message}`);
  else if (job.outputs_progress) progress(`outputs ${outputsText(job)}`);
  else clearProgress();
}

function showPiece({ json }: Session, job: JobView, piece: LogPiece): void {
  if (piece.kind === "started") {
    note(
      job.job_id + onPlaceText(job),
      ...(job.left_behind ? [`left behind: ${job.left_behind.join(", ")}`] : []),
    );
  } else if (piece.kind === "ended") note(`attempt ${piece.attempt} ended${piece.code ? `: ${piece.code}` : ""}`);
  else {
    clearProgress();
    // Carriage returns are kept, so that progress bars still move.
    const text = piece.text.split("\r").map(printable).join("\r");
    // With --json, stdout is for the result alone. A build's output is never the job's.
    write(json || piece.kind === "build" ? Deno.stderr : Deno.stdout, text);
  }
}

/** Prints the log from the cursor until the job is done or `signal` aborts. Returns where it got to, and the job if it has been seen. */
export async function printLog(
  session: Session,
  job_id: string,
  cursor: LogCursor,
  signal?: AbortSignal,
): Promise<{ job?: JobView; cursor: LogCursor }> {
  let job: JobView | undefined;
  while (!signal?.aborted) {
    const step = await session.unlessAway(session.call(followJob, { job_id, cursor }, { signal }), signal);
    if (!step) continue;
    [job, cursor] = [step.job, step.cursor];
    for (const piece of step.pieces) showPiece(session, job, piece);
    showProgress(job);
    if (step.done) break;
  }
  clearProgress();
  return { job, cursor };
}

export function summaryLines(job: JobView): Line[] {
  const time = job.runtime_sec === null ? "" : ` in ${formatDuration(job.runtime_sec)}`;
  const cost = job.cost_usd > 0 ? ` for ${usd(job.cost_usd)}` : "";
  const why = job.job_lifecycle === "succeeded" && job.stop_reason === "time_limit" ? " at its time limit" : "";
  return [
    [lifecycleText(job), `${why}${time}${cost}  ${metricsText(job.metrics)}`.trimEnd()],
    ...(job.outputs === "home" && job.runtime_sec !== null ? [`outputs: ${nearPath(job.output_dir)}`] : []),
    ...troubleLines(job),
  ];
}

/** The job's own exit status, as a shell would give it, and never 0 for a job that did not succeed. */
export function exitStatusOf({ job_lifecycle, outcome, outputs }: JobView): number {
  if (job_lifecycle === "succeeded") return outputs === "pending" || outputs === "lost" ? 1 : 0;
  return outcome?.exit_code || (outcome?.signal ? 128 + Number(outcome.signal) : 1);
}

export const INTERRUPTED = 128 + constants.signals.SIGINT;
