import assert from "node:assert/strict";
import { join } from "node:path";
import { CLOUD } from "../rig/cloud_double.ts";
import { test } from "../rig/needs.ts";
import { Postgres } from "../rig/postgres.ts";
import { type Any, put, range, read, until } from "../rig/util.ts";
import { VastDouble } from "../rig/vast_double.ts";
import { World } from "../rig/world.ts";
import { backdate, runNight, TRAIN, waitForSweep } from "./night.ts";

for (const store of ["SQLite", "PostgreSQL"]) {
  test(
    `a report has the best runs, what changed and the failures, on ${store}`,
    store === "SQLite" ? [] : ["postgres"],
    async () => {
      await using world = new World();
      if (store === "PostgreSQL") world.env.GPU_BROKER_STORE = (await Postgres.start(world)).url;
      await world.approve({ nodes: ["localhost"] });
      const agent = await world.agent();
      const empty = await agent.call("get_report");
      assert.deepEqual([empty.counts, empty.gpu_hours, empty.best, empty.failures, empty.attention], [
        {},
        0,
        [],
        [],
        [],
      ]);
      const { baseline, better, failed, sweep } = await runNight(world, agent);
      const running = await agent.launch(world.script(`hold("never")`));
      await agent.stop(await agent.launch(world.script("pass"), { gpu_count: 2, queue: true }));

      const report = await agent.call("get_report", { since: "12h" });
      assert.deepEqual(report.counts, { succeeded: 5, failed: 3, running: 1, cancelled: 1 });
      assert.ok(report.gpu_hours > 0);
      const [ofSweep, ofScript] = report.best;
      assert.deepEqual([ofSweep.sweep_id, ofSweep.value, ofSweep.changed], [sweep.sweep_id, 0.05, [
        "--lr 0.1",
        "--opt adam",
      ]]);
      assert.deepEqual([ofScript.job_id, ofScript.metric, ofScript.value, ofScript.baseline, ofScript.changed], [
        better.job_id,
        "val_loss",
        0.5,
        { job_id: baseline.job_id, value: 2 },
        ["code: jobs/train.py", "--lr 2 → 1"],
      ]);
      assert.deepEqual(report.failures.map(({ code, count, job_ids }: Any) => [code, count, job_ids]), [
        ["INSUFFICIENT_VRAM", 2, [failed[1].job_id, failed[0].job_id]],
        ["JOB_FAILED", 1, [failed[2].job_id]],
      ]);
      assert.match(report.failures[1].message, /the rate must be positive/);
      assert.equal((await agent.call("get_report", { metric: "val/acc" })).best[1].job_id, baseline.job_id);

      const text = (await world.cli(["report"])).stdout;
      assert.match(
        text,
        /^project since .*10 jobs: 5 succeeded, 3 failed, 1 running, 1 cancelled.*val_loss 0.5 .*INSUFFICIENT_VRAM +2 jobs/s,
      );
      assert.doesNotMatch(text, /read_job_log|min_vram_gb/);
      const idsOf = async (...flags: string[]) =>
        (await world.json(["jobs", ...flags])).jobs.map(({ job_id }: Any) => job_id);
      assert.deepEqual(await idsOf("--running"), [running.job_id]);
      assert.deepEqual(await idsOf("--since", "0s"), [running.job_id]);
      assert.equal((await idsOf("--since", "1h", "--sort-by", "val_loss")).length, 5);
      assert.match(
        (await world.json(["report", "--since", "last night"], { code: 1 })).message,
        /^--since: must be a length/,
      );

      // A job that a retry has mended is no failure.
      await agent.wait(
        await agent.call("manage_gpu_job", { action: "retry", job_id: failed[2].job_id, args: ["--lr", "4"] }),
      );
      const later = await agent.call("get_report");
      assert.deepEqual([later.counts.succeeded, later.counts.failed, later.failures.length], [6, 2, 1]);
    },
  );
}

test(
  "GPU hours count each GPU, a share's part and only the period, in rows of an earlier release too",
  [],
  async () => {
    await using world = await World.local();
    const [agent, script] = [await world.agent(), world.script("pass")];
    const jobs = [
      await agent.succeed(script),
      await agent.succeed(script, { gpu_count: 2 }),
      await agent.succeed(script, { share_vram_gb: 6 }),
      await agent.succeed(script, { gpu_count: 0 }),
    ];
    for (const [index, [from, to]] of [[30, 20], [14, 9], [8, 4], [3, 1]].entries()) {
      backdate(
        world,
        jobs[index],
        from,
        to,
      );
    }
    const totals = async (since: string) => {
      const { counts, gpu_hours } = await agent.call("get_report", { since });
      return [counts.succeeded, Math.round(gpu_hours * 2) / 2];
    };
    assert.deepEqual(await totals("2d"), [4, 10 + 2 * 5 + 4 / 4]);
    assert.deepEqual(await totals("12h"), [3, 2 * 3 + 4 / 4]);
    assert.equal((await agent.call("list_gpu_jobs", { since: "5h" })).jobs.length, 2);
    assert.equal((await agent.status(jobs[1])).gpu_seconds, 36_000);
  },
);

