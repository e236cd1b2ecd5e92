import assert from "node:assert/strict";
import { join } from "node:path";
import { sha256 } from "../../src/base/hash.ts";
import { Agent } from "../rig/agent.ts";
import { HttpServer } from "../rig/http_server.ts";
import { Laptop, Tap } from "../rig/laptop.ts";
import { test } from "../rig/needs.ts";
import { type Any, exists, filesBelow, finished, list, range, read, run, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

async function labOfOne(settings: object = {}): Promise<{ world: World; user: Laptop; tap: Tap }> {
  const world = await World.local({ accept_uploads: true, ...settings });
  const server = await HttpServer.start(world);
  const tap = new Tap(world, Number(new URL(server.url).port));
  return { world, tap, user: await Laptop.of(world, "alice", `http://127.0.0.1:${tap.port}`) };
}

function namesIn(folder: string): string[] {
  return filesBelow(folder).map((path) => path.slice(folder.length + 1)).sort();
}

test("a checkout runs on a server as it is, and only its changes are sent", [], async (t) => {
  const { world, user, tap } = await labOfOne({ data_roots: ["data"], allow_subprocesses: true });
  await using _ = world;
  world.write("data/train.txt", "the server's data");
  world.write(".env", "SECRET=of the server");
  world.write("weights.bin", new Uint8Array(11 << 20));
  for (const n of range(300)) user.write(`lib/module${n}.py`, `VALUE = ${n}`);
  user.write(".gitignore", "out/\n.env\njobs/scratch.py\n");
  user.write(".env", "SECRET=of the laptop");
  user.write("out/old.pt", "old");
  user.write("data/train.txt", "the laptop's data");
  user.write("weights.bin", new Uint8Array(12 << 20));
  Deno.symlinkSync("/etc", user.path("elsewhere"));
  Deno.symlinkSync("lib/module7.py", user.path("seven.py"));
  const git = (...args: string[]) =>
    run(["git", "-c", "user.name=test", "-c", "user.email=test@example.org", ...args], {
      cwd: user.checkout,
      env: user.env,
    });
  await git("init", "-q");
  await git("add", "lib");
  await git("commit", "-qm", "first");
  const agent = await user.agent();

  await t.step("the job has the checkout's code and commit, the server's data, and nobody's secrets", async () => {
    const script = user.script(
      `
      import subprocess
      open("out/new.pt", "w").write("new")
      print(json.dumps({
        "top": sorted(os.listdir(".")), "out": os.listdir("out"), "folder": os.path.basename(os.getcwd()),
        "data": open("data/train.txt").read(), "seven": open("seven.py").read(),
        "commit": subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()}))`,
      "jobs/scratch.py",
    );
    const job = await agent.launch(user.path(script), { wait_sec: 40 });
    const commit = (await git("rev-parse", "HEAD")).trim();
    assert.deepEqual(JSON.parse(job.log_tail), {
      top: [".git", ".gitignore", "data", "jobs", "lib", "logs", "out", "results", "seven.py"],
      out: ["new.pt"],
      folder: "work",
      data: "the server's data",
      seven: "VALUE = 7",
      commit,
    });
    assert.deepEqual([job.commit, job.dirty, job.outputs, namesIn(job.output_dir)], [commit, true, "home", [
      "out/new.pt",
    ]]);
    assert.match(job.warnings.join(" "), /Files over 10 MB stay on this machine: "weights.bin".*"elsewhere"/);
    assert.deepEqual(job.left_behind, ["weights.bin", "elsewhere", "data", ".env", "out"]);
    await agent.refused("INVALID_ARGUMENT", "run_python_on_gpu", {
      script_path: script,
      inputs: [user.write("results/mine.pt", "x")],
    });
    await agent.refused("POLICY_DENIED", "run_python_on_gpu", { script_path: "lib/module1.py" });
  });

  await t.step("an edit sends little more than itself, and a deleted file is gone", async () => {
    const script = user.script(`print(len(os.listdir("lib")), open("lib/module1.py").read())`);
    await agent.succeed(script);
    user.write("lib/module1.py", "edited");
    Deno.removeSync(user.path("lib/module2.py"));
    const before = tap.bytes.up;
    const job = await agent.succeed(script, { name: "edit" });
    assert.equal(job.log_tail.trim(), "299 edited");
    // A list of all 300 files alone takes 30 KB. Most of this is git's index, which has changed.
    assert.ok(tap.bytes.up - before < 40_000, `${tap.bytes.up - before} bytes went up`);
    user.write("lib/module1.py", "edited again");
    const again = tap.bytes.up;
    assert.equal((await agent.succeed(script)).log_tail.trim(), "299 edited again");
    assert.ok(tap.bytes.up - again < 6000, `${tap.bytes.up - again} bytes went up`);
    await user.json(["code", "edit", "../copy"]);
    assert.equal(read(user.path("../copy/lib/module1.py")), "edited");
  });

  await t.step("a retry runs the checkout's code, and from anywhere else the same code again", async () => {
    const script = user.script(`print("first")\nsys.exit(1)`);
    world.write(script, "print('the server')");
    const { job_id } = await agent.run(script);
    assert.match((await world.json(["retry", job_id])).warnings[0], /same uploaded code/);
    assert.equal((await agent.wait({ job_id })).log_tail.trim(), "first");
    user.script(`print("mended")`);
    await user.json(["retry", job_id]);
    const job = await agent.wait({ job_id });
    assert.deepEqual([job.attempt, job.owner, read(job.output.path)], [3, "alice", "mended\n"]);
  });

  await t.step("a module, a shell script and a pipeline are found in the checkout", async () => {
    user.write("jobs/pkg/__main__.py", "open('stage1', 'w').write('one')");
    const first = await agent.call("run_python_on_gpu", { module: "jobs.pkg" });
    user.write("jobs/go.sh", "#!/bin/sh\ncat stage1");
    assert.equal((await agent.succeed("jobs/go.sh", { inputs: [first.job_id] })).log_tail, "one");
    assert.match(
      (await agent.refused("INVALID_ARGUMENT", "run_python_on_gpu", { script_path: "jobs/og.sh" })).message,
      /jobs.go\.sh/,
    );
  });

  await t.step("the commands that look work too", async () => {
    const script = user.script(`metrics(loss=float(sys.argv[1]))\nopen("m", "w").write(sys.argv[1])`);
    const { sweep_id } = await user.json(["sweep", script, "--runs", '[["2"], ["1"]]', "--metric", "loss"]);
    assert.match((await user.cli(["wait", sweep_id])).stdout, /of alice done, 2 runs: 2 succeeded\n.*\n1 +1 /);
    const { jobs } = await user.json(["jobs", "--sweep-id", sweep_id]);
    assert.deepEqual(jobs.map(({ job_id }: Any) => read(user.path("results", job_id, "m"))), ["1", "2"]);
    const ids = jobs.map(({ job_id }: Any) => job_id);
    const expected: [string[], RegExp][] = [
      [["jobs"], /JOB +OWNER.*\n\S+ +alice +succeeded/],
      [["status", ids[0]], /owner +alice[^]*outputs +results\/job-/],
      [["metrics", sweep_id], /^loss/],
      [["diff", ...ids], /loss/],
      [["report"], /the work of alice/],
      [["usage"], /alice/],
      [["nodes"], /localhost/],
      [["stop", "--all"], /Nothing is active/],
    ];
    await Promise.all(expected.map(async ([args, shown]) => {
      const { code, stdout, stderr } = await user.cli(args);
      assert.match(stdout, shown, `${args}: ${stderr}`);
      assert.equal(code, 0);
    }));
  });

  await t.step("code that waits in the queue does not start once the policy takes no uploads", async () => {
    const gate = await agent.launch(user.script(`hold("gate")`), { gpu_count: 2 });
    const waiting = await agent.launch(user.script("pass"), { queue: true });
    await world.approve({ accept_uploads: false });
    world.release("gate");
    await agent.wait(gate);
    assert.equal((await agent.wait(waiting)).error.code, "POLICY_DENIED");
  });
});

test("a job's files come to the checkout whole, and the user's own changes stay", [], async (t) => {
  const { world, user, tap } = await labOfOne();
  await using _ = world;
  const agent = await user.agent();
  const script = user.script(`
    os.makedirs(OUT + "/step-1")
    for name in ["step-1/model", "notes.txt"]: open(f"{OUT}/{name}", "w").write("early")
    hold("rotate")
    os.remove(OUT + "/step-1/model"); os.rmdir(OUT + "/step-1")
    os.makedirs("step-2"); os.makedirs("empty")
    open("step-2/model", "w").write("late")
    open(OUT + "/notes.txt", "w").write("the job's")
    open("run é\\n.sh", "w").write("x"); os.chmod("run é\\n.sh", 0o755)
    os.symlink("step-2", "latest")
    os.symlink("/etc/passwd", OUT + "/leak")`);
  const job = await agent.launch(script);
  const own = (path: string) => join(job.output_dir, path);

  await t.step("the log streams, and `fetch` brings what a running job has so far", async () => {
    const follower = world.spawn(["logs", "-f", job.job_id], user.options());
    const reader = follower.stdout.getReader();
    assert.match(new TextDecoder().decode((await reader.read()).value), /holding/);
    reader.releaseLock();
    await user.json(["fetch", job.job_id]);
    assert.deepEqual(namesIn(job.output_dir), ["notes.txt", "step-1/model"]);
    Deno.writeTextFileSync(own("notes.txt"), "the user's notes");
    world.release("rotate");
    assert.equal((await finished(follower)).code, 0);
  });

  await t.step("a rotated checkpoint goes, a changed file stays, and no link leads out", async () => {
    const { outputs, conflicts, warnings } = await agent.wait(job);
    assert.deepEqual(list(job.output_dir).sort(), [
      "empty",
      "latest",
      "notes.conflict-server.txt",
      "notes.txt",
      "run é\n.sh",
      "step-2",
    ]);
    assert.deepEqual(["latest/model", "notes.txt", "notes.conflict-server.txt"].map((path) => read(own(path))), [
      "late",
      "the user's notes",
      "the job's",
    ]);
    assert.ok(Deno.statSync(own("run é\n.sh")).mode! & 0o100);
    assert.deepEqual([outputs, conflicts.map(({ path }: Any) => path)], ["conflict", [
      `results/${job.job_id}/notes.txt`,
    ]]);
    assert.match(warnings.join(), /leak \(a link to outside/);
  });

  await t.step(
    "only `fetch` brings back what was deleted here, and it deletes nothing that the server has cleared",
    async () => {
      Deno.removeSync(own("step-2/model"));
      await user.json(["status", job.job_id]);
      assert.ok(!exists(own("step-2/model")));
      Deno.removeSync(world.path("results", job.job_id, "run é\n.sh"));
      await user.json(["fetch", job.job_id]);
      assert.deepEqual([read(own("step-2/model")), read(own("run é\n.sh"))], ["late", "x"]);
    },
  );

  const large = user.script(`
    import hashlib
    data = os.urandom(30_000_000)
    open("ckpt.pt", "wb").write(data)
    print(hashlib.sha256(data).hexdigest())`);
  const { job_id, output_dir } = await user.json(["run", "--detach", large]);
  const { jobs: [{ log_tail }] } = await world.json(["wait", job_id]);
  const checkpoint = join(output_dir, "ckpt.pt");

  await t.step("a download that is held up is pending, and one that is killed goes on from there", async () => {
    const [before, resumed] = [tap.bytes.down, Promise.withResolvers<void>()];
    tap.onPiece = (_, piece) => piece.length > 10_000 && tap.bytes.down - before > 20e6 && resumed.promise;
    const status = await user.json(["status", job_id]);
    assert.deepEqual([status.outputs, exists(checkpoint)], ["pending", false]);
    const waiting = world.spawn(["wait", job_id], user.options());
    await until("most has come", () => filesBelow(output_dir).some((path) => Deno.statSync(path).size > 19e6));
    waiting.kill("SIGKILL");
    await finished(waiting);
    resumed.resolve();
    const again = tap.bytes.down;
    await user.json(["wait", job_id]);
    assert.deepEqual([sha256(Deno.readFileSync(checkpoint)), list(output_dir)], [log_tail.trim(), ["ckpt.pt"]]);
    assert.ok(tap.bytes.down - again < 12e6);
  });

  await t.step("a file that is damaged on its way never gets its name", async () => {
    Deno.removeSync(checkpoint);
    let damaged = 0;
    // The middle of a large piece is all but certainly the file's own bytes, and not HTTP's.
    tap.onPiece = (_, piece) => piece.length > 60_000 && damaged++ === 0 && (piece[30_001] ^= 1);
    const before = tap.bytes.down;
    await user.json(["fetch", job_id]);
    assert.equal(sha256(Deno.readFileSync(checkpoint)), log_tail.trim());
    assert.ok(tap.bytes.down - before > 59e6, "the damaged file was not asked for again");
  });
});

test("a server's own certificate is trusted through DENO_CERT, and not without it", [], async () => {
  await using world = await World.local();
  const file = (name: string) => join(world.dir, name);
  const make = (name: string, ...more: string[]) =>
    run([
      "openssl",
      "req",
      "-x509",
      "-newkey",
      "ec",
      "-pkeyopt",
      "ec_paramgen_curve:P-256",
      "-nodes",
      "-subj",
      `/CN=${name}`,
      "-keyout",
      file(`${name}.key`),
      "-out",
      file(`${name}.pem`),
      ...more,
    ]);
  await make("lab");
  await make(
    "server",
    "-CA",
    file("lab.pem"),
    "-CAkey",
    file("lab.key"),
    "-addext",
    "subjectAltName=IP:127.0.0.1",
    "-addext",
    "basicConstraints=CA:FALSE",
  );
  const server = await HttpServer.start(world, ["--tls-cert", file("server.pem"), "--tls-key", file("server.key")]);
  const user = await Laptop.of(world, "alice", server.url);
  assert.match((await user.refused("SERVER_UNREACHABLE", ["jobs"])).hint, /DENO_CERT/);
  assert.deepEqual((await user.json(["jobs"], { env: { DENO_CERT: file("lab.pem") } })).jobs, []);
});

test("`init --server` sets a checkout and its agent up, with no token in any file", [], async () => {
  const { world, user } = await labOfOne();
  await using _ = world;
  delete user.env.GPU_BROKER_SERVER;
  const clients = "claude,codex,cursor,opencode";
  const { written, notes } = await user.json(["init", "--server", `${user.server}/mcp`, "--client", clients]);
  assert.match(notes[0], /as alice in .* \(scope run\)/);
  assert.ok(written.includes(".mcp.json") && !exists(user.path("gpubroker.toml")));
  assert.equal(read(user.path(".gitignore")), "/results/\n/logs/\n");
  assert.match(read(user.path(".codex/config.toml")), /env_vars = .*"GPU_BROKER_TOKEN"/s);
  assert.equal(
    JSON.parse(read(user.path(".cursor/mcp.json"))).mcpServers.gpubroker.env.GPU_BROKER_TOKEN,
    "${env:GPU_BROKER_TOKEN}",
  );
  assert.equal((await user.json(["doctor"])).status, "pass");

  const { command, args, env } = JSON.parse(read(user.path(".mcp.json"))).mcpServers.gpubroker;
  const variables = { ...world.env, ...user.env, ...env, CLAUDE_CODE_SESSION_ID: "chat" };
  const agent = await Agent.overStdio([command, ...args], variables, "/");
  world.cleanups.push(() => agent.client.close());
  const job = await agent.launch(user.script(`hold("end")\nopen("model", "w").write("done")`));
  const event = JSON.stringify({ hook_event_name: "Stop", session_id: "chat", cwd: user.path("jobs") });
  const hook = user.cli(["hook"], { stdin: event });
  world.release("end");
  const { code, stderr } = await hook;
  assert.deepEqual([code, stderr.split(". ")[0]], [2, `GPU job ${job.job_id} is over: succeeded`]);
  assert.equal(read(join((await agent.wait(job)).output_dir, "model")), "done");
  assert.equal((await user.json(["status", job.job_id], { cwd: user.path("jobs") })).output_dir, job.output_dir);
  assert.deepEqual(filesBelow(user.env.HOME).filter((path) => read(path).includes(user.token)), []);

  await user.json(["init", "--no-server", "--client", "claude"]);
  assert.doesNotMatch(read(user.path(".mcp.json")), /GPU_BROKER_SERVER/);
  assert.deepEqual((await user.json(["jobs"])).jobs, []);
});
