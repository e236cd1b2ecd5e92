import { DatabaseSync } from "node:sqlite";
import { join } from "node:path";
import { TOOLS } from "../tests/rig/needs.ts";
import { exists, PYTHON, range, run, until } from "../tests/rig/util.ts";
import { World } from "../tests/rig/world.ts";
import { fill } from "./fill.ts";
import { fillProject, projectOf, type Size, TRIVIAL_JOB } from "./launch.ts";
import { alternate, type Figure, pause, timed } from "./measure.ts";

const [JOBS, SLOTS] = [200, 8];
const LOAD = { jobs: JOBS, slots: SLOTS };

const LINKS_AND_SIZES: [label: string, Size, roundTripMs: number, target?: number][] = [
  ["on loopback", { files: 200 }, 0, 99],
  ["at 50 ms", { files: 200 }, 50, 97],
  ["on loopback, with 2,000 files of 100 MB in all", { files: 2000, megabytes: 100 }, 0, 97],
];

export async function utilization(): Promise<Figure[]> {
  const figures: Figure[] = [];
  for (const [label, size, roundTripMs, target] of LINKS_AND_SIZES) {
    const submit = async (world: World, script_path: string): Promise<void> => {
      for (const name of ["a", "b"]) await world.addHost(name, { gpus: SLOTS / 2, roundTripMs });
      await world.approve({ nodes: ["a", "b"] });
      await fillProject(world, size);
      await (await world.agent()).call("run_sweep", { script_path, runs: range(JOBS).map((n) => [`${n}`]) });
    };
    figures.push(
      await fill(LOAD, `GPU time filled by 200 jobs of 2 s on 8 GPUs over 2 SSH hosts, ${label}`, submit, target),
    );
  }
  return figures;
}

/** The same load as `utilization`, with the local queues that are installed. */
export async function otherQueues(): Promise<Figure[]> {
  const figures: Figure[] = [];
  const inWorld = (world: World, command: string[]): Promise<string> =>
    run(command, {
      env: { ...world.env, TS_SOCKET: join(world.dir, "ts"), TMPDIR: world.dir, XDG_RUNTIME_DIR: world.dir },
      clearEnv: true,
      cwd: world.project,
    });
  if (exists("/usr/bin/tsp")) {
    figures.push(
      await fill(LOAD, "the same with task-spooler and 8 local slots", async (world, script) => {
        await inWorld(world, [
          "sh",
          "-c",
          `tsp -S ${SLOTS} >/dev/null 2>&1; for n in $(seq ${JOBS}); do tsp ${PYTHON} ${script} $n; done >/dev/null 2>&1`,
        ]);
      }),
    );
  }
  const pueue = join(TOOLS, "pueue/bin/pueue");
  if (exists(pueue)) {
    figures.push(
      await fill(LOAD, "the same with pueue and 8 local slots", async (world, script) => {
        await inWorld(world, ["sh", "-c", `${pueue}d >/dev/null 2>&1 &`]);
        await until("pueued is up", () => inWorld(world, [pueue, "parallel", `${SLOTS}`]).catch(() => false));
        for (const n of range(JOBS)) await inWorld(world, [pueue, "add", "--", PYTHON, script, `${n}`]);
      }),
    );
  }
  return figures;
}

export async function submission(): Promise<Figure[]> {
  const submit = (runs: number) => async (): Promise<number> => {
    await using world = await World.local({}, { gpus: 0 });
    const [agent, script_path] = [await world.agent(), world.script("pass")];
    await agent.call("run_sweep", { script_path, grid: { n: [0] } });
    await pause(500);
    return await timed(() => agent.call("run_sweep", { script_path, grid: { n: range(runs) } }));
  };
  const [ours, baseline] = await alternate(3, [submit(10_000), submit(1000)], 0);
  return [{ what: "submitting 10,000 runs, against 1,000", ours, baseline, unit: "ms", atMost: 12 }];
}

/** Copies one finished job's row until the history has that many. */
function growHistory(world: World, jobs: number): void {
  using db = new DatabaseSync(join(world.env.GPU_BROKER_HOME, "store.sqlite"), { timeout: 10_000 });
  const others = db.prepare("SELECT name FROM pragma_table_info('attempts') WHERE name NOT IN ('seq', 'id', 'job_id')")
    .all().map(({ name }) => name).join();
  db.exec(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ${jobs})
    INSERT INTO attempts (id, job_id, ${others}) SELECT 'attempt-' || i, 'job-' || i, ${others} FROM n, attempts WHERE seq = 1`);
  db.exec("PRAGMA wal_checkpoint(TRUNCATE)");
}

export async function history(): Promise<Figure[]> {
  await using long = await projectOf(200);
  await using short = await projectOf(200);
  const agents = [await long.agent(), await short.agent()];
  for (const agent of agents) await agent.succeed(TRIVIAL_JOB);
  growHistory(long, 100_000);
  growHistory(short, 1000);
  const lists = await alternate(40, agents.map((agent) => () => timed(() => agent.call("list_gpu_jobs"))));
  const launches = await alternate(
    30,
    agents.map((agent) => () => timed(() => agent.launch(TRIVIAL_JOB, { wait_sec: 30 }))),
  );
  return [
    {
      what: "list_gpu_jobs with 100,000 jobs in the history, against 1,000",
      ours: lists[0],
      baseline: lists[1],
      unit: "ms",
      atMost: 1.5,
    },
    {
      what: "a job with 100,000 in the history, against 1,000",
      ours: launches[0],
      baseline: launches[1],
      unit: "ms",
      atMost: 1.5,
    },
  ];
}
