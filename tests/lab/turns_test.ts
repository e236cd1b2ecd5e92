import assert from "node:assert/strict";
import { userInfo } from "node:os";
import { join } from "node:path";
import { stringify } from "smol-toml";
import type { Agent } from "../rig/agent.ts";
import { Tab, withBundler } from "../rig/browser.ts";
import { CLOUD } from "../rig/cloud_double.ts";
import { HttpServer } from "../rig/http_server.ts";
import { Laptop } from "../rig/laptop.ts";
import { test } from "../rig/needs.ts";
import { Terminal } from "../rig/terminal.ts";
import { type Any, put, range, read, until } from "../rig/util.ts";
import { VastDouble } from "../rig/vast_double.ts";
import { World } from "../rig/world.ts";

async function usersOf(world: World, server: HttpServer, names: string[]): Promise<(Agent & { token: string })[]> {
  return await Promise.all(names.map(async (name) => {
    const { token } = await world.json(["token", "create", name, "--user", name, "--scope", "rent"]);
    return Object.assign(await server.agent({ token }), { token });
  }));
}

async function gauges(server: HttpServer): Promise<Record<string, number>> {
  const text = await (await fetch(server.url.replace("/mcp", "/metrics"))).text();
  return Object.fromEntries([...text.matchAll(/^gpubroker_(\w+)(?:\{state="(\w+)"\})? (\S+)$/gm)]
    .map(([, name, state, value]) => [state ? `${name} ${state}` : name, Number(value)]));
}

function gaugesShow(server: HttpServer, wanted: Record<string, number>): Promise<unknown> {
  let last: Record<string, number> = {};
  const isShown = async () => {
    last = await gauges(server);
    return Object.entries(wanted).every(([name, value]) => last[name] === value);
  };
  return until("the gauges show it", isShown).catch(() => assert.fail(JSON.stringify(last)));
}

test(
  "users take turns by their recent GPU time, within a priority and within their quotas",
  ["chromium", "tmux"],
  async (t) => {
    await using world = await World.local({ users: { "*": { max_gpus: 2 } } }, { gpus: 4 });
    await withBundler();
    const server = await HttpServer.start(world);
    const [alice, bob, carol] = await usersOf(world, server, ["alice", "bob", "carol"]);
    const script = world.script(`
    with open("results/order", "a") as file: print(sys.argv[1], file=file)
    hold(sys.argv[1])`);
    const started = () => read(world.path("results/order")).split("\n").filter(Boolean);
    const sweepOf = (user: Agent, name: string) =>
      user.call("run_sweep", { script_path: script, runs: range(20).map((n) => [`${name}${n}`]) });
    /** Ends one run, and gives the one that gets its GPU. */
    const nextAfter = async (name: string) => {
      const count = started().length;
      world.release(name);
      return await until("another starts", () => started()[count]);
    };

    await sweepOf(alice, "a");
    await sweepOf(bob, "b");
    await until("four run", () => started().length === 4);
    assert.deepEqual(started().sort(), ["a0", "a1", "b0", "b1"]);
    await world.approve({ users: { "*": { max_gpus: 3 }, carol: { max_gpus: 1 } } });

    await t.step(
      "who has had less goes first, a higher priority before that, and a quota holds up nobody else",
      async () => {
        await world.inStore("UPDATE recent_use SET gpu_seconds = 5000 WHERE owner = 'alice'");
        assert.equal(await nextAfter("a0"), "b2");
        // Bob is at his quota now.
        assert.equal(await nextAfter("a1"), "a2");
        await carol.launch(script, { args: ["c0"], queue: true });
        const second = await carol.launch(script, { args: ["c1"], queue: true });
        await alice.launch(script, { args: ["urgent"], queue: true, priority: "high" });
        assert.deepEqual([await nextAfter("b0"), await nextAfter("b1"), await nextAfter("a2")], ["urgent", "c0", "b3"]);
        await carol.statusShows(
          second,
          ({ waiting_for }) => /quota: carol holds 1 of their max_gpus = 1/.test(waiting_for),
        );
        await gaugesShow(server, {
          "gpus total": 4,
          "gpus free": 0,
          "gpus held": 4,
          "jobs running": 4,
          "jobs queued": 34,
          "hosts up": 1,
          "policy_approved": 1,
        });
      },
    );

    await t.step("work past a quota is refused with what to do", async () => {
      await carol.refused("QUOTA_EXCEEDED", "run_python_on_gpu", { script_path: script });
      const wide = { script_path: script, gpu_count: 2, queue: true };
      assert.match(
        (await carol.refused("QUOTA_EXCEEDED", "run_python_on_gpu", wide)).hint,
        /\[users.carol\]\nmax_gpus = 2/,
      );
      await carol.refused("QUOTA_EXCEEDED", "run_sweep", { ...wide, runs: [[]] });
      await carol.refused("QUOTA_EXCEEDED", "reserve_node", { node_id: "localhost", ttl_seconds: 60 });
      await carol.succeed(world.script("pass"), { gpu_count: 0 });
    });

    await t.step("the dashboard shows owners and usage, and offers no stop of another's job", async () => {
      using tab = await Tab.open(world, `${server.url.replace("/mcp", "/ui")}#token=${carol.token}`);
      await tab.go("jobs?search=urgent");
      await tab.shows(/Owner .* alice running/);
      await tab.link("jobs/").click();
      await tab.shows("Only its owner can read its log");
      assert.ok(await tab.button("Stop").isDisabled());
      await tab.go("usage");
      await tab.shows(/carol [\d.<]+ \$0.00 2 1 GPU at once/);
    });

    await t.step("`token revoke` lists a user's work, and offers to stop it", async () => {
      const terminal = await Terminal.open(world, ["token", "revoke", "bob"]);
      await terminal.shows(/bob still has this going:\nsweep-\S+ +20 runs[^]*What about the work of bob/);
      await terminal.type("Down", "Enter");
      await terminal.shows(/told to stop\.\nexit=0/);
      await until("alice has the GPUs", () => started().includes("a4"));
      assert.ok(!started().includes("b4") && !started().includes("c1"));
    });
  },
);

