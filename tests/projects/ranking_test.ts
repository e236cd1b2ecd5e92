import assert from "node:assert/strict";
import { test } from "../rig/needs.ts";
import { type Any, read } from "../rig/util.ts";
import { World } from "../rig/world.ts";

test("a sweep is ranked by what its runs print, and says why a run is not", [], async (t) => {
  await using world = await World.local();
  const script = world.script(
    `for step, loss in enumerate(sys.argv[1].split(":")): print(f"step {step * 10}: val loss {float(loss)}")`,
  );
  const sweep = async (...flags: string[]) => {
    const { sweep_id } = await world.json([
      "sweep",
      script,
      "--grid",
      "v=1:nan,9:2:8,5:4:3,nan",
      ...flags,
      "--",
      "{v}",
    ]);
    return (await world.json(["wait", sweep_id])).sweeps[0];
  };
  const order = ({ best, metric }: Any) => best.map((run: Any) => [run.args[0], run.metrics[metric]]);

  await t.step("by the last value, with NaN last", async () => {
    const done = await sweep("--metric", "val/loss");
    assert.deepEqual(order(done), [["5:4:3", 3], ["9:2:8", 8], ["1:nan", null], ["nan", null]]);
    assert.match(done.warnings[0], /2 runs .* NaN/);
    const { stdout } = await world.cli(["metrics", done.best[1].job_id]);
    assert.match(stdout, /^val_loss\n9 │\*\n.*2 │ +\*\n.*step 20\n\* +8 +job-/s);
  });

  await t.step("without a value, a run that succeeded is ahead of one that failed", async () => {
    const flags = ["--grid", "v=fails,nan", "--metric", "val/loss", "--detach", "--", "{v}"];
    const { sweep_id } = await world.json(["sweep", script, ...flags]);
    const { sweeps: [{ best }] } = await world.json(["wait", sweep_id], { code: 1 });
    assert.deepEqual(best.map((run: Any) => run.args[0]), ["nan", "fails"]);
  });

  await t.step("by the best value, with a name from a pattern", async () => {
    const done = await sweep("--metric", "v", "--rank-by", "best", "--metric-patterns", "step {step}: val loss {v}");
    assert.deepEqual(order(done), [["1:nan", 1], ["9:2:8", 2], ["5:4:3", 3], ["nan", null]]);
    const { jobs } = await world.json(["jobs", "--sweep-id", done.sweep_id, "--sort-by", "v"]);
    assert.deepEqual(jobs.map((job: Any) => job.args[0]), ["1:nan", "9:2:8", "5:4:3"]);
  });

  await t.step("by another spelling, in the sweep's direction", async () => {
    const { sweep_id } = await sweep("--metric", "val/loss", "--goal", "max");
    for (
      const filter of [["--sweep-id", sweep_id, "--sort-by", "val_loss"], ["--sort-by", "Val Loss", "--goal", "max"]]
    ) {
      assert.equal((await world.json(["jobs", ...filter])).jobs[0].args[0], "9:2:8");
    }
  });

  await t.step("a goal or a placeholder that looks like a slip", async () => {
    const { warnings } = await world.json(["sweep", script, "--grid", "v=1", "--metric", "val_acc", "--", "1", "{w}"]);
    assert.match(warnings.join(" "), /\{w\} is no key.*add --goal max/);
  });

  await t.step("a name that no run has", async () => {
    const done = await sweep("--metric", "val_los");
    assert.equal(done.best.length, 4);
    assert.match(done.warnings[0], /4 runs .*"val_los".*names seen are: val_loss/);
  });
});

test("waiting for a sweep whose runs all fail gives the cause and a next step", [], async () => {
  await using world = await World.local();
  const { sweep_id } = await world.json(["sweep", world.script("import not_there"), "--grid", "n=1,2"]);
  const { code, stdout } = await world.cli(["wait", sweep_id.slice(-6)]);
  assert.equal(code, 1);
  assert.match(stdout, /PYTHON_MODULE_MISSING .*not_there.*Install it/s);
  assert.match((await world.cli(["logs", sweep_id])).stdout, /No module named 'not_there'/);
});

for (const shared of [true, false]) {
  test(
    `a metrics file or a log may be rewritten or replaced, on a ${shared ? "shared" : "copied"} host`,
    [],
    async () => {
      await using world = await World.local({ hosts: { localhost: { shared } } });
      const agent = await world.agent();
      const job = await agent.launch(world.script(`
      path = os.environ["GPU_BROKER_METRICS"]
      metrics(loss=9, early=1); print("first " * 50); hold("1")
      open(path, "w").write('{"loss": 8, "later": 1}\\n'); hold("2")
      open(path + ".new", "w").write('{"loss": 7}\\n{"loss": 0.'); os.replace(path + ".new", path)
      open("events.out.tfevents.1", "wb").write(b"not a record at all")
      open("/dev/stdout", "w").write("second\\n")`));
      await agent.statusShows(job, ({ metrics }) => metrics.early);
      await world.json(["fetch", job.job_id]);
      world.release("1");
      assert.deepEqual((await agent.statusShows(job, ({ metrics }) => metrics.later)).metrics, { loss: 8, later: 1 });
      world.release("2");
      const ended = await agent.wait(job);
      assert.deepEqual([ended.job_lifecycle, ended.metrics, ended.warnings.length], ["succeeded", { loss: 7 }, 2]);
      assert.equal(read(ended.output.path), "second\n");
      assert.equal(read(ended.output.path.replace(/log$/, "metrics.jsonl")), '{"loss": 7}\n{"loss": 0.');
    },
  );
}
