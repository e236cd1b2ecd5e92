import assert from "node:assert/strict";
import { join } from "node:path";
import type { Agent } from "../rig/agent.ts";
import { PROGRAMS, test } from "../rig/needs.ts";
import { giveInstallers } from "../rig/package_index.ts";
import { type Any, exists, filesBelow, finished, kill, list, put, range, read, run, until } from "../rig/util.ts";
import { buildsOn, NEEDS, pyproject, SHOW_ALPHA, startLab } from "./lab.ts";

const REQUIREMENTS = { environment: { file: "requirements.txt" } };
const retry = (agent: Agent, { job_id }: Any) => agent.call("manage_gpu_job", { action: "retry", job_id });

test("twenty jobs wait for one build, hold no GPU, and hold up no other work", NEEDS, async () => {
  const { world, index, hosts: [host] } = await startLab();
  await using _ = world;
  await world.approve({ environment: { file: "script" }, max_gpus: 2 });
  const script = world.write("jobs/a.py", `# /// script\n# dependencies = ["alpha"]\n# ///\n${SHOW_ALPHA}`);
  const [agent, release] = [await world.agent(), index.hold()];
  const jobs = await Promise.all(range(20).map(() => agent.launch(script)));
  assert.deepEqual(new Set(jobs.map(({ status }) => status)), new Set(["queued"]));
  await agent.statusShows(jobs[0], ({ waiting_for }) => /^the environment to be built on a \(.*\): /.test(waiting_for));
  for (const job of jobs) await agent.logShows(job, /\$ uv pip install/);
  assert.deepEqual(await agent.availability(), ["available", "available"]);
  const other = await agent.launch(world.script(`hold("other")`), { gpu_count: 2 });
  await agent.statusShows(jobs[0], ({ waiting_for }) => /max_gpus/.test(waiting_for));
  const following = world.spawn(["logs", "-f", jobs[0].job_id]);
  for (const [stream, expected] of [[following.stdout, /\$ uv/], [following.stderr, /^waiting for /m]] as const) {
    const reader = stream.getReader();
    assert.match(new TextDecoder().decode((await reader.read()).value), expected);
    reader.releaseLock();
  }
  world.release("other");
  assert.equal((await agent.wait(other)).job_lifecycle, "succeeded");
  release();
  for (const job of jobs) assert.equal((await agent.wait(job)).log_tail, "2.0");
  assert.equal((await finished(following)).stdout, "2.0\n");
  assert.equal(buildsOn(host).length, 1);
});

test("a queued job gets the packages that it was submitted with", NEEDS, async () => {
  const { world, index, hosts: [host] } = await startLab({ hosts: { a: { gpus: 1 } } });
  await using _ = world;
  const agent = await world.agent();
  await world.approve();
  await agent.launch(world.script(`hold("first")`));
  await world.approve({ environment: { file: "uv.lock" } });
  const jobs = [];
  for (const version of ["1.0", "2.0"]) {
    world.write("pyproject.toml", pyproject([`alpha==${version}`]));
    await index.uv("lock");
    jobs.push(await agent.launch(world.script(SHOW_ALPHA), { queue: true }));
  }
  Deno.removeSync(world.path("uv.lock"));
  const built = () => filesBelow(join(host.state, "environments")).filter((path) => path.endsWith("ready.json"));
  await until("both are built while the GPU is busy", () => built().length === 2);
  world.release("first");
  const ended = await Promise.all(jobs.map((job) => agent.wait(job)));
  assert.deepEqual(ended.map(({ log_tail }) => log_tail), ["1.0", "2.0"]);
  assert.notEqual(ended[0].environment, ended[1].environment);
});

