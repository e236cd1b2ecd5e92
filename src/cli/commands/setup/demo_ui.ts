import type { Command } from "commander";
import { dirname, join } from "node:path";
import { runKeeper } from "../../../broker/keeper/keeper.ts";
import { manageGpuJob } from "../../../tools/jobs/manage_gpu_job.ts";
import { runPythonOnGpu } from "../../../tools/jobs/run_python_on_gpu.ts";
import { runSweep } from "../../../tools/jobs/run_sweep.ts";
import { waitForJobs } from "../../../tools/jobs/wait_for_jobs.ts";
import { viewActive } from "../../../tools/shell/views.ts";
import { addressOf } from "../../listening.ts";
import { interruption, serveDashboard } from "../../serve_dashboard.ts";
import type { Session } from "../../session.ts";

const SCRIPT = "jobs/train.py";
const WATCHABLE = ["--epochs", "40", "--pause", "0.2"];

/** A night in small: a baseline, an edit that beats it, a typing mistake, and a sweep. */
async function submitWork(session: Session): Promise<void> {
  const common = { script_path: SCRIPT, time_limit_sec: 300 };
  const run = (name: string, note: string, args: string[]): Promise<unknown> =>
    session.call(runPythonOnGpu, { ...common, name, note, args: [...WATCHABLE, ...args], queue: true });
  await run("baseline", "A first try", ["--lr", "0.01"]);
  const path = join(dirname(session.broker.policy.requirePath()), SCRIPT);
  Deno.writeTextFileSync(path, Deno.readTextFileSync(path).replace("spirals(400)", "spirals(800)"));
  await run("more-data", "Twice the points, and a higher rate", ["--lr", "0.03"]);
  await run("typo", "A misspelt flag", ["--widht", "48"]);
  await session.call(runSweep, {
    ...common,
    name: "rate-and-width",
    note: "Which rate suits which width?",
    args: WATCHABLE,
    grid: { "--lr": [0.003, 0.01, 0.03, 0.1], "--width": [8, 16, 32] },
    metric: "loss",
  });
}

async function stopWork(session: Session): Promise<void> {
  const { ids } = await session.call(viewActive);
  for (const job_id of ids) await session.call(manageGpuJob, { action: "stop", job_id, grace_sec: 0 });
  for (const id of ids) await session.call(waitForJobs, { job_ids: [id], wait_sec: 20 });
}

/** Serves the dashboard of a scratch project while its jobs run, and ends those that are left when it is interrupted. */
export async function showDashboard(session: Session, command: Command): Promise<void> {
  const { listen } = command.opts();
  const address = listen ? addressOf(command, listen) : undefined;
  const [until, leaving] = [interruption(), new AbortController()];
  const keeper = runKeeper({ ...session.broker, draining: leaving.signal }, { isResident: true });
  try {
    await submitWork(session);
    await serveDashboard(session.broker, { address, json: session.json, until });
  } finally {
    await stopWork(session).finally(() => leaving.abort());
    await keeper;
  }
}
