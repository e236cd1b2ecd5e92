import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "../rig/needs.ts";
import { type Any, list, range, read, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

test("a sweep's next run waits on the host, and takes a GPU only from a run that has succeeded", [], async () => {
  await using world = await World.local({ hosts: { localhost: { shared: false } } }, { gpus: 3 });
  const agent = await world.agent();
  const script_path = world.script(`
    def note(what):
        with open("results/spans", "a") as file: print(os.environ["CUDA_VISIBLE_DEVICES"], what, sys.argv[1], file=file)
    note("begins")
    time.sleep(1.1)
    note("ends")
    sys.exit(int(sys.argv[1]) % 4 == 3)`);
  const { sweep_id } = await agent.call("run_sweep", { script_path, runs: range(300).map((n) => [`${n}`]) });
  const record = (id: string, name: string): Any =>
    JSON.parse(read(join(world.local.state, "runs", id, `${name}.json`)) || "{}");
  const runs = () => list(join(world.local.state, "runs")).filter((id) => !id.startsWith("."));
  const followers = () => runs().filter((id) => record(id, "spec").follows);
  const failures = () => runs().filter((id) => record(id, "outcome").exit_code === 1);
  await until(
    "runs have followed others, and some have failed",
    () => followers().length > 1 && failures().length > 1,
    120_000,
  );

  // A job that comes while a follower waits is ahead of it in line, as it would be of any other run of the sweep.
  const awaitsItsRun = (job: string) => {
    const { run } = JSON.parse(read(join(world.local.state, "work", job, "owner.json")) || "{}");
    return job.startsWith("job-") && run && !runs().includes(run);
  };
  const isForbidden = (id: string) => record(id, "outcome").reason === "never_started";
  await until("a follower has been called back", async () => {
    await until("a run's folder is ready", () => list(join(world.local.state, "work")).some(awaitsItsRun));
    const single = await agent.launch(world.script("pass"), { queue: true, gpu_count: 3 });
    const [startedByThen, wasCalledBack] = [followers(), runs().some(isForbidden)];
    const { job_lifecycle } = await agent.wait(single);
    const startOf = (id: string) => record(id, "started").started_at;
    const singleRun = runs().find((id) => id.startsWith(single.attempt_id) && startOf(id))!;
    const jumped = followers().filter((id) => !startedByThen.includes(id) && startOf(id) < startOf(singleRun));
    assert.deepEqual([job_lifecycle, jumped], ["succeeded", []]);
    return wasCalledBack;
  }, 120_000);

  await agent.stop({ job_id: sweep_id });
  await until("the sweep is over", async () => (await agent.call("wait_for_jobs", { job_ids: [sweep_id] })).done);

  for (const id of followers()) {
    const before = record(id, "spec").follows.id;
    assert.equal(record(before, "outcome").exit_code, 0);
    assert.deepEqual(record(id, "started").gpus, record(before, "started").gpus);
  }
  const [workspace] = list(join(world.local.state, "workspaces"));
  const notes = read(join(world.local.state, "workspaces", workspace, "files/results/spans")).trim().split("\n").map((
    line,
  ) => line.split(" "));
  const begun = notes.filter(([, what]) => what === "begins").map(([, , run]) => run);
  assert.equal(new Set(begun).size, begun.length, "no run began twice");
  for (const onGpu of Map.groupBy(notes, ([gpu]) => gpu).values()) {
    for (const [index, [, what, run]] of onGpu.entries()) {
      if (what === "ends") assert.deepEqual(onGpu[index - 1].slice(1), ["begins", run], "no two had a GPU at once");
    }
  }
  await until("every GPU is free", async () => (await agent.availability()).every((each) => each === "available"));
});

test("a sweep of short runs ends on a copied host whose nvidia-smi is slow", [], async () => {
  await using world = await World.local({ hosts: { localhost: { shared: false } } }, { gpus: 3 });
  world.local.smiFile("before", "sleep 1.2");
  const agent = await world.agent();
  const runs = range(9).map((n) => [`${n}`]);
  // The later runs outlast their followers, which must then leave the host's turn to the next start.
  const script_path = world.script("time.sleep(3 if int(sys.argv[1]) < 3 else 5)");
  const { sweep_id } = await agent.call("run_sweep", { script_path, runs });
  const isOver = async () => (await agent.call("wait_for_jobs", { job_ids: [sweep_id] })).done;
  await until("the sweep is over", isOver, 120_000);
  assert.deepEqual((await world.json(["status", sweep_id])).counts, { succeeded: 9 });
});
