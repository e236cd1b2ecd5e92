import assert from "node:assert/strict";
import { join } from "node:path";
import { VERSION } from "../src/base/self.ts";
import { plural } from "../src/base/text.ts";
import type { Agent } from "../tests/rig/agent.ts";
import { HttpServer } from "../tests/rig/http_server.ts";
import { Laptop, Tap } from "../tests/rig/laptop.ts";
import { PROGRAMS } from "../tests/rig/needs.ts";
import { Postgres } from "../tests/rig/postgres.ts";
import { finished, isAlive, peakMemoryMb, put, range, read, run } from "../tests/rig/util.ts";
import { World } from "../tests/rig/world.ts";
import { fill } from "./fill.ts";
import { alternate, type Figure, now, pause, timed } from "./measure.ts";

const FILES = 200;
const GB = 1e9;
const GIGABIT_BYTES_PER_MS = 125_000;

/** From an edit of one file to the script's first instruction, and to its result with a small file in the checkout. */
async function editAndLaunch(project: "shared" | "hidden"): Promise<Figure[]> {
  await using world = new World();
  await world.addHost("gpu1", { project });
  await world.approve({ nodes: ["gpu1"], accept_uploads: true });
  const user = await Laptop.of(world, "alice", (await HttpServer.start(world, ["--rate-limit", "0"])).url);
  const places = [user, world];
  for (const place of places) {
    for (const n of range(FILES)) place.write(`lib/module${n}.py`, `VALUE = ${n}\n`.repeat(100));
  }
  const agents: Agent[] = [await user.agent(), await world.agent()];
  let edits = 0;
  const edit = (index: number): string =>
    places[index].write("jobs/edit.py", `import time\nprint(time.time())\nopen("out.txt", "w").write("${++edits}")`);
  const byAgent = (index: number, upTo: "start" | "result") => async (): Promise<number> => {
    await pause(100);
    const began = now();
    const job = await agents[index].launch(edit(index), { wait_sec: 30 });
    assert.equal(read(join(job.output_dir, "out.txt")), `${edits}`);
    return (upTo === "start" ? Number(job.log_tail) * 1000 : now()) - began;
  };
  const byCommand = (index: number) => async (): Promise<number> => {
    await pause(100);
    return await timed(() => places[index].json(["run", edit(index)]));
  };
  const measured: [string, (index: number) => () => Promise<number>][] = [
    ["by an agent, to the first instruction", (index) => byAgent(index, "start")],
    ["by an agent, to the result and its file", (index) => byAgent(index, "result")],
    ["by `gpubroker run`, to its exit", byCommand],
  ];
  const figures: Figure[] = [];
  for (const [how, measure] of measured) {
    const [ours, baseline] = await alternate(30, [measure(0), measure(1)]);
    const host = project === "shared" ? "a host that shares the project" : "a copied host";
    const what = `an edit and a launch through a server, against on the server itself: on ${host}, ${how}`;
    figures.push({ what, ours, baseline, unit: "ms", atMost: 1.5 });
  }
  return figures;
}

export async function remoteLaunch(): Promise<Figure[]> {
  return [...await editAndLaunch("shared"), ...await editAndLaunch("hidden")];
}

/** The most memory that the command's own process has had. */
async function peakOf(child: Deno.ChildProcess): Promise<number> {
  let peak = 0;
  const ending = finished(child);
  while (isAlive(child.pid)) {
    peak = Math.max(peak, peakMemoryMb(child.pid) || 0);
    await pause(10);
  }
  assert.equal((await ending).code, 0);
  return peak;
}

/** The address of a proxy that passes a gigabit a second to the client. */
function gigabitTo(world: World, server: string): string {
  const tap = new Tap(world, Number(new URL(server).port));
  let due = 0;
  tap.onPiece = (_direction, piece) => {
    due = Math.max(due, now() - 20) + piece.length / GIGABIT_BYTES_PER_MS;
    return due - now() > 4 && pause(due - now());
  };
  return `http://127.0.0.1:${tap.port}`;
}

