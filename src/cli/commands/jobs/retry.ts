import type { Command } from "commander";
import { CHANGEABLE } from "../../../jobs/submit/retry.ts";
import { manageGpuJob } from "../../../tools/jobs/manage_gpu_job.ts";
import { jobParameters } from "../../../tools/parameters.ts";
import { toolFlags } from "../../flags.ts";
import { reportJobOrSweep } from "../../render/sweep_text.ts";
import { withSession } from "../../session.ts";
import { inputsFromHere } from "./launch_words.ts";

/** The tool's own are short, to save an agent's context. A launch's defaults do not hold here. */
const DESCRIPTIONS = {
  ...Object.fromEntries(
    Object.entries(jobParameters).map((
      [name, { description = "" }],
    ) => [name, description.replace(/(\. )?Default\b.*/, "")]),
  ),
  host: "Another host",
  queue: "Wait in line for a GPU",
  on_time_limit: "What reaching the limit means",
  args: "In place of the earlier ones",
  inputs: "In place of the earlier ones",
};

export function define(command: Command): void {
  command.argument("<id>", "an id, or its last characters")
    .argument("[args...]", "in place of the earlier arguments; put -- before them")
    .option("--detach", "return at once, as it does anyway");
  const flags = toolFlags(command, manageGpuJob, {
    only: ["queue", "args", ...CHANGEABLE],
    descriptions: DESCRIPTIONS,
  });
  withSession(command, async (session) => {
    const [job_id, ...words] = command.args;
    if (words.length && !Deno.args.includes("--")) {
      command.error("error: retry takes one id. Put -- before the job's new arguments");
    }
    // A bare -- at the end asks for no arguments at all.
    const args = words.length || Deno.args.at(-1) === "--" ? { args: words } : {};
    // So does `--resume-args=`.
    const resuming = command.opts().resumeArgs?.join() === "" ? { resume_args: [] } : {};
    const input = { ...inputsFromHere(flags()), ...args, ...resuming, action: "retry", job_id };
    await reportJobOrSweep(session, await session.call(manageGpuJob, input));
  });
}