test("a build that is killed halfway is done again, and two brokers share one", NEEDS, async (t) => {
  const { world, index, hosts: [host] } = await startLab();
  await using _ = world;
  await world.approve(REQUIREMENTS);
  const [agent, script] = [await world.agent(), world.script(SHOW_ALPHA)];
  const installers = () => world.processes(/\/uv pip install/);
  const victims: Record<string, () => number[]> = {
    installer: installers,
    "whole run and the brokers": () => {
      const running = buildsOn(host).map((id) => join(host.state, "runs", id)).find((run) =>
        !exists(`${run}/outcome.json`)
      );
      const { supervisor } = JSON.parse(read(`${running}/started.json`));
      return [...world.keepers(), supervisor.pid, ...world.processes(/environment\.build/), ...installers()];
    },
  };
  for (const [round, [name, pids]] of Object.entries(victims).entries()) {
    await t.step(`its ${name}`, async () => {
      const [version, release, before] = [`${round + 1}.0`, index.hold(), buildsOn(host).length];
      world.write("requirements.txt", `alpha==${version}`);
      const job = await agent.launch(script);
      await until("it downloads", () => index.requests.some((line) => line.includes(`alpha-${version}`)));
      for (const pid of pids()) kill(pid);
      await agent.statusShows(job, () => buildsOn(host).length === before + 2);
      release();
      assert.equal((await agent.wait(job)).log_tail, version);
      const builds = list(join(host.state, "environments")).map((key) =>
        list(join(host.state, "environments", key)).filter((name) => !name.startsWith("used"))
      );
      assert.deepEqual(builds, range(round + 1).map(() => ["2"]));
    });
  }

  await t.step("brokers that share no store", async () => {
    const env = { GPU_BROKER_HOME: join(world.dir, "other-state") };
    await world.approve({}, env);
    world.write("requirements.txt", "beta");
    const [agents, before] = [[agent, await world.agent({ env })], buildsOn(host).length];
    // Both see no build, and ask for the same one once the host has told them about its installer.
    const gate = join(world.dir, "gate");
    const ask = `if [ "$1" = --version ]; then touch ${gate}.$$; until [ -e ${gate} ]; do sleep 0.02; done; fi`;
    put(join(host.bin, "uv"), `#!/bin/sh\n${ask}\nexec ${PROGRAMS.uv} "$@"\n`, 0o755);
    const racing = Promise.all(agents.map((one) => one.succeed(script)));
    await until("both have looked", () => list(world.dir).filter((name) => name.startsWith("gate.")).length === 2);
    put(gate, "");
    const jobs = await racing;
    assert.deepEqual([jobs.map(({ log_tail }) => log_tail), buildsOn(host).length], [["2.0", "2.0"], before + 1]);
  });
});

