import assert from "node:assert/strict";
import { DatabaseSync } from "node:sqlite";
import { Tab, UiServer } from "../rig/browser.ts";
import { ask, fakeModel } from "../rig/fake_model.ts";
import { HttpServer } from "../rig/http_server.ts";
import { test } from "../rig/needs.ts";
import { type Any, finished, kill, list, put, range, read, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

// When a model has a GPU, and who can take it away.

async function serve(world: World) {
  const server = await HttpServer.start(world, ["--no-auth", "--rate-limit", "0"]);
  const answer = async (body: object = {}): Promise<Any> => {
    const response = await ask(server.url, body);
    return { status: response.status, headers: response.headers, ...await response.json() };
  };
  const waitsAt = (gate: string, count = 1) =>
    until(`${count} wait at ${gate}`, () => read(world.path(`results/waiting-${gate}`)).length === count);
  return { server, answer, waitsAt, agent: await server.agent() };
}

const serversOf = (world: World) => world.processes(/^\S*python\S* jobs\/s\d+\.py \d+$/);

test(
  "a model grows under load, answers 429 past its limit, and its host frees it with no broker left",
  [],
  async () => {
    await using world = new World({ gpus: 3 });
    const chat = fakeModel(world, { max_replicas: 2, max_requests: 2, idle_sec: 6 });
    await world.approve({ nodes: ["localhost"], workloads: { chat } });
    const [one, other] = await Promise.all([serve(world), serve(world)]);
    const held = [one.answer({ gate: "end" }), other.answer({ gate: "end" })];
    await one.waitsAt("end", 2);
    assert.equal(serversOf(world).length, 1);
    held.push(one.answer({ gate: "end" }), other.answer({ gate: "end" }));
    await one.waitsAt("end", 4);
    const refused = await one.answer();
    assert.deepEqual([refused.status, refused.error.type, refused.headers.get("retry-after")], [
      429,
      "rate_limit_error",
      "1",
    ]);
    assert.deepEqual(await one.agent.availability(), ["reserved", "reserved", "available"]);
    world.release("end");
    assert.equal(new Set((await Promise.all(held)).map(({ pid }) => pid)).size, 2);
    const { pid: oldest } = await held[0];
    await until("a light load has left the newer replica idle", async () => {
      assert.equal((await one.answer()).pid, oldest);
      return serversOf(world).length === 1;
    });
    await world.killBrokers();
    await until("nothing is left running", () => world.processes().length === 0);
    const again = await serve(world);
    assert.deepEqual(await again.agent.availability(), ["available", "available", "available"]);
    assert.equal((await again.answer()).status, 200);
  },
);

test("an idle model gives way, and a busy one does not", [], async (t) => {
  await using world = new World({ gpus: 1 });
  const workloads = { chat: fakeModel(world, { max_replicas: 2, max_requests: 1 }), other: fakeModel(world) };
  await world.approve({ nodes: ["localhost"], workloads });
  const { answer, waitsAt, agent } = await serve(world);
  const script = world.script(`hold(sys.argv[1])`);

  await t.step("to a job in the queue, once its request is answered", async () => {
    const busy = answer({ gate: "answer" });
    await waitsAt("answer");
    const full = await answer();
    assert.deepEqual([full.status, /cannot have another replica/.test(full.error.message)], [429, true]);
    await agent.refused("NO_FREE_GPU", "run_python_on_gpu", { script_path: script });
    const job = await agent.launch(script, { args: ["job"], queue: true });
    assert.equal(job.job_lifecycle, "queued");
    world.release("answer");
    assert.equal((await busy).status, 200);
    await agent.logShows(job, /holding/);
    const refused = await answer();
    assert.deepEqual([refused.status, refused.error.code, serversOf(world)], [503, "NO_FREE_GPU", []]);
    world.release("job");
    await agent.wait(job);
  });

  await t.step("to another model, which waits for that", async () => {
    const busy = answer({ gate: "first" });
    await waitsAt("first");
    const waiting = answer({ model: "other" });
    await until(
      "it is shown as starting",
      async () => (await world.json(["reservations"])).reservations[1]?.state === "starting",
    );
    world.release("first");
    const answers = await Promise.all([busy, waiting]);
    assert.deepEqual([answers.map(({ status }) => status), serversOf(world)], [[200, 200], [answers[1].pid]]);
  });

  await t.step("to a job that does not queue, and to a reservation, which keeps it", async () => {
    await agent.succeed(script, { args: ["job"] });
    await answer();
    const { handle } = await agent.call("reserve_node", { node_id: "localhost", ttl_seconds: 60 });
    assert.equal((await answer()).status, 503);
    await agent.call("release_node", { handle });
  });

  await t.step("to a job that max_gpus holds back", async () => {
    world.local.setGpus([{}, {}]);
    await world.approve({ max_gpus: 1 });
    await answer();
    await agent.succeed(script, { args: ["job"] });
    assert.deepEqual(serversOf(world), []);
  });

  await t.step("to its own new version, once that is approved", async () => {
    const { pid } = await answer();
    world.writePolicy({ env: { VERSION: "2" } });
    assert.equal((await answer()).error.code, "POLICY_NOT_APPROVED");
    await world.approve();
    const renewed = await answer();
    assert.deepEqual([renewed.pid === pid, serversOf(world)], [false, [renewed.pid]]);
  });
});

test(
  "a model goes to a node where it fits and starts, and on to another when that falls silent",
  ["sshd"],
  async () => {
    await using world = new World({ gpus: [{ "memory.total": 8192 }] });
    const hosts = [await world.addHost("gpu1", { gpus: 1 }), await world.addHost("gpu2", { gpus: 1 })];
    const fake: Any = fakeModel(world, { min_vram_gb: 16 });
    const failing = { serve: ["sh", "-c", "echo 'cudaMalloc failed: out of memory'; exit 1", "{port}"] };
    const workloads = { chat: { ...fake, serve: ["model-server", ...fake.serve] }, failing };
    await world.approve({ nodes: ["localhost", "gpu1", "gpu2"], workloads });
    const { answer, agent } = await serve(world);
    const nodes = async () => (await world.json(["reservations"])).reservations.map(({ node_id }: Any) => node_id);

    const failed = await answer({ model: "failing" });
    assert.deepEqual([failed.status, failed.error.code, failed.headers.get("x-should-retry")], [
      502,
      "INSUFFICIENT_VRAM",
      "false",
    ]);
    assert.deepEqual(await agent.availability(), ["available", "available", "available"]);
    assert.match((await world.cli(["logs", "failing"])).stdout, /cudaMalloc/);

    const install = ({ bin }: Any) => put(`${bin}/model-server`, '#!/bin/sh\nexec "$@"\n', 0o755);
    // The host without the program is the only one with a free GPU at first.
    const blocker = await agent.launch(world.script(`hold("end")`), { host: "gpu2" });
    assert.match((await answer()).error.message, /gpu1: The workload could not start.*model-server/);
    install(hosts[1]);
    world.release("end");
    await agent.wait(blocker);
    assert.deepEqual([(await answer()).status, await nodes()], [200, ["gpu2"]]);

    install(hosts[0]);
    await hosts[1].shutDown();
    assert.deepEqual([(await answer()).status, await nodes()], [200, ["gpu2", "gpu1"]]);
  },
);

test("a load outlasts its client, its broker and idle_sec, and only release ends it", [], async () => {
  await using world = new World({ gpus: 1 });
  await world.approve({ nodes: ["localhost"], workloads: { chat: fakeModel(world, { idle_sec: 2 }) } });
  world.write("results/slow", "");
  const [dying, other] = await Promise.all([serve(world), serve(world)]);
  const starts = () => read(world.path("results/starts"));
  const released = other.answer();
  await until("it loads", () => starts() === "x");
  await world.json(["release", "chat"]);
  assert.deepEqual([(await released).error.code, starts()], ["RESERVATION_EXPIRED", "x"]);

  const lost = assert.rejects(dying.answer());
  await until("it loads again", () => starts() === "xx");
  await dying.server.kill();
  await lost;
  await until("nobody has waited for longer than idle_sec", async () => {
    const [{ state, idle_sec }] = (await world.json(["reservations"])).reservations;
    return state === "loading" && idle_sec >= 3;
  });
  const waiting = other.answer();
  world.release("loaded");
  assert.deepEqual([(await waiting).status, starts()], [200, "xx"]);
});

test("an old replica finishes its request while a new one takes over, and an old failure is not told", [], async () => {
  await using world = new World();
  await world.approve({ nodes: ["localhost"], workloads: { chat: fakeModel(world) } });
  const { answer, waitsAt } = await serve(world);
  const last = answer({ gate: "end" });
  await waitsAt("end");
  // What the task loop does when the replica's time is nearly up.
  const [old] = serversOf(world);
  put(`${/\0TMPDIR=([^\0]+)/.exec(read(`/proc/${old}/environ`))![1]}/gpubroker-usage/gate`, "x");
  const { pid } = await answer();
  assert.deepEqual(serversOf(world).toSorted(), [old, pid].toSorted());
  world.release("end");
  assert.equal((await last).pid, old);

  await until("the old one has gone", () => serversOf(world).length === 1);
  world.write("results/broken", "");
  kill(pid);
  await until("its restart has failed", () => world.processes(/taskloop/).length === 0);
  Deno.removeSync(world.path("results/broken"));
  assert.equal((await answer()).status, 200);
});

test("a replica ends by itself before max_job_sec, and when its ready_path does not exist", [], async () => {
  await using world = new World();
  const workloads = { chat: fakeModel(world), lost: fakeModel(world, { ready_path: "/helth" }) };
  await world.approve({ nodes: ["localhost"], max_job_sec: 40, workloads });
  await world.json(["infer", "chat", "{}"]);
  const [folder] = list(`${world.local.state}/runs`);
  assert.match((await world.json(["infer", "lost", "{}"], { code: 1 })).message, /404 at its ready_path, "\/helth"/);
  const outcome = await until("it has ended", () => read(`${world.local.state}/runs/${folder}/outcome.json`));
  assert.equal(JSON.parse(outcome).reason, "exit");
});

test("models end only where that makes enough room, and then as many as it takes", [], async () => {
  await using world = new World({ gpus: 9 });
  const small = range(8).map((n) => `m${n}`);
  const fake = fakeModel(world);
  const workloads = { ...Object.fromEntries(small.map((name) => [name, fake])), wide: { ...fake, gpu_count: 9 } };
  await world.approve({ nodes: ["localhost"], sync_timeout_sec: 120, workloads });
  const { answer, agent } = await serve(world);
  const blocker = await agent.launch(world.script(`hold("end")`));
  const answers = await Promise.all(small.map((model) => answer({ model })));
  assert.deepEqual(answers.map(({ status }) => status), Array(8).fill(200));
  const all = { script_path: world.script("pass"), gpu_count: 9 };
  await agent.refused("NO_FREE_GPU", "run_python_on_gpu", all);
  assert.equal(serversOf(world).length, 8);
  world.release("end");
  await agent.wait(blocker);
  // As when each replica's starter has died before it could record the GPUs.
  const store = new DatabaseSync(`${world.env.GPU_BROKER_HOME}/store.sqlite`, { timeout: 10_000 });
  store.exec("UPDATE reservations SET gpus = NULL");
  store.close();
  await agent.succeed(all.script_path, all);
  const rivals = await Promise.all([answer({ model: "wide" }), answer({ model: "m0" })]);
  assert.deepEqual(rivals.map(({ status }) => status), [200, 200]);
});

test("neither a client that stops reading nor a broker that sleeps keeps a model", [], async () => {
  await using world = new World();
  world.env.GPU_BROKER_TEST_PACE = "0.01";
  const workloads = {
    chat: fakeModel(world, { max_requests: 1, idle_sec: 2 }),
    many: fakeModel(world, { idle_sec: 2 }),
  };
  await world.approve({ nodes: ["localhost"], workloads });
  const { server, answer, waitsAt } = await serve(world);
  const stalled = await ask(server.url, { stream: true, megabytes: 80 });
  await until("its place is free again", async () => (await answer()).status === 200);
  assert.match((await stalled.text()).slice(-500), /Nothing of the answer was read/);

  const streams = range(4).map(() => ask(server.url, { model: "many", stream: true, gate: "flood", megabytes: 5 }));
  await Promise.all([waitsAt("flood", 4), ...streams]);
  server.child.kill("SIGSTOP");
  world.release("flood");
  await until("the host has ended the models", () => serversOf(world).length === 0);
});

test(
  "a replica takes all its requests under a low limit on open files, and jobs keep the login's limit",
  ["sshd"],
  async () => {
    await using world = new World();
    put(`${(await world.addHost("gpu1")).home}/.bashrc`, "ulimit -Sn 128\n");
    const limit = world.script(`import resource; print("limit", resource.getrlimit(resource.RLIMIT_NOFILE)[0])`);
    await world.approve({ nodes: ["gpu1"], workloads: { chat: fakeModel(world) } });
    const { answer, waitsAt, agent } = await serve(world);
    const held = range(64).map(() => answer({ gate: "end" }));
    await waitsAt("end", 64);
    assert.match(await agent.log(await agent.succeed(limit)), /limit 128/);
    world.release("end");
    assert.deepEqual(new Set((await Promise.all(held)).map(({ status }) => status)), new Set([200]));
  },
);

test("models and reservations in the shell and on the dashboard", ["chromium"], async (t) => {
  await using world = new World();
  const shout = { script: world.script(`print(json.dumps(json.load(sys.stdin)).upper())`) };
  const stuck = { script: world.script(`hold("never")`) };
  const broken = { script: world.script(`import nothing`) };
  await world.approve({ nodes: ["localhost"], workloads: { chat: fakeModel(world), shout, broken, stuck } });
  const printed = async (args: string[], stdin?: string) => {
    const { code, stdout, stderr } = await world.cli(args, { stdin });
    assert.equal(code, 0, stderr);
    return stdout;
  };

  await t.step("infer takes a prompt or a payload, and leaves only a model running", async () => {
    assert.equal(await printed(["infer", "shout"], '\ufeff{"a": "b"}\r\n'), '{"A": "B"}\n');
    assert.equal((await world.json(["infer", "broken", "x"], { code: 1 })).code, "PYTHON_MODULE_MISSING");
    assert.equal(
      await printed(["infer", "shout", '{"seed": 12345678901234567890}']),
      '{"SEED": 12345678901234567890}\n',
    );
    assert.equal(await printed(["infer", "shout", "--text", "{name}"]), '"{NAME}"\n');
    const ended = world.spawn(["infer", "stuck", "x"]);
    await until("the script runs", () => world.processes(new RegExp(stuck.script)).length);
    ended.kill("SIGTERM");
    assert.equal((await finished(ended)).code, 143);
    assert.match((await world.json(["logs", "chat"], { code: 1 })).message, /has not been started/);
    assert.match(await printed(["reservations"]), /No reservations.*chat/);
    assert.equal(await printed(["infer", "chat", "Say hello"]), "héllo world\n");
    assert.equal(JSON.parse((await world.json(["infer", "chat", "{}"])).output).path, "/v1/chat/completions");
    const cut = await world.cli(["infer", "chat", '{"stream": true, "do": "quit"}']);
    assert.deepEqual([cut.code, cut.stdout, /WORKLOAD_INTERRUPTED/.test(cut.stderr)], [1, "héllo\n", true]);
    assert.equal((await world.json(["infer", "chat", "{oops"], { code: 1 })).code, "INVALID_ARGUMENT");
    assert.match(await printed(["reservations"]), /reservation-\w+ +chat +local +localhost +0 +ready .* if unused/);
  });

  await t.step("the dashboard shows the load and the tokens a second", async () => {
    const { answer, waitsAt } = await serve(world);
    const held = answer({ gate: "end" });
    await waitsAt("end");
    using tab = await Tab.open(world, (await UiServer.start(world)).url);
    await tab.link("Models").click();
    const row = tab.page.getByRole("table", { name: "Models" }).getByRole("row").nth(1);
    await until("the row shows a rate", async () => {
      await answer();
      return /chat\s+ready\s+1 of 1\s+[12] of 64\s+[1-9][\d,]*\s/.test(await row.innerText());
    });
    world.release("end");
    await held;
  });

  await t.step("logs follows a model's server until release ends it", async () => {
    const following = world.spawn(["logs", "-f", "chat"]);
    const [seen, rest] = following.stdout.tee();
    await seen.getReader().read();
    assert.equal((await world.cli(["infer", "chat", '{"do": "die"}'])).code, 1);
    await printed(["infer", "chat", "{}"]);
    const [{ reservation_id }] = (await world.json(["reservations"])).reservations;
    for (const command of ["status", "stop"]) {
      assert.match(
        (await world.cli([command, "chat"])).stderr,
        /not a job.*gpubroker reservations.*gpubroker release/s,
      );
    }
    assert.equal(await printed(["release", "chat"]), `${reservation_id} is released.\n`);
    assert.match(await printed(["release", "chat"]), /is not running/);
    assert.match(await new Response(rest).text(), /has begun\n\n.*started again\nthe server has begun\n$/);
    assert.deepEqual([(await following.status).code, serversOf(world)], [0, []]);
    assert.match(await printed(["logs", reservation_id.slice(-6)]), /started again/);
  });

  await t.step("a person ends an agent's reservation without its handle", async () => {
    const agent = await world.agent();
    const { handle, reservation_id } = await agent.call("reserve_node", { node_id: "localhost", ttl_seconds: 600 });
    await agent.call("dispatch_inference", { handle, payload: {} });
    await agent.logShows({ job_id: reservation_id }, /the server has begun/);
    assert.match(await printed(["reservations"]), new RegExp(`${reservation_id} +- +local +localhost`));
    assert.equal((await finished(world.spawn(["release", "nothing"]))).code, 1);
    await printed(["release", reservation_id]);
    await agent.refused("RESERVATION_EXPIRED", "dispatch_inference", { handle, payload: {} });
  });
});