export async function remoteFetch(): Promise<Figure[]> {
  await using world = await World.local({ accept_uploads: true });
  const server = await HttpServer.start(world);
  const user = await Laptop.of(world, "alice", server.url);
  const script = user.script(`
    block = os.urandom(1_000_000)
    with open(OUT + "/ckpt.pt", "wb") as file:
        for _ in range(int(sys.argv[1])): file.write(block)`);
  const [large, small] = [await user.json(["run", script, "1000"]), await user.json(["run", script, "250"])];
  const copy = join(user.checkout, "copy");
  const afresh = async (): Promise<void> => {
    await run(["rm", "-rf", large.output_dir, small.output_dir, copy]);
    await run(["sync"]);
  };
  const headers = put(join(world.dir, "headers"), `Authorization: Bearer ${user.token}\nGpubroker-Version: ${VERSION}`);
  const asked = JSON.stringify({ input: { job_id: large.job_id } });
  const timeOf = (work: () => Promise<unknown>, made: string) => async (): Promise<number> => {
    await afresh();
    const ms = await timed(work);
    assert.ok(Deno.statSync(made).size >= GB);
    return ms / 1000;
  };
  const figures: Figure[] = [];
  for (const [link, url] of [["loopback", user.server], ["1 Gbit/s", gigabitTo(world, user.server)]]) {
    const curl = [PROGRAMS.curl, "-sS", "-H", `@${headers}`, "-d", asked, "-o", copy, `${url}/api/read_job_files`];
    const env = { GPU_BROKER_SERVER: url };
    const [ours, baseline] = await alternate(5, [
      timeOf(() => user.json(["fetch", large.job_id], { env }), join(large.output_dir, "ckpt.pt")),
      timeOf(() => run(curl), copy),
    ], 1);
    const what = `1 GB from a server to a checkout over ${link}, checked by hash, against curl`;
    figures.push({ what, ours, baseline, unit: "s", atMost: 1.3 });
  }
  const peaks: number[] = [];
  for (const { job_id } of [large, small]) {
    await afresh();
    peaks.push(await peakOf(world.spawn(["fetch", job_id], user.options())));
  }
  return [
    ...figures,
    { what: "the client's peak memory for 1 GB, against 250 MB", ours: peaks[0], baseline: peaks[1], unit: "MB" },
    { what: "the server's peak memory after all those downloads", ours: peakMemoryMb(server.child.pid), unit: "MB" },
  ];
}

const QUEUED = 10_000;
const LOAD = { jobs: 240, slots: 8, isEndless: true };

interface Lab {
  users: number;
  store: "SQLite" | "PostgreSQL";
  kind: "sweeps" | "single jobs";
}

/** The users queue their jobs while the host is drained. */
function fillWithUsers({ users, store, kind }: Lab): Promise<Figure> {
  const what = `GPU time filled by 2 s jobs on 8 GPUs, with 10,000 queued as ${kind} by ${
    plural(users, "user")
  }, on ${store}`;
  return fill(LOAD, what, async (world, script) => {
    if (store === "PostgreSQL") world.env.GPU_BROKER_STORE = (await Postgres.start(world)).url;
    await world.addHost("gpu1", { gpus: LOAD.slots });
    await world.approve({ nodes: ["gpu1"], users: { "*": { max_gpus: LOAD.slots } } });
    await world.json(["drain", "gpu1"]);
    const server = await HttpServer.start(world, ["--rate-limit", "0"]);
    for (const n of range(users)) {
      const { token } = await world.json(["token", "create", `user${n}`, "--user", `user${n}`]);
      const agent = await server.agent({ token });
      const runs = range(QUEUED / users).map((run) => [`${n}-${run}`]);
      if (kind === "sweeps") await agent.call("run_sweep", { script_path: script, runs });
      else for (const args of runs) await agent.launch(script, { args, queue: true });
    }
    await world.json(["undrain", "gpu1"]);
  }, users > 1 ? 97 : undefined);
}

export async function manyUsers(): Promise<Figure[]> {
  return [
    await fillWithUsers({ users: 1, store: "SQLite", kind: "sweeps" }),
    await fillWithUsers({ users: 50, store: "SQLite", kind: "sweeps" }),
    await fillWithUsers({ users: 50, store: "PostgreSQL", kind: "sweeps" }),
    await fillWithUsers({ users: 50, store: "SQLite", kind: "single jobs" }),
  ];
}
