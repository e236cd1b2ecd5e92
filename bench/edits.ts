import assert from "node:assert/strict";
import { join } from "node:path";
import { PROGRAMS } from "../tests/rig/needs.ts";
import { read, run } from "../tests/rig/util.ts";
import { World } from "../tests/rig/world.ts";
import { fillProject, THINKING_MS } from "./launch.ts";
import { alternate, type Figure, now, pause, timed } from "./measure.ts";
import { multiplexed } from "./plain_ssh.ts";

/** An agent's loop: it edits a script, runs it, and reads the result. */

const SCRIPT = "jobs/edit.py";
const ROUND_TRIP_MS = 50;

export async function editLoop(): Promise<Figure[]> {
  await using world = new World();
  const host = await world.addHost("gpu1", { project: "hidden", roundTripMs: ROUND_TRIP_MS });
  let edits = 0;
  const edit = (): string => world.write(SCRIPT, `print("done")\nopen("out.txt", "w").write("${++edits}")\n`);
  edit();
  await world.approve({ nodes: ["gpu1"] });
  await fillProject(world, { files: 200 });
  const [agent, ssh] = [await world.agent(), await multiplexed(world, "gpu1")];
  const [copy, fetched] = [`gpu1:${host.home}/copy/`, join(world.dir, "out.txt")];
  const rsync = (...args: string[]): Promise<string> => run(["rsync", "-a", "-e", ["ssh", ...ssh].join(" "), ...args]);
  const afterThinking = (work: () => Promise<unknown>) => async (): Promise<number> => {
    await pause(THINKING_MS);
    return await timed(work);
  };
  const launch = async (): Promise<void> => {
    const job = await agent.launch(edit(), { wait_sec: 30 });
    assert.equal(read(join(job.output_dir, "out.txt")), `${edits}`);
  };
  const [ours, withClean, plain, byRsync] = await alternate(25, [
    afterThinking(launch),
    afterThinking(() => {
      world.write(`lib/p${Math.floor(edits / 20)}/m${edits}.py`, `VALUE = ${edits}\n`);
      return launch();
    }),
    afterThinking(() => run(["ssh", ...ssh, "gpu1", "python3 -c 0"])),
    afterThinking(async () => {
      edit();
      await rsync("--exclude=.git", "--exclude=results", "--exclude=logs", `${world.project}/`, copy);
      await run(["ssh", ...ssh, "gpu1", `cd ${host.home}/copy && python3 ${SCRIPT}`]);
      await rsync(`${copy}out.txt`, fetched);
      assert.equal(read(fetched), `${edits}`);
    }),
  ]);
  const what = `an edit of one file in 200, to the result and its file at home, at ${ROUND_TRIP_MS} ms, against ssh`;
  return [
    { what, ours, baseline: plain, unit: "ms", atMost: 1.5 },
    {
      what: "the same with the first edit of another file since the commit",
      ours: withClean,
      baseline: plain,
      unit: "ms",
    },
    { what: "the same with rsync, ssh and rsync", ours: byRsync, baseline: plain, unit: "ms" },
  ];
}

export async function preload(): Promise<Figure[]> {
  await using world = new World();
  await world.addHost("gpu1");
  let edits = 0;
  const edit = (): string =>
    world.write(SCRIPT, `import time, torch\ntorch.ones(${++edits})\nprint(time.time() * 1000)\n`);
  edit();
  await world.approve({ nodes: ["gpu1"], python: PROGRAMS.torch, preload: ["torch"] });
  await fillProject(world, { files: 200 });
  const [agent, ssh] = [await world.agent(), await multiplexed(world, "gpu1")];
  const toFirstTensor = (start: () => Promise<string>, pauseMs: number) => async (): Promise<number> => {
    await pause(pauseMs);
    const began = now();
    return Number(await start()) - began;
  };
  const [ours, baseline] = await alternate(9, [
    toFirstTensor(async () => (await agent.launch(edit(), { wait_sec: 30 })).log_tail, THINKING_MS),
    // The pause lets the next interpreter finish its import, which would otherwise slow the baseline.
    toFirstTensor(() => run(["ssh", ...ssh, "gpu1", PROGRAMS.torch, world.path(edit())]), 3000),
  ], 2);
  const what = "with preload, the first tensor of an edited script, against ssh";
  return [{ what, ours, baseline, unit: "ms", atMost: 0.25 }];
}
