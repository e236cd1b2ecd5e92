import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { randomBytes } from "node:crypto";
import { join } from "node:path";
import { sha256 } from "../../src/base/hash.ts";
import { Laptop, Tap } from "../rig/laptop.ts";
import { test } from "../rig/needs.ts";
import { Postgres } from "../rig/postgres.ts";
import { startNginx, startReplica } from "../rig/replicas.ts";
import { type Any, filesBelow, freePort, range, read, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

const MB = 1_000_000;

test("three users work through nginx and two replicas on PostgreSQL", ["postgres", "nginx", "sshd"], async (t) => {
  await using world = new World();
  const postgres = await Postgres.start(world);
  world.env.GPU_BROKER_STORE = postgres.url;
  await world.addHost("gpu1", { gpus: 2, project: "hidden" });
  await world.approve({ nodes: ["gpu1"], accept_uploads: true, write_roots: ["results", "counts"] });
  world.write("jobs/train.py", "print('the server\\'s own code')");
  const ports = [freePort(), freePort()];
  const start = (index: number) => startReplica(world, `replica${index}`, ports[index]);
  const replicas = await Promise.all([start(0), start(1)]);
  const taps = ports.map((port) => new Tap(world, port));
  const url = await startNginx(world, taps.map(({ port }) => port));
  const [alice, bob, carol] = await Promise.all(["alice", "bob", "carol"].map((name) => Laptop.of(world, name, url)));
  const passed = (direction: "up" | "down") => taps[0].bytes[direction] + taps[1].bytes[direction];

  /** Kills the replica through which that byte of the transfer passes, and starts it again when the work is done. */
  async function killingOneAt<T>(direction: "up" | "down", byte: number, work: () => Promise<T>): Promise<[T, number]> {
    const before = passed(direction);
    let killed: number | undefined;
    for (const [index, tap] of taps.entries()) {
      tap.onPiece = async (way) => {
        if (way !== direction || killed !== undefined || passed(direction) - before < byte) return;
        killed = index;
        await replicas[index].kill();
      };
    }
    const result = await work();
    assert.notEqual(killed, undefined, "the transfer was too short to be cut");
    replicas[killed!] = await start(killed!);
    return [result, passed(direction) - before];
  }

  await t.step("each runs the code of their own checkout, and gets its files there", async () => {
    await Promise.all([alice, bob, carol].map(async (user) => {
      user.write("jobs/who.py", `NAME = "${user.name}"`);
      const script = user.script(`from who import NAME\nprint("I am", NAME)\nopen("model.txt", "w").write(NAME)`);
      const { code, stdout, stderr } = await user.cli(["run", "--queue", "--name", "first", script]);
      assert.deepEqual([code, stdout], [0, `I am ${user.name}\n`], stderr);
      const job = await user.json(["status", "first"]);
      assert.deepEqual([job.owner, job.outputs, job.output_dir], [user.name, "home", user.path("results", job.job_id)]);
      assert.deepEqual([read(join(job.output_dir, "model.txt")), read(job.output.path)], [user.name, stdout]);
      assert.equal(filesBelow(user.path("results")).length, 1);
    }));
    assert.equal(read(world.path("jobs/train.py")), "print('the server\\'s own code')");
  });

  await t.step("an upload goes on through the other replica, and nothing is sent twice", async () => {
    const parts = range(8).map(() => randomBytes(3 * MB));
    for (const [index, part] of parts.entries()) alice.write(`tables/${index}.bin`, part);
    const script = alice.script(`
      import hashlib
      print(hashlib.sha256(b"".join(open(f"tables/{n}.bin", "rb").read() for n in range(8))).hexdigest())`);
    const [job, bytes] = await killingOneAt("up", 13 * MB, () => alice.json(["run", script]));
    assert.equal(job.log_tail.trim(), sha256(Buffer.concat(parts)));
    assert.ok(bytes < 31 * MB, `${bytes} bytes went up`);
    assert.equal((await alice.json(["jobs", "--mine"])).jobs.length, 2);

    const before = passed("up");
    for (const [index, part] of parts.entries()) bob.write(`copies/${index}.bin`, part);
    await bob.json(["run", bob.script(`assert os.path.getsize("copies/7.bin") == ${3 * MB}`)]);
    assert.ok(passed("up") - before < 50_000, "files that the server has were sent again");
  });

  await t.step("a download goes on from where it was cut", async () => {
    const script = carol.script(`
      import hashlib
      data = os.urandom(${80 * MB})
      open("ckpt.pt", "wb").write(data)
      print(hashlib.sha256(data).hexdigest())`);
    const { job_id } = await carol.json(["run", "--detach", script]);
    await world.json(["wait", job_id]);
    const [{ jobs: [job] }, bytes] = await killingOneAt("down", 40 * MB, () => carol.json(["wait", job_id]));
    assert.equal(sha256(Deno.readFileSync(join(job.output_dir, "ckpt.pt"))), job.log_tail.trim());
    assert.ok(bytes < 90 * MB, `${bytes} bytes came down`);
    assert.deepEqual(filesBelow(job.output_dir), [join(job.output_dir, "ckpt.pt")]);
  });

  await t.step("a newcomer's job starts at the next free GPU, despite a sweep of 1,000 runs", async () => {
    const sweepScript = alice.script(`hold("run" + sys.argv[1])`);
    const { sweep_id } = await alice.json([
      "sweep",
      sweepScript,
      "--runs",
      JSON.stringify(range(1000).map((n) => [`${n}`])),
    ]);
    const counts = async () => (await alice.api("manage_gpu_job", { job_id: sweep_id })).result.counts;
    await until("the sweep has both GPUs", async () => (await counts()).running === 2);
    const dave = await Laptop.of(world, "dave", url);
    const job = await dave.json(["run", "--detach", "--queue", dave.script(`hold("dave")`)]);
    assert.match(job.waiting_for, /number 1 in line/);
    world.release("run0");
    await until("it runs", async () => (await dave.api("manage_gpu_job", {})).result.job_lifecycle === "running");
    assert.deepEqual(await counts(), { queued: 998, running: 1, succeeded: 1 });
    const { gpus } = await bob.json(["gpus"]);
    assert.deepEqual(gpus.map(({ owner }: Any) => owner).sort(), ["alice", "dave"]);

    const revoked = await world.json(["token", "revoke", "alice", "--stop"]);
    assert.deepEqual([revoked.user, revoked.sweeps.map(({ sweep_id }: Any) => sweep_id)], ["alice", [sweep_id]]);
    world.release("dave");
    await dave.json(["wait", job.job_id]);
    const { sweeps: [sweep] } = await world.json(["wait", sweep_id], { code: 1 });
    assert.deepEqual([sweep.owner, sweep.counts], ["alice", { cancelled: 999, succeeded: 1 }]);
    const { rows } = await world.json(["usage"]);
    assert.deepEqual(Object.fromEntries(rows.map(({ user, runs }: Any) => [user, runs])), {
      alice: 4,
      bob: 2,
      carol: 2,
      dave: 1,
    });
    assert.equal(rows[0].user, "alice");
  });

  await t.step("after a restore, a job that had run is not run again, and its result is found", async () => {
    const blockers = await bob.json(["run", "--detach", "--gpu-count", "2", bob.script(`hold("backup")`)]);
    const script = carol.script(`open("counts/ran", "a").write("x")\nopen("own.txt", "w").write("mine")`);
    const { job_id } = await carol.json(["run", "--detach", "--queue", "--output-file", "logs/quiet.log", script]);
    const backup = await postgres.dump();
    world.release("backup");
    await world.json(["wait", blockers.job_id, job_id]);
    await world.killBrokers();
    await postgres.restore(backup);
    await start(0);
    const { jobs: [job] } = await carol.json(["wait", job_id]);
    assert.deepEqual([job.attempt, read(join(job.output_dir, "own.txt")), read(world.path("counts/ran"))], [
      1,
      "mine",
      "x",
    ]);
  });
  assert.doesNotMatch(JSON.stringify(replicas.map((replica) => replica.log())), /INTERNAL_ERROR|gpubroker_\w{40}/);
});
