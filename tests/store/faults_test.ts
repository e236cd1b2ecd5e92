import assert from "node:assert/strict";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { eventsAfter } from "../../src/store/events.ts";
import { openStore } from "../../src/store/open.ts";
import { FaultyDisk } from "../rig/faulty_disk.ts";
import { HttpServer } from "../rig/http_server.ts";
import { test } from "../rig/needs.ts";
import { Postgres } from "../rig/postgres.ts";
import { type Any, isAlive, list, put, range, read, run, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

async function startHeld(world: World): Promise<{ job_id: string; pid: number }> {
  const { job_id, output } = await world.json(["run", "--detach", world.script(`hold("never")`)]);
  const [, pid] = await until("the job runs", () => /holding never (\d+)/.exec(read(output.path)));
  return { job_id, pid: Number(pid) };
}

for (const fault of ["full", "read-only"]) {
  test(`status and stop work while the state folder's disk is ${fault}`, ["root"], async () => {
    await using world = new World();
    const disk = await FaultyDisk.mount(world, world.env.GPU_BROKER_HOME, 8);
    await world.approve({ nodes: ["localhost"] });
    // First with the write-ahead log that a killed keeper leaves, then with none.
    for (const leavesLog of [true, false]) {
      const { job_id, pid } = await startHeld(world);
      await until("its keeper has the store open", () => world.keepers().length);
      await world.killBrokers();
      if (!leavesLog) await (await openStore(disk.path, "")).close();
      if (fault === "full") disk.fill();
      else await disk.protect();
      assert.equal((await world.json(["status", job_id])).job_lifecycle, "running");
      assert.equal((await world.json(["stop", job_id])).job_lifecycle, "cancelled");
      assert.ok(!isAlive(pid));
      assert.equal((await world.json(["status", job_id])).job_lifecycle, "cancelled");
      assert.equal((await world.json(["jobs"])).jobs[0].job_lifecycle, "cancelled");
      assert.equal((await world.json(["wait", job_id], { code: 1 })).jobs[0].job_lifecycle, "cancelled");
      if (fault === "read-only" || !leavesLog) {
        assert.match(
          (await world.json(["run", world.script("pass")], { code: 1 })).code,
          /DISK_FULL|STORE_UNAVAILABLE/,
        );
      }
      await disk.mend();
      const { jobs: [job] } = await world.json(["wait", job_id], { code: 1 });
      assert.deepEqual([job.job_lifecycle, job.warnings], ["cancelled", undefined]);
    }
  });
}

test(
  "a damaged store is named, and a live job is stopped by its id with that store or a new one",
  ["sshd"],
  async () => {
    await using world = new World();
    await world.addHost("a");
    await world.approve({ nodes: ["a"] });
    const [first, second] = [await startHeld(world), await startHeld(world)];
    await world.killBrokers();
    const path = join(world.env.GPU_BROKER_HOME, "store.sqlite");
    const db = new DatabaseSync(path);
    db.exec("PRAGMA wal_checkpoint(TRUNCATE)");
    db.close();
    Deno.truncateSync(path, Deno.statSync(path).size / 2);
    const { message, hint } = await world.json(["jobs"], { code: 1 });
    assert.match(`${message} ${hint}`, /is damaged.*move the file away/);
    assert.equal((await world.json(["stop", first.job_id])).host, "a");
    await until("the first job has ended", () => !isAlive(first.pid));
    assert.ok(isAlive(second.pid));
    Deno.removeSync(path);
    assert.equal((await world.json(["stop", second.job_id])).status, "stop_requested");
    await until("the second job has ended", () => !isAlive(second.pid));
    assert.equal((await world.json(["stop", first.job_id], { code: 1 })).code, "JOB_NOT_FOUND");
  },
);

test("a keeper takes over when the only server on PostgreSQL is ended in mid-sweep", ["postgres"], async () => {
  await using world = new World({ gpus: 1 });
  world.env.GPU_BROKER_STORE = (await Postgres.start(world)).url;
  await world.approve({ nodes: ["localhost"] });
  const server = await HttpServer.start(world, ["--no-auth"]);
  const script_path = world.script(`hold("end")\nopen("results/ran", "a").write("x")`);
  const agent = await server.agent();
  const { sweep_id: job_id } = await agent.call("run_sweep", { script_path, grid: { n: range(3) } });
  await agent.statusShows({ job_id }, ({ counts }) => counts.running);
  assert.equal(await server.kill("SIGTERM"), 0);
  world.release("end");
  await until("all have run", () => read(world.path("results/ran")) === "xxx");
});

test("each change of a job's state is an event, and old bookkeeping is pruned", [], async () => {
  await using world = await World.local();
  const state = world.env.GPU_BROKER_HOME;
  const agent = await world.agent();
  const old = await agent.succeed(world.script(`open("out", "w")`), { request_key: "old" });
  const db = await openStore(state, "");
  world.cleanups.push(() => db.close());
  const [{ project }] = await db.query<Any>("SELECT project FROM events");
  assert.deepEqual(
    (await eventsAfter(db, [project], 0)).map(({ subject, kind }) => subject === old.job_id && kind),
    ["queued", "launch_outcome_unknown", "running", "succeeded", "outputs_pending", "outputs_home"].map((kind) =>
      `job.${kind}`
    ),
  );

  await world.killBrokers();
  for (const change of ["events SET at", "audit SET at", "request_keys SET created_at"]) {
    await db.query(`UPDATE ${change} = 1`);
  }
  await db.query("INSERT INTO notices VALUES ('c', 'p', 'old', 1), ('c', 'p', 'new', ?)", [Date.now()]);
  await db.query("INSERT INTO watches VALUES ('c', 'p', 'job-20200101T000000Z-aaaaaaaaaa'), ('c', 'p', ?)", [
    old.job_id,
  ]);
  await db.query("DELETE FROM settings WHERE name = 'pruned_on'");
  const [stale, held] = ["stale", "held"].map((name) => put(join(state, "locks", name), ""));
  using lock = Deno.openSync(held);
  lock.lockSync(true);
  for (const path of [stale, held]) Deno.utimeSync(path, 1, 1);
  const fresh = await world.json(["run", "--detach", "--request-key", "new", world.script(`hold("never")`)]);
  const column = async (sql: string) => [...new Set((await db.query(sql)).map((row) => Object.values(row)[0]))];
  await until("the keeper has pruned", async () => (await column("SELECT subject FROM watches")).length === 1);
  assert.deepEqual(await column("SELECT subject FROM watches"), [old.job_id]);
  assert.deepEqual(await column("SELECT subject FROM events"), [fresh.job_id]);
  assert.deepEqual(await column("SELECT request_key FROM request_keys"), ["new"]);
  assert.deepEqual(await column("SELECT event FROM notices"), ["new"]);
  assert.deepEqual(await column("SELECT action FROM audit"), ["run_python_on_gpu"]);
  assert.deepEqual(list(join(state, "locks")), ["held"]);
  assert.equal((await world.json(["status", old.job_id])).job_lifecycle, "succeeded");
});

test("a server that started while the store was write-protected writes again afterwards", ["root"], async () => {
  await using world = new World();
  const disk = await FaultyDisk.mount(world, world.env.GPU_BROKER_HOME, 16);
  await world.approve({ nodes: ["localhost"] });
  const script_path = world.script("pass");
  await (await world.agent()).succeed(script_path);
  await disk.protect();
  const agent = await world.agent();
  await agent.refused("STORE_UNAVAILABLE", "run_python_on_gpu", { script_path });
  await disk.mend();
  await agent.succeed(script_path);
});

test("a suspended process that was fetching is named, and the files come home once it has gone", ["sshd"], async () => {
  await using world = new World();
  await world.addHost("a", { project: "hidden" });
  await world.approve({ nodes: ["a"] });
  const agent = await world.agent();
  const script = world.script(`open("out", "w").write("x")`);
  await agent.succeed(script);
  const locks = join(world.env.GPU_BROKER_HOME, "locks");
  const lock = Deno.openSync(join(locks, list(locks)[0]), { write: true });
  await lock.lock(true);
  lock.utimeSync(1, 1);
  const job = await agent.launch(script);
  await agent.statusShows(job, ({ outputs_error }) => /suspended gpubroker/.test(outputs_error?.message));
  lock.close();
  assert.equal(read(join((await agent.wait(job)).output_dir, "out")), "x");
});

test("a store that is put back from a copy does not run a queued job a second time", [], async () => {
  await using world = await World.local({}, { gpus: 1 });
  const [path, copy] = [join(world.env.GPU_BROKER_HOME, "store.sqlite"), join(world.dir, "copy")];
  const agent = await world.agent();
  await agent.launch(world.script(`hold("end")`));
  const script = world.script(`open("results/" + sys.argv[1], "a").write("x")\nif sys.argv[2:]: print("ran")`);
  const queued = async (...args: string[]) => (await agent.launch(script, { args, queue: true })).job_id;
  const ids = [await queued("silent"), await queued("unnoted", "loud"), await queued("cleaned")];
  await world.inStore("VACUUM INTO ?", [copy]);
  world.release("end");
  await world.json(["wait", ...ids]);
  const restore = async () => {
    await world.killBrokers();
    await run(["rm", "-f", `${path}-wal`, `${path}-shm`]);
    Deno.renameSync(copy, path);
  };
  await restore();
  // One has lost its launch note, and another its run on the host.
  const noteOf = (id: string) => world.path("logs/.gpubroker-launches", `${id}.1.json`);
  Deno.removeSync(noteOf(ids[1]));
  const { hostState, runId } = JSON.parse(read(noteOf(ids[2]))).placement;
  await run(["rm", "-r", join(hostState, "runs", runId)]);
  const { jobs } = await world.json(["wait", ...ids], { code: 1 });
  assert.deepEqual(jobs.map(({ job_lifecycle }: Any) => job_lifecycle), [
    "succeeded",
    "failed",
    "process_gone_unknown_outcome",
  ]);
  assert.match(jobs[1].error.message, /has run before/);
  assert.deepEqual(["silent", "unnoted", "cleaned"].map((name) => read(world.path("results", name))), ["x", "x", "x"]);

  // A retry that the store has forgotten keeps its log, and is not in the way of the next one.
  await world.inStore("VACUUM INTO ?", [copy]);
  const retry = async () => {
    await world.json(["retry", ids[1]]);
    return (await world.json(["wait", ids[1]])).jobs[0];
  };
  const forgotten = await retry();
  await restore();
  const { output, warnings } = await retry();
  assert.match(warnings.join(), /store has forgotten/);
  assert.notEqual(output.path, forgotten.output.path);
  assert.deepEqual([read(output.path), read(forgotten.output.path)], ["ran\n", "ran\n"]);
});
