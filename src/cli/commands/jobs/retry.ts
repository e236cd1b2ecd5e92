import type { Command } from "commander";
import { CHANGEABLE } from "../../../jobs/submit/retry.ts";
import { manageGpuJob } from "../../../tools/jobs/manage_gpu_job.ts";
import { toolFlags } from "../../flags.ts";
import { reportJobOrSweep } from "../../render/sweep_text.ts";
import { withSession } from "../../session.ts";
import { inputsFromHere } from "./launch_words.ts";

export function define(command: Command): void {
  command.argument("<id>", "an id, or its last characters")
    .argument("[args...]", "in place of the earlier arguments; put -- before them")
    .option("--detach", "return at once, as it does anyway");
  const flags = toolFlags(command, manageGpuJob, {
    only: ["queue", "args", ...CHANGEABLE],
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
