import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "../rig/needs.ts";
import { type Any, kill, read } from "../rig/util.ts";
import { World } from "../rig/world.ts";

/** Endings whose exit status says something else than what happened. */

async function pidAt(agent: Any, job: Any, gate: string): Promise<number> {
  return Number((await agent.logShows(job, new RegExp(`holding ${gate} (\\d+)`)))[1]);
}

test("a signal from outside is an interruption, however the script answers it", [], async (t) => {
  await using world = await World.local({ allow_subprocesses: true });
  const agent = await world.agent();
  const saver = world.script(`
    for number in (signal.SIGTERM, signal.SIGUSR1): signal.signal(number, lambda *_: sys.exit(0))
    if os.environ["GPU_BROKER_ATTEMPT"] == "1": hold("never")`);
  const wrapper = world.write("jobs/wrapper.sh", `set -e\npython ${saver}\necho done\n`);
  for (
    const [name, entry, signal] of [
      ["TERM to the script alone, which exits with 0", saver, "SIGTERM"],
      ["its checkpoint signal", saver, "SIGUSR1"],
      ["KILL to a shell script's command", wrapper, "SIGKILL"],
    ] as const
  ) {
    await t.step(name, async () => {
      const job = await agent.launch(entry, { max_restarts: 1, checkpoint_signal: "USR1" });
      kill(await pidAt(agent, job, "never"), signal);
      const { attempt, job_lifecycle, warnings } = await agent.wait(job);
      assert.deepEqual([attempt, job_lifecycle], [2, "succeeded"]);
      assert.match(warnings[0], /after WORKLOAD_INTERRUPTED/);
    });
  }

  await t.step("also for a job with no flag at all, whose next stage then does not start", async () => {
    const job = await agent.launch(saver);
    const next = await agent.launch(world.script("pass"), { after: [job.job_id] });
    kill(await pidAt(agent, job, "never"), "SIGTERM");
    const codes = [(await agent.wait(job)).error?.code, (await agent.wait(next)).error?.code];
    assert.deepEqual(codes, ["WORKLOAD_INTERRUPTED", "DEPENDENCY_FAILED"]);
  });

  await t.step("a TERM that a script sends to itself is none", async () => {
    await agent.succeed(world.script(`
      signal.signal(signal.SIGTERM, lambda *_: print("handled"))
      os.kill(os.getpid(), signal.SIGTERM)
      os.killpg(0, signal.SIGTERM)`));
  });

  await t.step(
    "a TERM that a script sends its own workers is none, nor is another signal that it handles",
    async () => {
      const script = world.script(`
      import multiprocessing
      signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
      signal.signal(signal.SIGCHLD, lambda *_: None)
      ready = multiprocessing.Event()
      worker = multiprocessing.get_context("fork").Process(target=lambda: (ready.set(), time.sleep(600)))
      worker.start(); ready.wait(); worker.terminate(); worker.join()
      assert worker.exitcode == 0`);
      assert.equal((await agent.succeed(script, { max_restarts: 1 })).attempt, 1);
    },
  );

  await t.step("a shell script that goes on after its command's death is warned of", async () => {
    for (const shell of ["bash", "sh"]) {
      const script = `#!/bin/${shell}\npython ${world.script("os.kill(os.getpid(), 9)")}\necho done\n`;
      const { warnings } = await agent.succeed(world.write(`jobs/${shell}.sh`, script));
      assert.match(warnings.at(-1), /went on after a command had died.*Killed/, shell);
    }
  });

  await t.step("Slurm's warning of the time limit means nothing on a plain host", async () => {
    const job = await agent.launch(world.script(`hold("usr2")`));
    await agent.logShows(job, /holding/);
    kill(world.local.supervisorOf(job), "SIGUSR2");
    await agent.succeed(world.script("pass"));
    world.release("usr2");
    assert.equal((await agent.wait(job)).job_lifecycle, "succeeded");
  });
});

test("a time-boxed job does not succeed with half a checkpoint", [], async (t) => {
  await using world = await World.local();
  const agent = await world.agent();
  const boxed = { time_limit_sec: 3, on_time_limit: "succeed" };
  const saving = (then: string) =>
    world.script(`
      def save(*_):
          print("half", file=open("checkpoint", "w"), flush=True)
          ${then}
      signal.signal(signal.SIGTERM, save)
      hold("never")`);

  await t.step("a crash while it saves is a failure, and a signal that it does not handle is named", async () => {
    const [crashed, deaf] = await Promise.all([
      agent.run(saving("os.abort()"), { ...boxed, queue: true }),
      agent.run(saving("pass"), { ...boxed, queue: true, checkpoint_signal: "USR2" }),
    ]);
    assert.deepEqual([crashed.job_lifecycle, crashed.error.code], ["failed", "JOB_FAILED"]);
    assert.match(deaf.warnings[0], /died of its USR2/);
  });

  await t.step("a host that goes down while it saves is an interruption", async () => {
    const job = await agent.launch(saving(`hold("saving")`), { ...boxed, grace_sec: 100 });
    const all = [await pidAt(agent, job, "saving"), world.local.supervisorOf(job), world.local.reaperOf(job)];
    for (const pid of all.toReversed()) kill(pid, "SIGSTOP");
    // Children go first, because the kernel wakes a stopped process whose parent dies.
    for (const pid of all) kill(pid);
    const { error, output_dir } = await agent.wait(job);
    assert.deepEqual([error?.code, read(join(output_dir, "checkpoint"))], ["WORKLOAD_INTERRUPTED", "half\n"]);
  });
});
