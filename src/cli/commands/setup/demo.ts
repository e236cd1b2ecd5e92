import type { Command } from "commander";
import { join } from "node:path";
import { removeIfExists } from "../../../base/paths.ts";
import type { Broker } from "../../../broker/broker.ts";
import { openDemo } from "../../../broker/demo.ts";
import { orError } from "../../../errors/error.ts";
import { runPythonOnGpu } from "../../../tools/jobs/run_python_on_gpu.ts";
import { checkGpus } from "../../../tools/nodes/check_gpus.ts";
import { exitStatusOf, printLog, summaryLines } from "../../follow.ts";
import { Exit, note, styled } from "../../render/output.ts";
import { Session } from "../../session.ts";

async function openScratch(scratch: string): Promise<Broker> {
  // The command stays for as long as its jobs run, so it needs no detached keeper.
  const options = { folder: join(scratch, "project"), stateFolder: join(scratch, "state"), isKeeper: true };
  const real = await openDemo({ ...options, realGpu: true });
  const seen = await orError(new Session(real, false).call(checkGpus, { samples: 1 }));
  const gpus = "gpus" in seen ? seen.gpus : [];
  const free = gpus.find(({ availability }) => availability === "available");
  if (free) return note(`Using this machine's ${free.name}.`), real;
  await real.close();
  note(
    styled(
      "yellow",
      `This machine has no ${
        gpus.length ? "free " : ""
      }GPU, so the node is simulated. The job, the lease and the guard are real.`,
    ),
  );
  return await openDemo(options);
}

export function define(command: Command): void {
  command.option("--ui", "run a small sweep instead, and serve the dashboard until Ctrl-C")
    .option("--listen <addr:port>", "with --ui: where to listen")
    .option("--json", "print one JSON value");
  command.action(async ({ ui, listen, json = false }) => {
    if (listen && !ui) command.error("error: --listen needs --ui");
    const scratch = Deno.makeTempDirSync({ prefix: "gpubroker-demo-" });
    const session = new Session(await openScratch(scratch), json);
    try {
      if (ui) return await (await import("./demo_ui.ts")).showDashboard(session, command);
      note(styled("dim", "$ gpubroker run jobs/train.py"));
      const { job_id } = await session.call(runPythonOnGpu, { script_path: "jobs/train.py", time_limit_sec: 300 });
      const job = (await printLog(session, job_id, { offset: 0 })).job!;
      session.report(
        job,
        () => [...summaryLines({ ...job, outputs: undefined }), "", "Next: `gpubroker init` in your own project."],
      );
      throw new Exit(exitStatusOf(job));
    } finally {
      await session.broker.close();
      removeIfExists(scratch);
    }
  });
}
