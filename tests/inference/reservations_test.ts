import assert from "node:assert/strict";
import { join } from "node:path";
import { infer, resultOf } from "../rig/agent.ts";
import { HttpServer } from "../rig/http_server.ts";
import { test } from "../rig/needs.ts";
import { isolatedNetwork } from "../rig/netns.ts";
import { CHAT_PAYLOAD, CHAT_WORKLOAD, tinyModel } from "../rig/tiny_model.ts";
import { type Any, kill, list, range, read, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

const SERVER = `
  from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
  import threading
  open("results/starts", "a").write("x")
  together = threading.Barrier(4)
  class Handler(BaseHTTPRequestHandler):
      def do_GET(self): self.send_response(200); self.end_headers()
      def do_POST(self):
          asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
          if asked == "die": os._exit(1)
          if asked == "together": together.wait()
          self.send_response(400 if asked == "bad" else 200); self.end_headers(); self.wfile.write(b"answer")
  ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()`;

test("reservations and tasks", [], async (t) => {
  await using world = new World();
  const server = world.script(SERVER);
  const failing = (message: string) => ({ serve: ["sh", "-c", `echo '${message}' >&2; exit 1`, "{port}"] });
  const workloads = {
    echo: {
      script: world.script(
        `asked = sys.stdin.read()\nif "stall" in asked: hold("never")\nif "oops" in asked: import nothing\nprint(asked, end="")`,
      ),
    },
    serve: { serve: ["{python}", server, "127.0.0.1", "{port}"] },
    large: { script: server, min_vram_gb: 80 },
    oom: failing("cudaMalloc failed: out of memory"),
    docker: failing("permission denied while trying to connect to the Docker daemon socket"),
    absent: { serve: ["no-such-program", "{port}"] },
  };
  await world.approve({ nodes: ["localhost"], workloads, max_job_sec: 600, max_gpus: 1 });
  const agent = await world.agent();
  const reserve = (more: object = {}) =>
    agent.call("reserve_node", { node_id: "localhost", ttl_seconds: 300, ...more });
  const { handle } = await reserve();

  await t.step("hold the same lease as jobs, and count toward max_gpus", async () => {
    const [node] = (await agent.call("list_nodes")).nodes;
    assert.deepEqual([node.id, node.vram, node.price, node.load, node.gpus_free, node.workloads.includes("large")], [
      "localhost",
      24,
      0,
      0.5,
      1,
      false,
    ]);
    assert.deepEqual(await agent.availability(), ["reserved", "available"]);
    await agent.refused("NO_FREE_GPU", "run_python_on_gpu", { script_path: server });
    await agent.refused("NO_FREE_GPU", "reserve_node", { node_id: "localhost", ttl_seconds: 5 });
    await agent.refused("POLICY_DENIED", "reserve_node", { node_id: "localhost", ttl_seconds: 601 });
  });

  await t.step("a payload is data, and a long output comes in pages", async () => {
    for (const payload of [null, "$(touch x); `id`\n\0", { cmd: ["rm", "-rf"] }]) {
      assert.deepEqual(JSON.parse((await infer(agent, handle, payload)).output), payload);
    }
    const long = '"é🙂'.repeat(50_000);
    let page = await infer(agent, handle, long);
    const { task_id } = page;
    let output = page.output;
    while (page.next_offset !== null) {
      output += (page = await agent.call("get_result", { task_id, offset: page.next_offset })).output;
    }
    assert.ok(JSON.parse(output) === long);
  });

  await t.step("a request_key gives one task", async () => {
    const input = { handle, payload: 1, request_key: "k" };
    assert.equal(
      (await agent.call("dispatch_inference", input)).task_id,
      (await agent.call("dispatch_inference", input)).task_id,
    );
    await agent.refused("INVALID_ARGUMENT", "dispatch_inference", { ...input, payload: 2 });
  });

  await t.step("a server starts once, takes tasks at the same time, and is started again when it dies", async () => {
    const ask = (payload: string) => infer(agent, handle, payload, { workload: "serve" });
    assert.deepEqual(
      (await Promise.all(range(4).map(() => ask("together")))).map(({ output }) => output),
      Array(4).fill("answer"),
    );
    assert.match((await ask("bad")).error.message, /HTTP 400/);
    assert.equal(read(world.path("results/starts")), "x");
    const bystander = await agent.call("dispatch_inference", { handle, payload: "together", workload: "serve" });
    const failures = [await ask("die"), await resultOf(agent, bystander.task_id)];
    assert.deepEqual(
      failures.map(({ error }) => [error.code, error.retryable]),
      Array(2).fill(["WORKLOAD_INTERRUPTED", true]),
    );
    assert.deepEqual([(await ask("again")).output, read(world.path("results/starts"))], ["answer", "xx"]);
  });

  await t.step("failures are diagnosed", async () => {
    const codeOf = async (workload: string) => (await infer(agent, handle, "oops", { workload })).error.code;
    const codes = await Promise.all(["echo", "oom", "docker", "absent"].map(codeOf));
    assert.deepEqual(codes, [
      "PYTHON_MODULE_MISSING",
      "INSUFFICIENT_VRAM",
      "DOCKER_SOCKET_PERMISSION_DENIED",
      "JOB_FAILED",
    ]);
    await agent.refused("INSUFFICIENT_VRAM", "dispatch_inference", { handle, payload: 1, workload: "large" });
    await agent.refused("POLICY_DENIED", "dispatch_inference", { handle, payload: 1, workload: "bash" });
    await agent.refused("INVALID_ARGUMENT", "dispatch_inference", { handle });
  });

  await t.step("release stops the server and frees the GPU; results stay readable", async () => {
    const done = await infer(agent, handle, "kept");
    const stalled = await agent.call("dispatch_inference", { handle, payload: "stall" });
    assert.equal((await agent.call("get_result", { task_id: stalled.task_id, wait_sec: 0.2 })).status, "pending");
    await agent.refused("HANDLE_SCOPE_INVALID", "get_result", { task_id: handle });
    await agent.refused("HANDLE_SCOPE_INVALID", "release_node", { handle: done.task_id });
    for (const _ of [1, 2]) assert.equal((await agent.call("release_node", { handle })).status, "released");
    assert.deepEqual([world.processes(/jobs\/s\d/), await agent.availability()], [[], ["available", "available"]]);
    await agent.refused("RESERVATION_EXPIRED", "dispatch_inference", { handle, payload: 1 });
    assert.equal((await resultOf(agent, done.task_id)).output, '"kept"');
    assert.equal((await resultOf(agent, stalled.task_id)).error.code, "RESERVATION_EXPIRED");
    Deno.removeSync(join(world.local.state, "runs", list(join(world.local.state, "runs"))[0]), { recursive: true });
    await agent.refused("JOB_NOT_FOUND", "get_result", { task_id: done.task_id });
  });

  await t.step("a request_key renews, and the host ends it at its TTL with every broker dead", async () => {
    const input = { ttl_seconds: 4, request_key: "mine" };
    const first = await reserve(input);
    const renewed = await until("a renewal lasts longer", async () => {
      const again = await reserve(input);
      return again.expires_at > first.expires_at && again;
    });
    assert.deepEqual(await agent.availability(), ["reserved", "available"]);
    await world.killBrokers();
    await until("nothing is left running", () => world.processes().length === 0);
    assert.ok(Date.now() >= Date.parse(renewed.expires_at));
    await (await world.agent()).refused("RESERVATION_EXPIRED", "dispatch_inference", {
      handle: renewed.handle,
      payload: 1,
    });
  });
});

test("a server that listens beyond loopback is stopped", ["root", "ip"], async () => {
  await using world = new World();
  await world.approve({
    nodes: ["localhost"],
    workloads: { open: { serve: ["{python}", world.script(SERVER), "0.0.0.0", "{port}"] } },
  });
  world.command = [...await isolatedNetwork(world), ...world.command];
  const agent = await world.agent();
  const { handle } = await agent.call("reserve_node", { node_id: "localhost", ttl_seconds: 300 });
  assert.match((await infer(agent, handle, "hello")).error.hint, /127.0.0.1/);
  assert.deepEqual(world.processes(/jobs\/s1/), []);
});

test("replicas need only the secret: B finishes what A began, and C refuses it", ["sshd"], async () => {
  await using world = new World();
  await world.addHost("gpu1");
  world.writePolicy({
    nodes: ["gpu1"],
    max_gpus: 1,
    workloads: {
      double: {
        script: world.script(
          `asked = json.load(sys.stdin)\nsys.stdout = sys.stderr; hold("go"); print(asked * 2, file=sys.__stdout__)`,
        ),
      },
    },
  });
  const start = async (name: string, more = {}) => {
    const env = { GPU_BROKER_HOME: join(world.dir, name), ...more };
    await world.approve({}, env);
    return await HttpServer.start(world, ["--no-auth"], env);
  };
  const servers = [await start("a"), await start("b"), await start("c", { GPU_BROKER_SECRET: "another" })];
  const [a, b, c] = await Promise.all(servers.map((server, index) => server.agent({ modern: index === 1 })));
  const reservation = { node_id: "gpu1", ttl_seconds: 300, request_key: "r" };
  const { handle } = await a.call("reserve_node", reservation);
  await b.call("reserve_node", reservation);
  assert.deepEqual(await b.availability(), ["reserved", "available"]);
  const task = { handle, payload: 21, request_key: "t" };
  const { task_id } = await a.call("dispatch_inference", task);
  await servers[0].kill();
  assert.equal((await b.call("dispatch_inference", task)).task_id, task_id);
  await b.refused("INVALID_ARGUMENT", "dispatch_inference", { ...task, payload: 22 });
  world.release("go");
  assert.equal((await resultOf(b, task_id)).output, "42\n");
  await c.refused("HANDLE_SIGNATURE_INVALID", "get_result", { task_id });

  await b.call("release_node", { handle });
  const restarted = await (await start("a")).agent();
  await restarted.call("reserve_node", { node_id: "gpu1", ttl_seconds: 5 });
});

test(
  "a real llama-server on an SSH host answers through the four tools, and starts once",
  ["sshd", "root", "llama"],
  async () => {
    await using world = new World();
    await world.addHost("gpu1", { project: "hidden" });
    world.write("models/tiny.gguf", tinyModel());
    await world.approve({ nodes: ["gpu1"], data_roots: ["models"], workloads: { chat: CHAT_WORKLOAD } });
    const { token } = await world.json(["token", "create", "agent"]);
    const agent = await (await HttpServer.start(world)).agent({ token, modern: true });
    const [{ id }] = (await agent.call("list_nodes")).nodes;
    const { handle } = await agent.call("reserve_node", { node_id: id, ttl_seconds: 300 });
    const chat = async (): Promise<Any> => JSON.parse((await infer(agent, handle, CHAT_PAYLOAD)).output);
    const answers = await Promise.all(range(3).map(chat));
    const pids = world.processes(/^\S*llama-server/);
    for (const answer of [...answers, await chat()]) {
      assert.match(answer.choices[0].message.content, /^( ?[a-h]){16}$/);
      assert.equal(answer.usage.completion_tokens, 16);
    }
    assert.deepEqual([pids.length, world.processes(/^\S*llama-server/)], [1, pids]);
    kill(pids[0]);
    await until("it is started again", () => world.processes(/^\S*llama-server/).some((pid) => pid !== pids[0]));
    await agent.call("release_node", { handle });
    assert.deepEqual(world.processes(/^\S*llama-server/), []);
  },
);
