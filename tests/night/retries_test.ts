import assert from "node:assert/strict";
import { test } from "../rig/needs.ts";
import { type Any } from "../rig/util.ts";
import { World } from "../rig/world.ts";

const retry = (agent: Any, job_id: string, changes = {}) =>
  agent.call("manage_gpu_job", { action: "retry", job_id, ...changes });
const sweepEnded = async (world: World, id: string) =>
  JSON.parse((await world.cli(["wait", "--json", id])).stdout).sweeps[0];

test("a retry changes what it is told to, and no more", [], async (t) => {
  await using world = await World.local({ allowed_commands: ["echo"], allow_subprocesses: true });
  const agent = await world.agent();

  await t.step("a command keeps its own words", async () => {
    const job = await agent.wait(await agent.call("run_python_on_gpu", { command: ["echo", "go"], args: ["1"] }));
    for (const value of ["2", "3"]) {
      await retry(agent, job.job_id, { args: [value] });
      assert.equal((await agent.wait(job)).log_tail, `go ${value}`);
    }
    assert.match((await world.cli(["retry", job.job_id, job.job_id])).stderr, /retry takes one id/);
  });

  await t.step("resume_args that name a checkpoint which was never written can be taken away", async () => {
    const script = world.script(`
      if os.environ["GPU_BROKER_ATTEMPT"] == "1": os.kill(os.getpid(), 9)
      for name in sys.argv[1:]: open(name)`);
    const job = await agent.run(script, { max_restarts: 1, resume_args: ["last.ckpt"] });
    assert.deepEqual(job.resume_args, ["last.ckpt"]);
    assert.match(job.error.hint, /resume_args name "last.ckpt"/);
    await world.json(["retry", job.job_id, "--resume-args=", "--priority", "high"]);
    const { job_lifecycle, priority } = await agent.wait(job);
    assert.deepEqual([job_lifecycle, priority], ["succeeded", "high"]);
  });

  await t.step("a stopped sweep goes on, and one with nothing to repeat says so", async () => {
    const script_path = world.script(`hold("sweep")`);
    const { sweep_id } = await agent.call("run_sweep", { script_path, grid: { n: [1, 2, 3] } });
    await agent.stop({ job_id: sweep_id });
    assert.deepEqual((await sweepEnded(world, sweep_id)).counts, { cancelled: 3 });
    world.release("sweep");
    await retry(agent, sweep_id);
    assert.deepEqual((await sweepEnded(world, sweep_id)).counts, { succeeded: 3 });
    assert.match((await retry(agent, sweep_id)).warnings[0], /none is repeated/);
    const [own] = (await agent.call("list_gpu_jobs", { sweep_id })).jobs;
    await agent.refused("INVALID_ARGUMENT", "manage_gpu_job", {
      action: "retry",
      job_id: sweep_id,
      inputs: [own.job_id],
    });
  });

  await t.step("two retries cannot close a circle", async () => {
    const script = world.script(`open(sys.argv[1], "w").close()`);
    const a = await agent.succeed(script, { args: ["a"] });
    const b = await agent.succeed(script, { args: ["b"], inputs: [a.job_id] });
    await agent.launch(world.script(`hold("circle")`), { gpu_count: 2 });
    await retry(agent, a.job_id, { inputs: [b.job_id], queue: true });
    await agent.refused("INVALID_ARGUMENT", "manage_gpu_job", { action: "retry", job_id: b.job_id, queue: true });
    world.release("circle");
    assert.equal((await agent.wait(a)).job_lifecycle, "succeeded");
  });
});

