import assert from "node:assert/strict";
import { basename, join } from "node:path";
import { sha256 } from "../../src/base/hash.ts";
import { VERSION } from "../../src/base/self.ts";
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

  await t.step("another checkout cannot retry it, unless its own has gone", async () => {
    const [old, moved] = [user.path("../old"), user.path("../moved")];
    user.write("../old/jobs/train.py", "open('data/mine.txt')");
    const { job_id, error } = await user.json(["run", "jobs/train.py"], { cwd: old, code: 1 });
    assert.match(error.hint, /server's data_roots/);
    assert.match((await user.refused("INVALID_ARGUMENT", ["retry", job_id])).message, /ran from .*\/old,/);
    Deno.renameSync(old, moved);
    assert.match((await user.json(["retry", job_id], { cwd: moved })).warnings.join(), /code of .*\/old before/);
    await world.json(["wait", job_id], { code: 1 });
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
    open(OUT.encode() + b"/caf\\xe9", "w").close()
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
    assert.match(warnings.join(), /caf. \(a name that is not UTF-8.*leak \(a link to outside/);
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

test("what users' code writes and reads by the same names stays each one's own", [], async (t) => {
  const { world, user: alice } = await labOfOne({ data_roots: ["../data"], write_roots: ["results", "tables"] });
  await using _ = world;
  const bob = await Laptop.of(world, "bob", alice.server);
  const writer = `for folder in ["results", "tables"]: open(folder + "/score.json", "w").write(sys.argv[1])`;
  const jobs: Any[] = [];
  for (const user of [alice, bob]) jobs.push(await user.json(["run", user.script(writer), user.name]));

  await t.step("a file in the first write root is the job's own, and the other roots are shared", () => {
    assert.deepEqual(jobs.map(({ output_dir }) => read(join(output_dir, "results/score.json"))), ["alice", "bob"]);
    assert.deepEqual([exists(world.path("results/score.json")), read(world.path("tables/score.json"))], [false, "bob"]);
  });

  await t.step("a job finds there only what it has as inputs", async () => {
    const reader = bob.script(
      `import glob\nprint([open(path).read() for path in glob.glob("results/**/*.json", recursive=True)])`,
    );
    const seen = async (...flags: string[]) => (await bob.json(["run", ...flags, "--", reader])).log_tail.trim();
    assert.equal(await seen(), "[]");
    assert.equal(await seen("--inputs", jobs[1].job_id), "['bob']");
    assert.equal(await seen("--inputs", `results/${jobs[1].job_id}/results`), "['bob']");
    assert.equal(
      (await bob.api("run_python_on_gpu", { script_path: reader, inputs: ["results"] })).error.code,
      "POLICY_DENIED",
    );
  });

  await t.step("of the server's neighbours, it has only those that the policy names", async () => {
    for (const name of ["data", "mylib"]) world.write(`../${name}/file`, name);
    const { log_tail } = await alice.json([
      "run",
      alice.script(`print(os.path.exists("../mylib"), os.path.exists("../project"), open("../data/file").read())`),
    ]);
    assert.equal(log_tail.trim(), "False False data");
  });

  await t.step("a log that two users give the same name is two files", async () => {
    const launch = (user: Laptop) =>
      user.json(["run", "--output-file", "logs/train.log", user.script(`print("${user.name}")`)]);
    const first = await launch(alice);
    Deno.removeSync(world.path("logs", basename(first.output.path)));
    const second = await launch(bob);
    assert.notEqual(basename(second.output.path), basename(first.output.path));
    await alice.json(["fetch", first.job_id]);
    assert.deepEqual([read(first.output.path), read(second.output.path)], ["alice\n", "bob\n"]);
  });
});

test("results that are cleared away on the server are not deleted here, nor called home", [], async () => {
  const { world, user } = await labOfOne();
  await using _ = world;
  const clear = (jobId: string) => Deno.removeSync(world.path("results", jobId), { recursive: true });
  const script = user.script(`open("model.pt", "w").write("the only copy")`);
  const [fetched, unseen] = [await user.json(["run", script]), await user.json(["run", "--detach", "--queue", script])];
  await world.json(["wait", unseen.job_id]);
  for (const { job_id } of [fetched, unseen]) clear(job_id);
  const { jobs: [lost] } = await user.json(["wait", unseen.job_id], { code: 1 });
  assert.deepEqual([lost.outputs, /removed on the server/.test(lost.outputs_error.message)], ["lost", true]);
  assert.equal((await user.json(["status", fetched.job_id])).outputs, "home");

  user.script(`open("eval.json", "w").write("1")`);
  await user.json(["retry", fetched.job_id]);
  await user.json(["wait", fetched.job_id]);
  assert.deepEqual(namesIn(fetched.output_dir), ["eval.json", "model.pt"]);
});

test("a server cannot have a file written anywhere but in the job's folder and its logs", [], async () => {
  await using world = new World();
  const job_id = "job-20261231T204210Z-k7mqx3fa9d";
  const own = `results/${job_id}`;
  let sent: { output_dir: string; logs: string[]; path: string };
  const lines = (...values: object[]) => values.map((value) => `${JSON.stringify(value)}\n`).join("");
  const server = Deno.serve({ hostname: "127.0.0.1", port: 0, onListen() {} }, ({ url }) => {
    const { path, ...places } = sent;
    const file = { kind: "file", path, key: "key", size: 2, offset: 0, is_executable: true, changed_at: 0 };
    const body = url.endsWith("/read_job_files")
      ? lines({ result: { attempt: 1, total_bytes: 2, ...places }, has_body: true }, file) + "hi" +
        lines({ hash: sha256("hi") }, { kind: "end" })
      : lines({ result: { job_id, job_lifecycle: "running", root: "/lab" } });
    return new Response(body, { headers: { "Gpubroker-Version": VERSION } });
  });
  world.cleanups.push(() => server.shutdown());
  const user = new Laptop(world, "alice", `http://127.0.0.1:${server.addr.port}`, "token");
  for (
    sent of [
      { output_dir: ".git/hooks", logs: [], path: ".git/hooks/pre-commit" },
      { output_dir: `../${job_id}`, logs: [], path: `../${job_id}/file` },
      { output_dir: own, logs: ["conftest.py"], path: "conftest.py" },
      { output_dir: own, logs: [], path: `${own}/../../conftest.py` },
    ]
  ) {
    await user.refused("HOST_ERROR", ["fetch", job_id]);
    assert.deepEqual([filesBelow(user.checkout), exists(user.path("..", job_id))], [[], false]);
  }
  sent = { output_dir: own, logs: [], path: `${own}/model` };
  await user.json(["fetch", job_id]);
  assert.equal(read(user.path(own, "model")), "hi");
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
  const policy = read(world.path("gpubroker.toml"));
  world.write("gpubroker.toml", `${policy}\n[users.Alice]\nmax_gpus = 1\n`);
  assert.match((await user.cli(["doctor"])).stdout, /fail +uploads +.*approv/);
  assert.match((await world.cli(["doctor"])).stdout, /warn +users +.*"Alice".*Did you mean "?alice/);
  world.write("gpubroker.toml", policy);
  assert.match((await user.refused("UNAUTHENTICATED", ["jobs"], { env: { GPU_BROKER_TOKEN: "" } })).message, /not set/);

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