test("GPUs that come free together do not all go to the first in line", [], async () => {
  await using world = await World.local({}, { gpus: 4 });
  const names = ["alice", "bob"];
  const users = await usersOf(world, await HttpServer.start(world), names);
  const script = world.script(`
    with open("results/order", "a") as file: print(sys.argv[1], file=file)
    hold("end")`);
  const started = () => read(world.path("results/order")).split("\n").filter(Boolean);
  await (await world.agent()).launch(world.script(`hold("gate")`), { gpu_count: 4 });
  for (const [index, user] of users.entries()) {
    const runs = range(10).map((n) => [names[index], `${n}`]);
    const { sweep_id } = await user.call("run_sweep", { script_path: script, runs });
    await user.statusShows({ job_id: sweep_id }, ({ waiting_for }) => /free GPU/.test(waiting_for));
  }
  world.release("gate");
  await until("four run", () => started().length === 4);
  assert.deepEqual(new Set(started()), new Set(names));
});

test("a drained host finishes its work, and takes none from any project", ["sshd"], async () => {
  await using world = new World({ gpus: 1 });
  await world.addHost("gpu1", { gpus: 2 });
  await world.approve({ nodes: ["gpu1", "localhost"], project: '=HYPERLINK("x"),1' });
  const other = { cwd: join(world.dir, "other") };
  put(
    join(other.cwd, "gpubroker.toml"),
    stringify({ ...world.settings, project: "2026", nodes: [`${userInfo().username}@gpu1`] }),
  );
  put(join(other.cwd, "jobs/a.py"), "pass");
  await world.json(["approve-policy", "--yes"], other);
  const agent = await world.agent();
  const running = await agent.launch(world.script(`hold("end")`), { host: "gpu1" });
  assert.match((await world.json(["drain", "gpu2"], { code: 1 })).message, /Did you mean/);
  const drained = await world.json(["drain", "gpu1", "--reason", "new disk"], { cwd: world.dir });
  assert.deepEqual(drained.jobs.map(({ job_id }: Any) => job_id), [running.job_id]);

  assert.equal((await agent.succeed(world.script("pass"))).host, "localhost");
  await agent.refused("NO_FREE_GPU", "run_python_on_gpu", {
    script_path: world.script("pass"),
    host: "gpu1",
    gpu_count: 0,
  });
  await agent.refused("NO_FREE_GPU", "reserve_node", { node_id: "gpu1", ttl_seconds: 60 });
  const waiting = await world.json(["run", "--detach", "--queue", "jobs/a.py"], other);
  assert.match(waiting.waiting_for, /gpu1 is drained \(new disk\)/);
  assert.deepEqual(await agent.availability(), ["reserved", "busy", "available"]);
  assert.deepEqual(
    (await agent.call("cluster_info")).nodes.map(({ drained, gpus_free }: Any) => [drained, gpus_free]),
    [[true, 0], [undefined, 1]],
  );
  world.release("end");
  assert.equal((await agent.wait(running)).job_lifecycle, "succeeded");
  assert.match((await world.cli(["drain"])).stdout, /^gpu1 is drained since .* Nothing runs on it/);
  await world.json(["undrain", "gpu1"]);
  await world.json(["wait", waiting.job_id], other);

  const { handle } = await agent.call("reserve_node", { node_id: "gpu1", ttl_seconds: 600, gpu_count: 2 });
  await agent.call("release_node", { handle });
  await world.inStore("UPDATE reservations SET created_at = ends_at - 1800000");
  const csv = (await world.cli(["usage", "--by", "project", "--csv"])).stdout;
  assert.match(csv, /^project,gpu_hours,cost_usd,runs\n"'=HYPERLINK\(""x""\),1",1\.0\d+,0,2\n'2026,0\.0\d+,0,1\n$/);
  const { rows } = await world.json(["usage", "--since", "15m"]);
  assert.deepEqual(rows.map(({ user, gpu_hours, runs }: Any) => [user, Math.round(gpu_hours * 10), runs]), [[
    "local",
    5,
    3,
  ]]);
});

test("a user rents within their own dollars, and their rental runs no other's work", ["sshd", "root"], async () => {
  await using world = new World();
  const vast = await VastDouble.start(world);
  const users = { "*": { max_usd: 0 }, alice: { max_usd: 2 } };
  await world.approve({ nodes: [], accept_uploads: true, users, cloud: { ...CLOUD, max_instances: 5 } });
  const server = await HttpServer.start(world);
  const [alice, bob] = await Promise.all(
    ["alice", "bob"].map((name) => Laptop.of(world, name, server.url, ["--scope", "rent"])),
  );
  const raced = await Promise.all(range(6).map(() => alice.api("rent_node", { offer_id: "100" })));
  assert.deepEqual(raced.map(({ error }) => error?.code).sort(), [...Array(5).fill("QUOTA_EXCEEDED"), undefined]);
  const { node_id, owner } = raced.find(({ result }) => result).result;
  assert.deepEqual([owner, vast.created.length], ["alice", 1]);
  assert.match((await bob.refused("QUOTA_EXCEEDED", ["rent", "100", "--yes"])).hint, /\[users.bob\]\nmax_usd = 2/);
  await alice.json(["wait", node_id]);

  const waiting = await bob.json(["run", "--detach", "--rent", "--", bob.script("pass")]);
  await until(
    "it says why",
    async () => /QUOTA_EXCEEDED/.test((await bob.api("manage_gpu_job", {})).result.waiting_for),
  );
  assert.equal((await alice.json(["run", alice.script("pass")])).host, node_id);
  assert.deepEqual([(await bob.json(["status", waiting.job_id])).job_lifecycle, vast.created.length], ["queued", 1]);
  await bob.refused("POLICY_DENIED", ["destroy", node_id]);
  assert.match((await bob.cli(["instances"])).stdout, /of alice ready/);
  const shown = await gauges(server);
  assert.ok(shown["budget_usd committed"] > 1 && shown.rentals_usd_per_hour > 0, JSON.stringify(shown));
  await alice.json(["destroy", node_id]);
  const { rows } = await bob.json(["usage"]);
  assert.deepEqual(rows.map(({ user, cost_usd, max_usd }: Any) => [user, cost_usd > 0, max_usd]), [["alice", true, 2]]);

  // The quota has room for the offer, and not for the higher price that the instance turns out to have.
  const carol = await Laptop.of(world, "carol", server.url, ["--scope", "rent"]);
  const quota = { carol: { max_usd: shown["budget_usd committed"] + 0.2 } };
  await world.approve({ nodes: [], users: { ...users, ...quota }, cloud: { ...CLOUD, max_instances: 5 } });
  vast.quirksFor = () => ({ row: { dph_total: 0.59 } });
  const dearer = (await carol.api("rent_node", { offer_id: "100" })).result;
  const { rentals: [ended] } = await carol.json(["wait", dearer.node_id], { code: 1 });
  assert.match(ended.error.message, /costs \$0.59 an hour/);
});