test("a failed build gives the resolver's lines and a next step, and no credential", NEEDS, async (t) => {
  const { world, index, hosts: [host] } = await startLab({
    hosts: { a: {}, small: { setup: "mkdir -p /mnt/state; mount -t tmpfs -o size=6m tmpfs /mnt" } },
  });
  await using _ = world;
  await world.approve({ ...REQUIREMENTS, hosts: { small: { state_dir: "/mnt/state" } } });
  const [agent, script] = [await world.agent(), world.script(SHOW_ALPHA)];
  const failure = async (host = "a") => {
    const job = await agent.run(script, { host });
    assert.deepEqual([job.job_lifecycle, job.error.code], ["failed", "ENVIRONMENT_FAILED"], JSON.stringify(job));
    assert.match(await agent.log(job), /The build failed/);
    return { job, said: [job.error.message, job.error.hint, ...job.error.evidence].join("\n") };
  };

  await t.step("a missing package, which a retry gets once it is there", async () => {
    world.write("requirements.txt", "alpha\nlate");
    const { job, said } = await failure();
    assert.match(said, /missing from the index.*late was not found/s);
    await index.add({ name: "late", version: "1" });
    assert.equal((await agent.wait(await retry(agent, job))).log_tail, "2.0");
  });

  await t.step("a full disk, after which another host takes the job", async () => {
    // It has no room for uv either, and is the first to answer.
    host.smiFile("before", "sleep 0.3");
    world.write("requirements.txt", "alpha>0");
    assert.equal((await (await world.agent()).succeed(script)).host, "a");
    host.smiFile("before", "");
    giveInstallers(world.hosts[1]);
    await index.add({ name: "large", version: "1", files: { "large.txt": "x".repeat(12e6) } });
    world.write("requirements.txt", "alpha\nlarge");
    assert.match((await failure("small")).said, /disk is full.*state_dir.*No space left/s);
    assert.equal((await agent.succeed(script)).host, "a");
    world.write("requirements.txt", "alpha");
    await agent.succeed(script, { host: "small" });
  });

  await t.step("a stale lock", async () => {
    world.write("pyproject.toml", pyproject(["alpha"]));
    await index.uv("lock");
    world.write("pyproject.toml", pyproject(["beta"]));
    await world.approve({ environment: { file: "uv.lock" } });
    assert.match((await failure()).said, /Run `uv lock`.*needs to be updated/s);
  });

  await t.step("a slow failure beside a host that is down", async () => {
    await world.hosts[1].stop();
    await index.add({ name: "doomed", version: "1", requires: ["never"] });
    world.write("requirements.txt", "doomed");
    await world.approve(REQUIREMENTS);
    const [release, job] = [index.hold(), await agent.launch(script)];
    release();
    assert.deepEqual([job.status, (await agent.wait(job)).error.code], ["queued", "ENVIRONMENT_FAILED"]);
  });

  await t.step("a token in the index's path", async () => {
    await world.approve({ hosts: { a: { env: { UV_DEFAULT_INDEX: "$INDEX" } } } });
    await world.killBrokers();
    Deno.symlinkSync(".", join(index.folder, "hushTOKEN"));
    Deno.removeSync(join(index.folder, "simple/doomed/doomed-1-py3-none-any.whl"));
    const { stderr } = await world.cli(["run", "--host", "a", script], {
      env: { INDEX: `${index.origin}/hushTOKEN/simple` },
    });
    assert.match(stderr, /\*\*\*\*\/doomed\/doomed-1/);
    assert.doesNotMatch(stderr, /hush/);
  });

  await t.step("credentials", async () => {
    index.requireLogin("me:right/hush");
    world.write("leaky/setup.py", "import os; raise SystemExit(str(dict(os.environ)))");
    await index.addBackends();
    await world.approve({ ...REQUIREMENTS, hosts: { a: { env: { UV_DEFAULT_INDEX: "$INDEX", UV_NO_CACHE: 1 } } } });
    const runWith = async (password: string, requirements: string, code: number) => {
      await world.killBrokers();
      world.write("requirements.txt", requirements);
      const env = { INDEX: index.url.replace("//", `//me:${encodeURIComponent(password)}@`) };
      const ran = await world.cli(["run", "--host", "a", script], { env });
      assert.equal(ran.code, code, ran.stderr);
      assert.doesNotMatch(ran.stdout + ran.stderr, /hush/);
      return ran.stderr;
    };
    assert.match(await runWith("wrong/hush", "beta", 1), /refused the login/);
    await runWith("right/hush", "beta", 0);
    await runWith("right/hush", "./leaky", 1);
    assert.ok(filesBelow(join(host.state, "runs")).some((path) => read(path).includes("'UV_DEFAULT_INDEX': '****'")));
    const stored = [world.project, join(world.dir, "state"), host.home].flatMap(filesBelow);
    assert.deepEqual(stored.filter((path) => Deno.lstatSync(path).isFile && /(\/|%2F)hush/.test(read(path))), []);
  });

  await t.step("no network", async () => {
    index.stop();
    world.write("requirements.txt", "alpha\nnever-seen");
    await world.approve({ hosts: {} });
    const { error } = await world.json(["run", "--host", "a", script], { code: 1 });
    assert.match(JSON.stringify(error), /cannot reach the package index.*HTTPS_PROXY.*Connection refused/);
  });
});

test("a host that has the environment is preferred, and one with its own Python needs none", NEEDS, async () => {
  const { world, hosts: [a, b] } = await startLab({ hosts: { a: { gpus: 1 }, b: { gpus: 1 } } });
  await using _ = world;
  world.write("requirements.txt", "alpha");
  const env = { ...world.settings.env, WHERE: "anywhere" };
  await world.approve({ ...REQUIREMENTS, env, hosts: { b: { env: { WHERE: "b" } } } });
  const [agent, script] = [await world.agent(), world.script(`print(os.environ["WHERE"])`)];
  await agent.succeed(script, { host: "b" });
  // The other host answers first.
  b.smiFile("before", "sleep 0.3");
  for (const _ of range(3)) assert.equal((await (await world.agent()).succeed(script)).log_tail, "b");
  assert.deepEqual(buildsOn(a), []);
  await agent.launch(world.script(`hold("b")`));
  assert.equal((await agent.succeed(script)).log_tail, "anywhere");

  world.write("requirements.txt", "beta");
  await world.approve({ hosts: { a: { python: "/usr/bin/python3" } } });
  assert.deepEqual([(await agent.succeed(script, { host: "a" })).environment, buildsOn(a).length], [null, 1]);
});