test("a report names a paused sweep, files in conflict, a live rental and a policy to approve", [], async () => {
  await using world = new World();
  (await VastDouble.start(world)).quirks = { row: { actual_status: "loading" } };
  await world.approve({ nodes: ["localhost"], hosts: { localhost: { shared: false } }, cloud: CLOUD });
  const agent = await world.agent();
  const sweep = await agent.call("run_sweep", { script_path: world.script("1 / 0"), grid: { "--n": range(8) } });
  await waitForSweep(agent, sweep);
  world.write("results/best.txt", "mine");
  const conflicting = await agent.succeed(world.script(`open("results/best.txt", "w").write("the job's")`));
  const rental = await agent.call("rent_node", { offer_id: "100" });
  world.writePolicy({ max_gpus: 1 });
  const attention = async () => (await agent.call("get_report")).attention.map(({ kind, id }: Any) => [kind, id]);
  assert.deepEqual(await attention(), [
    ["policy", undefined],
    ["rental", rental.node_id],
    ["sweep_paused", sweep.sweep_id],
    ["outputs", conflicting.job_id],
  ]);
  await until("the rental has cost something", async () => (await agent.call("get_report")).cost_usd > 0);

  await world.approve();
  await agent.call("destroy_node", { node_id: rental.node_id });
  await agent.stop({ job_id: sweep.sweep_id });
  const keptAs = world.path(conflicting.conflicts[0].kept_as);
  Deno.removeSync(keptAs);
  assert.deepEqual(await attention(), [], "a conflict is over once the human has chosen");
  Deno.writeTextFileSync(keptAs, "");
  await agent.call("manage_gpu_job", { action: "finish", job_id: conflicting.job_id });
  assert.deepEqual(await attention(), []);
  assert.equal((await agent.call("get_report", { since: "0s" })).cost_usd, 0);
});

test("--all-projects adds projects up from any folder, and --html draws their curves", [], async () => {
  await using world = await World.local({ project: "one" });
  world.write("jobs/train.py", TRAIN);
  const other = join(world.dir, "other");
  put(join(other, "jobs/train.py"), TRAIN);
  put(join(other, "gpubroker.toml"), read(world.path("gpubroker.toml")).replace('"one"', '"two"'));
  await world.json(["approve-policy", "--yes"], { cwd: other });
  await world.cli(["run", "jobs/train.py", "--", "--lr", "1"]);
  for (const lr of ["2", "9"]) await world.cli(["run", "jobs/train.py", "--", "--lr", lr], { cwd: other });
  assert.deepEqual((await world.json(["report"])).counts, { succeeded: 1 });
  const all = await world.json(["report", "--all-projects", "--html", "night.html"], { cwd: world.dir });
  assert.deepEqual([all.counts, all.best.map(({ project, value }: Any) => [project, value])], [
    { succeeded: 2, failed: 1 },
    [["one", 1], ["two", 2]],
  ]);
  const page = read(join(world.dir, "night.html"));
  assert.match(page, /<h1>one<.*<polyline.*<h1>two<.*<polyline.*INSUFFICIENT_VRAM/s);
  assert.doesNotMatch(page, /<script|src=|href=|https?:/);
});

