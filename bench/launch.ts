import { randomBytes } from "node:crypto";
import type { Agent } from "../tests/rig/agent.ts";
import { Postgres } from "../tests/rig/postgres.ts";
import { range, run } from "../tests/rig/util.ts";
import { World } from "../tests/rig/world.ts";
import { alternate, type Figure, now, pause, timed } from "./measure.ts";
import { multiplexed } from "./plain_ssh.ts";

export const TRIVIAL_JOB = "jobs/job.py";
/** The pause before each launch and each baseline. An agent's own takes seconds. */
export const THINKING_MS = 300;

export interface Size {
  files: number;
  /** Default: about 2.5 KB a file. */
  megabytes?: number;
}

const SIZES: [label: string, Size][] = [
  ["2,000 files", { files: 2000 }],
  ["2,000 files of 100 MB in all", { files: 2000, megabytes: 100 }],
];

/** Makes the world's project a git repository of about that size, with all of it committed. */
export async function fillProject(world: World, { files, megabytes }: Size): Promise<void> {
  world.write(".gitignore", "results/\nlogs/\n");
  for (const n of range(files - 3)) {
    const text = megabytes
      ? `# ${randomBytes(megabytes * 1e6 / files / 2).toString("hex")}`
      : `VALUE = ${n}\n`.repeat(200);
    world.write(`lib/p${Math.floor(n / 20)}/m${n}.py`, text);
  }
  await world.git("init");
  await world.git("add", ".");
  await world.git("commit", "-m", "first");
  await run(["sync"]); // Or writing the new files out would stall the measurement.
  await pause(2100); // Until the files are old enough for their hashes to be cached.
}

/** A git project on one SSH host that shares it. */
export async function projectOf(
  files: number,
  options: { onPostgres?: boolean; megabytes?: number } = {},
): Promise<World> {
  const world = new World();
  if (options.onPostgres) world.env.GPU_BROKER_STORE = (await Postgres.start(world)).url;
  await world.addHost("gpu1");
  world.write(TRIVIAL_JOB, "import time\nprint(time.time() * 1000)\n");
  await world.approve({ nodes: ["gpu1"] });
  await fillProject(world, { files, megabytes: options.megabytes });
  return world;
}

export async function runTrivialJob(agent: Agent): Promise<{ toStart: number; toResult: number }> {
  await agent.call("cluster_info");
  await pause(THINKING_MS);
  const began = now();
  const job = await agent.launch(TRIVIAL_JOB, { host: "gpu1", wait_sec: 30 });
  return { toStart: Number(job.log_tail) - began, toResult: now() - began };
}

async function launchIn(label: string, size: Size): Promise<Figure[]> {
  await using world = await projectOf(size.files, size);
  const [agent, ssh] = [await world.agent(), await multiplexed(world, "gpu1")];
  // The first job makes folders in the project, which count as a change until they are two seconds old.
  await runTrivialJob(agent);
  await pause(2100);
  let ours = { toStart: 0, toResult: 0 };
  let theirs = ours;
  const [toStart, toResult, sshToStart, sshToResult] = await alternate(30, [
    async () => (ours = await runTrivialJob(agent)).toStart,
    () => Promise.resolve(ours.toResult),
    async () => {
      await pause(THINKING_MS);
      const began = now();
      const printed = await run(["ssh", ...ssh, "gpu1", "python3", world.path(TRIVIAL_JOB)]);
      theirs = { toStart: Number(printed) - began, toResult: now() - began };
      return theirs.toStart;
    },
    () => Promise.resolve(theirs.toResult),
  ], 15);
  return [
    {
      what: `tool call to the script's first instruction at ${label}, against ssh`,
      ours: toStart,
      baseline: sshToStart,
      unit: "ms",
      atMost: 1.2,
    },
    {
      what: `tool call to a trivial job's result at ${label}, against ssh`,
      ours: toResult,
      baseline: sshToResult,
      unit: "ms",
      atMost: size.files === 200 ? 1.5 : undefined,
    },
  ];
}

export async function launch(): Promise<Figure[]> {
  const figures: Figure[] = [];
  for (const [label, size] of [["200 files", { files: 200 }] as const, ...SIZES]) {
    figures.push(...await launchIn(label, size));
  }
  return figures;
}

export async function postgres(): Promise<Figure[]> {
  await using shared = await projectOf(200, { onPostgres: true });
  await using own = await projectOf(200);
  const agents = [await shared.agent(), await own.agent()];
  const [ours, baseline] = await alternate(
    40,
    agents.map((agent) => async () => (await runTrivialJob(agent)).toStart),
    15,
  );
  return [{
    what: "tool call to the script's first instruction on PostgreSQL, against SQLite",
    ours,
    baseline,
    unit: "ms",
    atMost: 1.5,
  }];
}

export async function largeProject(): Promise<Figure[]> {
  await using small = await projectOf(2000);
  await using large = await projectOf(20_000);
  const agents = [await large.agent(), await small.agent()];
  const [ours, baseline] = await alternate(
    9,
    agents.map((agent) => () => timed(() => agent.launch(TRIVIAL_JOB, { queue: true }))),
  );
  return [{
    what: "launch in an unchanged project of 20,000 files, against 2,000",
    ours,
    baseline,
    unit: "ms",
    atMost: 1.5,
  }];
}