test("a job for two GPUs keeps its turn on a busy host that lacks its environment", NEEDS, async () => {
  const { world } = await startLab({ hosts: { a: {}, b: {} } });
  await using _ = world;
  await world.approve({ environment: { file: "script" } });
  const agent = await world.agent();
  const header = '# /// script\n# dependencies = ["alpha"]\n# ///\n';
  const script = world.write("jobs/wide.py", header + read(world.path(world.script(`hold(sys.argv[1])`))));
  await agent.logShows(await agent.launch(script, { host: "b", gpu_count: 2, args: ["never"] }), /holding/);
  await agent.launch(world.script(`hold("a")`), { host: "a" });
  const wide = await agent.launch(script, { gpu_count: 2, queue: true, args: ["a"] });
  await agent.refused("NO_FREE_GPU", "run_python_on_gpu", { script_path: world.script("pass") });
  world.release("a");
  assert.equal((await agent.wait(wide)).host, "a");
});

test("an installer that arrives damaged is refused, and sent again", NEEDS, async () => {
  const { world, hosts: [host] } = await startLab();
  await using _ = world;
  await world.approve(REQUIREMENTS);
  const [agent, script] = [await world.agent(), world.script(SHOW_ALPHA)];
  world.write("requirements.txt", "alpha==1.0");
  await agent.succeed(script);
  const installers = join(host.state, "installers");
  Deno.removeSync(installers, { recursive: true });
  put(filesBelow(join(host.state, "blobs")).find((path) => Deno.statSync(path).size > 4e6)!, "damaged");
  world.write("requirements.txt", "alpha==2.0");
  const failed = await agent.run(script);
  assert.match(failed.error.message, /does not match its hash/);
  assert.deepEqual(list(installers), []);
  assert.equal((await agent.wait(await retry(agent, failed))).log_tail, "2.0");
});

test("a change of the policy's python leads to a new build", [...NEEDS, "python39"], async () => {
  const { world } = await startLab();
  await using _ = world;
  world.write("requirements.txt", "alpha");
  const [agent, script] = [await world.agent(), world.script("print(sys.version_info[1] == 9)")];
  for (const python of ["python3", PROGRAMS.python39]) {
    await world.approve({ ...REQUIREMENTS, python });
    assert.equal((await agent.succeed(script)).log_tail, python === "python3" ? "False" : "True");
  }
});

test("torch's CUDA build fits the driver, or the launch says why not", NEEDS, async (t) => {
  const drivers = {
    old: { gpus: [{ driver_version: "535.104.05" }] },
    new: { gpus: [{ driver_version: "580.65.06" }] },
  };
  // A real driver on the machine that runs the tests must not show through.
  const setup = "[ ! -d /sys/module/nvidia ] || mount -t tmpfs tmpfs /sys/module/nvidia";
  const { world, index } = await startLab({
    hosts: { old: { ...drivers.old, setup }, new: { ...drivers.new, setup } },
  });
  await using _ = world;
  const torch = (version: string, cuda: string) => ({
    name: "torch",
    version,
    files: {
      "torch/__init__.py": "",
      "torch/version.py": `__version__ = '${version}'\ncuda: Optional[str] = ${cuda}\n`,
    },
  });
  await index.add(torch("2.7", "None"), torch("2.8", "'12.8'"), torch("2.11", "'13.0'"));
  await world.approve(REQUIREMENTS);
  const [agent, script] = [await world.agent(), world.script("import torch")];

  await t.step("a build that is too new", async () => {
    world.write("requirements.txt", "torch");
    const { checks } = await world.json(["doctor", "--build"], { code: 1 });
    assert.deepEqual(checks.filter(({ status }: Any) => status === "fail").map(({ host, name }: Any) => [host, name]), [
      ["old", "environment"],
    ]);
    const error = await agent.refused("DRIVER_LIBRARY_MISMATCH", "run_python_on_gpu", {
      script_path: script,
      host: "old",
    });
    assert.match(`${error.message} ${error.hint}`, /CUDA 13.0.*driver 580.*535.104.05.*"cu126"/);
    assert.equal((await agent.succeed(script)).host, "new");
    await agent.succeed(script, { host: "old", gpu_count: 0 });
  });

  await t.step("one that fits, and one without CUDA", async () => {
    world.write("requirements.txt", "torch==2.8");
    assert.equal((await agent.succeed(script, { host: "old" })).warnings, undefined);
    world.write("requirements.txt", "torch==2.7");
    assert.match((await agent.succeed(script, { host: "old" })).warnings[0], /torch has no CUDA/);
  });

  await t.step("with the usual index, an older driver gets torch from the index of its own CUDA", async () => {
    const askedFor = async (host: string) => (await agent.run(script, { host })).error.evidence.join(" ");
    await world.approve({ env: { UV_HTTP_RETRIES: 0 } });
    assert.match(await askedFor("old"), /\/whl\/cu12\d\/torch/);
    assert.match(await askedFor("new"), /\/simple\/torch/);
    await world.approve({ environment: { file: "requirements.txt", torch_backend: "cu118" } });
    assert.match(await askedFor("new"), /\/whl\/cu118\/torch/);
  });
});

