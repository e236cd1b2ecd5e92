import type { Command } from "commander";
import type { LogCursor } from "../../../jobs/report/follow_log.ts";
import type { JobView } from "../../../jobs/report/view.ts";
import { viewJob } from "../../../tools/dashboard/view_job.ts";
import { manageGpuJob } from "../../../tools/jobs/manage_gpu_job.ts";
import { runPythonOnGpu } from "../../../tools/jobs/run_python_on_gpu.ts";
import { viewLaunch } from "../../../tools/shell/views.ts";
import { toolFlags } from "../../flags.ts";
import { exitStatusOf, INTERRUPTED, printLog, summaryLines } from "../../follow.ts";
import { onPlaceText, waitingForText, warningLines } from "../../render/job_text.ts";
import { Exit, note, printJson, progress } from "../../render/output.ts";
import { canPrompt, choose } from "../../render/prompt.ts";
import { type Session, withSession } from "../../session.ts";
import { launchInput, mentionWorkingFolder } from "./launch_words.ts";

/** Follows a job to its end, and exits with its status. Ctrl-C asks what to do; it never stops a job by itself. */
export async function attach(session: Session, launched: JobView): Promise<never> {
  const jobId = launched.job_id;
  let [job, cursor]: [JobView, LogCursor] = [launched, { offset: 0 }];
  while (true) {
    const interruption = new AbortController();
    const onInterrupt = (): void => interruption.abort();
    Deno.addSignalListener("SIGINT", onInterrupt);
    const followed = await printLog(session, jobId, cursor, interruption.signal)
      .finally(() => Deno.removeSignalListener("SIGINT", onInterrupt));
    [job, cursor] = [followed.job ?? job, followed.cursor];
    if (!interruption.signal.aborted) {
      if (session.json) printJson({ status: "launched", ...job });
      else note(...summaryLines(job));
      throw new Exit(exitStatusOf(job));
    }
    const choices = { detach: "Detach, and leave it running", stop: "Stop the job", watch: "Keep watching" };
    const choice = (canPrompt() && await choose(`What about ${jobId}?`, choices)) || "detach";
    if (choice === "stop") await session.call(manageGpuJob, { action: "stop", job_id: jobId });
    if (choice !== "detach") continue;
    if (session.json) printJson({ status: "launched", ...job });
    note(`The job goes on. \`gpubroker logs -f ${jobId}\` follows it, and \`gpubroker stop ${jobId}\` ends it.`);
    throw new Exit(INTERRUPTED);
  }
}

/** Shows what the launch made at `since` is waiting for, such as an upload. Its call returns only afterwards. */
async function showLaunch(session: Session, since: number): Promise<void> {
  const { waiting_for } = await session.call(viewLaunch, { within_ms: Date.now() - since });
  if (waiting_for) progress(waitingForText(waiting_for));
}

/** The warnings about the launch itself. The job's own are shown when it ends. */
async function launchWarnings(session: Session, { job_id, warnings = [] }: JobView): Promise<string[]> {
  const own = warnings.length ? (await session.call(viewJob, { job_id })).warnings : undefined;
  return warnings.filter((warning) => !own?.includes(warning));
}

export function define(command: Command): void {
  command.argument("[script]", "a .py or .sh file under script_roots, or one of allowed_commands").argument(
    "[args...]",
    "for the script; put -- before them",
  )
    .option("--detach", "print the job's id and return");
  const flags = toolFlags(command, runPythonOnGpu, { omit: ["script_path", "args"] });
  command.showHelpAfterError("Arguments for the script go after --, as in: gpubroker run jobs/train.py -- --lr 0.01");
  withSession(command, async (session) => {
    const [input, began] = [launchInput(command, flags()), Date.now()];
    mentionWorkingFolder(session);
    // If the store fails, the launch itself says so.
    const showing = setInterval(() => showLaunch(session, began).catch(() => {}), 500);
    const job = await session.call(runPythonOnGpu, input).finally(() => clearInterval(showing));
    note(...warningLines(command.opts().detach ? job.warnings : await launchWarnings(session, job)));
    if (!command.opts().detach) await attach(session, job);
    if (!session.json) {
      note(job.waiting_for ? waitingForText(job.waiting_for) : job.job_lifecycle + onPlaceText(job));
    }
    session.report(job, () => [job.job_id]);
  });
}
