import assert from "node:assert/strict";
import { join, resolve } from "node:path";
import { test } from "../rig/needs.ts";
import { exists, list, put, range, read, REPO, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

test("an edit reaches a copied host, and its result comes home, in two round trips", ["sshd", "root"], async (t) => {
  await using world = new World();
  const host = await world.addHost("gpu1", { project: "hidden" });
  Deno.symlinkSync(join(REPO, "tests/rig/counting_ssh.py"), join(world.local.bin, "ssh"));
  await world.approve({ nodes: ["gpu1"], data_roots: ["data"] });
  world.write(".gitignore", "results/\nlogs/\ndata/\n");
  world.write("data/input.txt", "data");
  for (const n of range(20)) world.write(`jobs/m${n}.py`, `VALUE = ${n}`);
  await world.git("init");
  await world.git("add", ".");
  await world.git("commit", "-m", "first");
  const agent = await world.agent();
  const launch = (code: string) => agent.launch(world.write("jobs/edit.py", code), { wait_sec: 6 });
  const isNotedAsHome = () =>
    list(join(host.state, "runs")).every((id) => exists(join(host.state, "runs", id, "home")));
  const plan = join(world.home, "trips.json");

  /** The first trip asks for GPUs and prepares the host. The second starts the job, and its answer has all the rest. */
  const TRIPS = [["leases|nvidia_smi", "amend_layout", "scan", "synced_files", "touched_paths", "find_python"], [
    "start",
  ]];
  const editInTwoTrips = async (tries: number) => {
    // The keeper is held back too, and must not be in the middle of a fetch then.
    await until("the last job is done with", () => isNotedAsHome() && world.keepers().length === 0);
    world.write("jobs/m3.py", "VALUE = 'edited'");
    Deno.removeSync(world.path(`jobs/m${10 + tries}.py`));
    put(plan, JSON.stringify({ pid: agent.pid, trips: TRIPS }));
    const job = await launch(`import m3, os
print("loss=0.5", os.path.exists("jobs/m${10 + tries}.py"))
open("out.txt", "w").write(m3.VALUE)
open("results/shared.txt", "w").write(open("data/input.txt").read())`).finally(() => Deno.removeSync(plan));
    if (job.outputs === "home") return job;
    // After a second or two the broker rightly asks again, which a busy machine can bring about.
    assert.ok(tries > 1, `it needs an answer to: ${read(join(world.home, "held"))}`);
    await agent.wait(job);
    return await editInTwoTrips(tries - 1);
  };
  for (const n of range(3)) await agent.wait(await launch(`open("out.txt", "w").write("${n}")`));
  const job = await editInTwoTrips(6);
  assert.deepEqual([job.job_lifecycle, job.log_tail, job.metrics.loss], ["succeeded", "loss=0.5 False", 0.5]);
  assert.deepEqual(
    [join(job.output_dir, "out.txt"), world.path("results/shared.txt"), resolve(world.project, job.output.path)].map(
      read,
    ),
    ["edited", "data", "loss=0.5 False\n"],
  );

  await t.step("what does not fit in the host's report comes home the usual way", async () => {
    const large = await agent.wait(await launch(`open("large", "wb").write(bytes(1 << 20))\nprint("x" * 300_000)`));
    assert.deepEqual([
      read(join(large.output_dir, "large")).length,
      read(resolve(world.project, large.output.path)).length,
    ], [
      1 << 20,
      300_001,
    ]);
  });
  await t.step("a host that has lost the last layout gets the whole of the next", async () => {
    for (const folder of ["layouts", "blobs"]) Deno.removeSync(join(host.state, folder), { recursive: true });
    assert.equal((await agent.wait(await launch("import m5\nprint(m5.VALUE)"))).log_tail, "5");
  });
  await t.step("a launch that is refused sends no data", async () => {
    host.setProcesses([[0, 1, 500, "python"], [1, 2, 500, "python"]]);
    await agent.availability();
    world.write("data/more.txt", "more");
    await agent.refused("NO_FREE_GPU", "run_python_on_gpu", { script_path: "jobs/edit.py" });
    await agent.availability();
    const [workspace] = list(join(host.state, "workspaces"));
    assert.deepEqual(list(join(host.state, "workspaces", workspace, "files/data")), ["input.txt"]);
  });
});