test("a stage never starts with the files of an input that has failed since it was named", [], async (t) => {
  await using world = await World.local({}, { gpus: 3 });
  const agent = await world.agent();
  const writing = (text: string) => `open("data", "w").write("${text}")`;
  const reader = world.script(`print(open("data").read())`);

  await t.step("an input that had succeeded, and whose retry fails", async () => {
    const script = world.script(writing("first"));
    const [prepare, gate] = [await agent.succeed(script), await agent.launch(world.script(`hold("gate")`))];
    const train = await agent.launch(reader, { inputs: [prepare.job_id], after: [gate.job_id] });
    world.write(script, `${writing("half")}\nraise SystemExit(1)`);
    await retry(agent, prepare.job_id);
    world.release("gate");
    assert.equal((await agent.wait(train)).error.code, "DEPENDENCY_FAILED");
    world.write(script, writing("second"));
    await retry(agent, prepare.job_id);
    assert.equal((await agent.wait(train)).log_tail, "second");
  });

  await t.step("an input that failed at once, before the later stages were submitted", async () => {
    const script = world.script("import nothing");
    const prepare = await agent.run(script);
    const train = await agent.launch(world.script("pass"), { inputs: [prepare.job_id] });
    const [evaluate, unwanted] = [
      await agent.launch(reader, { inputs: [train.job_id] }),
      await agent.launch(reader, { inputs: [train.job_id] }),
    ];
    const { sweep_id } = await agent.call("run_sweep", { script_path: reader, runs: [[]], inputs: [train.job_id] });
    assert.deepEqual([train.stop_reason, evaluate.stop_reason], ["dependency_failed", "dependency_failed"]);
    await sweepEnded(world, sweep_id);
    await agent.refused("DEPENDENCY_FAILED", "manage_gpu_job", { action: "retry", job_id: sweep_id });
    await world.json(["stop", unwanted.job_id, sweep_id]);
    world.write(script, writing("mended"));
    await retry(agent, prepare.job_id);
    assert.equal((await agent.wait(evaluate)).log_tail, "mended");
    assert.equal((await agent.status(unwanted)).job_lifecycle, "cancelled", "what was stopped is not revived");
    assert.deepEqual((await sweepEnded(world, sweep_id)).counts, { cancelled: 1 });
  });

  await t.step("one that had failed with files is taken as it is, and every later stage says so", async () => {
    const prepare = await agent.run(world.script(`${writing("partial")}\nraise SystemExit(1)`));
    const train = await agent.succeed(reader, { inputs: [prepare.job_id] });
    const evaluate = await agent.succeed(reader, { inputs: [train.job_id] });
    assert.match(evaluate.warnings[0], new RegExp(`${prepare.job_id} did not succeed`));
  });

  await t.step("a stage says that its input is older than that one's own input", async () => {
    const prepare = await agent.succeed(world.script(writing("same")));
    const train = await agent.succeed(reader, { inputs: [prepare.job_id] });
    const evaluate = async () => (await agent.succeed(reader, { inputs: [train.job_id] })).warnings;
    assert.equal(await evaluate(), undefined);
    await agent.wait(await retry(agent, prepare.job_id));
    assert.match((await evaluate())[0], new RegExp(`has run again since ${train.job_id} did`));
    await agent.wait(await retry(agent, train.job_id));
    assert.equal(await evaluate(), undefined);
  });

  await t.step("a restart says that its input has run again", async () => {
    const prepare = await agent.succeed(world.script(writing("same")));
    const script = world.script(`if os.environ["GPU_BROKER_ATTEMPT"] == "1": hold("die"); os.kill(os.getpid(), 9)`);
    const train = await agent.launch(script, { inputs: [prepare.job_id], max_restarts: 1 });
    await retry(agent, prepare.job_id);
    world.release("die");
    assert.match((await agent.wait(train)).warnings.at(-1), /An input has run again/);
  });

  await t.step("a name that is taken is pointed out", async () => {
    assert.equal((await agent.launch(world.script("pass"), { name: "twin" })).warnings, undefined);
    const sweep = await agent.call("run_sweep", { script_path: world.script("pass"), runs: [[]], name: "twin" });
    assert.match(sweep.warnings[0], /named "twin" too/);
  });
});
