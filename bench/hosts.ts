import assert from "node:assert/strict";
import { join } from "node:path";
import { gpuQuery, OPTIONAL_FIELDS, PROCESS_QUERY } from "../src/nodes/gpus/parse.ts";
import { type Any, exists, filesBelow, peakMemoryMb, range, run, until } from "../tests/rig/util.ts";
import { World } from "../tests/rig/world.ts";
import { alternate, type Figure, median, pause, timed } from "./measure.ts";
import { multiplexed } from "./plain_ssh.ts";

export async function manyHosts(): Promise<Figure[]> {
  await using world = new World();
  const nodes = range(250).map((n) => `gpu${n}`);
  let ssh: string[] = [];
  for (const name of nodes) {
    await world.addHost(name, { gpus: 4 });
    ssh = await multiplexed(world, name);
  }
  await world.approve({ nodes });
  const agent = await world.agent();
  const queries = [gpuQuery(OPTIONAL_FIELDS), PROCESS_QUERY].map((query) => `nvidia-smi ${query.join(" ")}`).join("; ");
  const notFree = async (): Promise<Any[]> =>
    (await agent.call("cluster_info")).nodes.filter((node: Any) => node.gpus_free !== 4);
  await until("every host is connected", async () => {
    const late = await notFree();
    if (late.length) console.error(`${late.length} hosts are not ready, such as ${JSON.stringify(late[0])}`);
    return late.length === 0;
  }, 300_000);
  const [ours, baseline] = await alternate(9, [
    () => timed(async () => assert.deepEqual(await notFree(), [])),
    () => timed(() => Promise.all(nodes.map((name) => run(["ssh", ...ssh, name, queries])))),
  ]);
  return [
    { what: "cluster_info over 250 hosts, against parallel ssh", ours, baseline, unit: "ms", atMost: 0.4 },
    { what: "peak memory of that broker", ours: peakMemoryMb(agent.pid), unit: "MB", atMost: 300 },
    {
      what: "peak memory of the largest helper",
      ours: Math.max(...world.processes(/gpubroker-helper$/).map(peakMemoryMb)),
      unit: "MB",
      atMost: 25,
    },
  ];
}

export async function fetch(): Promise<Figure[]> {
  await using world = new World();
  const host = await world.addHost("gpu1");
  await world.approve({ nodes: ["gpu1"], hosts: { gpu1: { shared: false } } });
  const [agent, ssh] = [await world.agent(), await multiplexed(world, "gpu1")];
  const writer = world.script(`
    with open(OUT + "/model", "wb") as file:
        block = os.urandom(1 << 20)
        for _ in range(1024): file.write(block)
        file.flush(); os.fsync(file.fileno())
        hold(sys.argv[1])`);
  const [fetches, copies, stops]: number[][] = [[], [], []];
  let memory = 0;
  for (const round of range(3)) {
    const [job, bystander] = [
      await agent.launch(writer, { args: [`${round}`] }),
      await agent.launch(world.script(`hold("never")`)),
    ];
    await agent.logShows(job, /holding/);
    fetches.push(
      await timed(async () => {
        world.release(`${round}`);
        await pause(700);
        stops.push(await timed(() => agent.stop(bystander)));
        await until("it is home", () => exists(join(job.output_dir, "model")));
        await agent.wait(job);
      }),
    );
    memory = Math.max(memory, ...world.keepers().map(peakMemoryMb));
    const [remote, copy] = [
      filesBelow(join(host.state, "workspaces")).find((path) => path.endsWith("/model"))!,
      join(world.dir, "copy"),
    ];
    copies.push(await timed(() => run(["scp", ...ssh, `gpu1:${remote}`, copy]).then(() => run(["sha256sum", copy]))));
    await run(["rm", remote, copy, join(job.output_dir, "model")]);
  }
  return [
    {
      what: "fetching 1 GB, against scp and sha256sum",
      ours: median(fetches),
      baseline: median(copies),
      unit: "ms",
      atMost: 1.3,
    },
    { what: "stop on that host meanwhile", ours: median(stops), unit: "ms" },
    { what: "peak memory of the fetching keeper", ours: memory, unit: "MB" },
  ];
}