test("diff shows how two jobs differ in code, arguments, environment, GPU and metrics", [], async () => {
  await using world = await World.local({ allowed_env: ["*"] }, {
    gpus: [{}, { name: "NVIDIA A100", "memory.total": 81_920 }],
  });
  const [agent, script] = [await world.agent(), world.write("jobs/train.py", TRAIN)];
  world.write("jobs/old.py", "gone = 1\n");
  const common = { host: "localhost" };
  await agent.succeed(script, {
    ...common,
    name: "a",
    args: ["--lr", "2", "--opt", "sgd"],
    gpu_index: 0,
    env: { API_KEY: "first" },
  });
  Deno.removeSync(world.path("jobs/old.py"));
  world.write("jobs/table.bin", new Uint8Array([0, 1]));
  world.write(script, TRAIN.replace("SCALE = 1", "SCALE = 3  # \x1b[2J"));
  await agent.succeed(script, {
    ...common,
    name: "b",
    args: ["--lr=2"],
    gpu_index: 1,
    env: { API_KEY: "second", SEED: "7" },
  });
  const diff = await world.json(["diff", "a", "b"]);
  assert.deepEqual(diff.arguments, [{ name: "--opt", from: "sgd", to: null }]);
  assert.deepEqual(diff.environment.map(({ name }: Any) => name), ["$API_KEY", "$SEED"]);
  assert.doesNotMatch(JSON.stringify(diff), /first|second/);
  assert.deepEqual(diff.gpu.map(({ to }: Any) => to), ["NVIDIA A100", "80 GB"]);
  assert.deepEqual(diff.metrics, [{ name: "val_loss", from: 2, to: 6 }]);
  assert.deepEqual(diff.code.files.map(({ path, change, patch }: Any) => [path, change, Boolean(patch)]), [
    ["jobs/old.py", "removed", true],
    ["jobs/table.bin", "added", false],
    ["jobs/train.py", "changed", true],
  ]);
  assert.match((await world.cli(["diff", "a", "b"])).stdout, /\n-SCALE = 1\n\+SCALE = 3 {2}# \n/);
  assert.match(
    (await world.cli(["diff", "a", "a"])).stdout,
    /The same in both: Arguments, Environment, GPU, Metrics, Code/,
  );
  assert.equal((await world.json(["diff", "a", "nothing"], { code: 1 })).code, "JOB_NOT_FOUND");
});

test("a report compares only what can be compared, and says what it could not rank", [], async () => {
  await using world = await World.local({ allowed_commands: ["python3"] });
  const agent = await world.agent();
  const logs =
    `metrics(**{name: float(value) for name, value in (arg.split("=") for arg in sys.argv[1:]) if name != "--api-key"})`;
  const [script_path, other] = [world.script(logs), world.script(logs)];
  const run = (args: string[], more = {}) => agent.succeed(script_path, { args, ...more });
  await run(["loss=0.01"], { job_role: "smoke" });
  await run(["loss=0.5", "zeal=1", "--api-key=first"]);
  const best = await run(["loss=0.1", "zeal=2", "--api-key=second"], { time_limit_sec: 600 });
  await run(["loss=0.9", "val_loss=1.2"]);
  const diverged = await run(["loss=nan"]);
  for (const script of [script_path, other]) {
    await agent.wait(await agent.call("run_python_on_gpu", { command: ["python3", "-u", script, "loss=7"] }));
  }
  const sweeps = { nan: [["loss=nan"], ["loss=inf"]], acc: [["acc=0.9"], ["acc=0.8"]] };
  for (const [name, runs] of Object.entries(sweeps)) {
    await waitForSweep(
      agent,
      await agent.call("run_sweep", { script_path, name, runs, metric: runs[0][0].split("=")[0] }),
    );
  }
  const report = await agent.call("get_report");
  const found = report.best.find(({ job_id }: Any) => job_id === best.job_id);
  assert.deepEqual([found.metric, found.baseline.value, found.changed.at(-1)], [
    "loss",
    0.5,
    "(time limit) (not set) → 600s",
  ]);
  assert.doesNotMatch(JSON.stringify(report), /first →|second/);
  assert.ok(report.best.some(({ script, among }: Any) => script.endsWith(other) && among === 1));
  assert.match(report.warnings[0], /^The sweep acc: The run with the lowest "acc" ranks first/);
  assert.match(report.warnings[1], /^The sweep nan: 2 runs that succeeded have NaN/);
  assert.match(report.warnings[2], new RegExp(`^1 of \\d jobs of .* no finite "loss", such as ${diverged.job_id}`));
  await agent.refused("INVALID_ARGUMENT", "get_report", { metric: "zeal" });
  assert.match(
    (await world.cli(["report", "--metric", "zeal", "--goal", "max"])).stdout,
    /highest zeal 2 .*have no "zeal"/s,
  );
});

test(
  "the baseline is the job that was submitted first, and a metric is found behind many jobs without it",
  [],
  async () => {
    await using world = await World.local({}, { gpus: 4 });
    const agent = await world.agent();
    const script = world.script(`
    if sys.argv[1] == "3": hold("slow"); metrics(val_acc=0.9)
    metrics(loss=float(sys.argv[1]))`);
    const slow = await agent.launch(script, { args: ["3"] });
    await agent.succeed(script, { args: ["1"] });
    world.release("slow");
    await agent.wait(slow);
    const [{ baseline, changed }] = (await agent.call("get_report")).best;
    assert.deepEqual([baseline, changed], [{ job_id: slow.job_id, value: 3 }, ["#1 3 → 1"]]);

    await Promise.all(range(20).map(() => agent.succeed(script, { args: ["2"], queue: true })));
    const { best, warnings } = await agent.call("get_report", { metric: "val_acc" });
    assert.equal(best[0].job_id, slow.job_id);
    assert.match(warnings[0], /^20 of the last 20 jobs/);
    assert.match(
      (await agent.call("get_report", { goal: "max" })).warnings[0],
      /No name says that the highest value is best/,
    );
  },
);

test("a first job stays the baseline when its last attempt begins after the other jobs", [], async () => {
  await using world = await World.local();
  const agent = await world.agent();
  const script = world.script(`
    if sys.argv[1] == "3" and os.environ["GPU_BROKER_ATTEMPT"] == "1": sys.exit(1)
    metrics(loss=float(sys.argv[1]))`);
  const { job_id } = await agent.run(script, { args: ["3"] });
  for (const loss of ["2", "1"]) await agent.succeed(script, { args: [loss] });
  await agent.wait(await agent.call("manage_gpu_job", { job_id, action: "retry" }));
  assert.deepEqual((await agent.call("get_report")).best[0].baseline, { job_id, value: 3 });
});