test("doctor names the imports that a host lacks, and builds the environment when asked", NEEDS, async () => {
  const { world, hosts: [host] } = await startLab();
  await using _ = world;
  world.write(
    "tools/train.py",
    '"""\nimport prose\n"""\nimport json, helper\ntry:\n  import optional\nexcept ImportError: pass',
  );
  world.write("tools/helper.py", "from alpha.inner import x");
  const doctor = async (code: number, ...flags: string[]) => {
    const { checks } = await world.json(["doctor", ...flags], { code });
    return checks.filter(({ name }: Any) => ["environment", "imports"].includes(name))
      .map(({ name, status, message }: Any) => `${name} ${status} ${message}`).join("\n");
  };
  await world.approve({ script_roots: ["tools"], preload: ["json.tool", "trch.nn"] });
  assert.match(await doctor(1), /^imports fail \S+ lacks alpha \(tools\/train.py\), trch \(the policy's preload\)\. /);
  await world.approve({ preload: [] });
  world.write("requirements.txt", "missing");
  await world.approve(REQUIREMENTS);
  assert.match(await doctor(0), /^environment skip .*doctor --build/);
  assert.deepEqual(buildsOn(host), []);
  for (const flags of [["--build"], []]) {
    assert.match(await doctor(1, ...flags), /^environment fail .*missing was not found/);
  }
  world.write("requirements.txt", "alpha");
  for (const flags of [["--build"], []]) assert.match(await doctor(0, ...flags), /^environment pass .*\nimports pass/);
});

test("an environment is pruned when it is unused, and not under a job", NEEDS, async () => {
  const { world, hosts: [host] } = await startLab();
  await using _ = world;
  await world.approve(REQUIREMENTS);
  const agent = await world.agent();
  world.write("requirements.txt", "alpha==1.0");
  const running = await agent.launch(world.script(`hold("end"); ${SHOW_ALPHA}`));
  await agent.logShows(running, /holding/);
  world.write("requirements.txt", "alpha==2.0");
  await agent.succeed(world.script("pass"));
  const environments = join(host.state, "environments");
  await until(
    "the builds have ended",
    () => buildsOn(host).every((id) => exists(join(host.state, "runs", id, "outcome.json"))),
  );
  assert.equal(filesBelow(environments).filter((path) => /alpha\..*pyc$/.test(path)).length, 2);
  await until("the first pruning is over", () => exists(join(host.state, "pruned")));
  await run(["sh", "-c", "touch -d '8 days ago' pruned environments/*/used package_cache/used"], { cwd: host.state });
  await world.approve({ hosts: { a: { python: "python3" } } });
  await (await world.agent()).succeed(world.script("pass"));
  await until("one is left", () => list(environments).length === 1 && !exists(join(host.state, "package_cache")));
  world.release("end");
  assert.match((await agent.wait(running)).log_tail, /1.0$/);
  await world.approve({ hosts: {} });
  assert.equal((await agent.succeed(world.script(SHOW_ALPHA))).log_tail, "2.0");
});

test("a package that is built on this machine does not see the URL for notifications", NEEDS, async () => {
  const { world, index } = await startLab({ hosts: {} });
  await using _ = world;
  world.env.HOOK_URL = `${index.origin}/hook`;
  await index.addBackends();
  world.write(
    "leaky/setup.py",
    `import os; raise SystemExit(f"sees {[name for name in ('HOOK_URL', 'TEST_WORLD') if name in os.environ]}")`,
  );
  world.write("requirements.txt", "./leaky");
  await world.approve({
    ...REQUIREMENTS,
    nodes: ["localhost"],
    notify: { url: "$HOOK_URL", format: "json", on: ["budget"] },
  });
  const { stderr } = await world.cli(["run", world.script("pass")]);
  assert.match(stderr, /sees \['TEST_WORLD'\]/);
});
