import { join } from "node:path";
import { list, read } from "../tests/rig/util.ts";
import { World } from "../tests/rig/world.ts";
import { type Figure, pause } from "./measure.ts";

export interface Load {
  jobs: number;
  slots: number;
  /** More jobs wait behind these. The time then ends when the last of these starts, since the line never runs dry. */
  isEndless?: boolean;
}

/** The scripts' own running time, as a share of the slots' time from the first start to the last end. */
export async function fill(
  { jobs, slots, isEndless }: Load,
  what: string,
  submit: (world: World, script: string) => Promise<unknown>,
  atLeast?: number,
): Promise<Figure> {
  await using world = new World();
  const spans = world.path("results");
  Deno.mkdirSync(spans);
  const script = world.write(
    "jobs/nap.py",
    `import sys, time\nbegan = time.time()\ntime.sleep(2)\nopen("${spans}/span" + sys.argv[1], "w").write(f"{began} {time.time()}")`,
  );
  await submit(world, script);
  const files = (): string[] => list(spans).filter((name) => name.startsWith("span"));
  while (files().length < jobs + (isEndless ? 2 * slots : 0)) await pause(1000);
  await pause(100);
  const times = files().map((name) => read(join(spans, name)).split(" ").map(Number)).filter(({ length }) =>
    length === 2
  );
  const starts = times.map(([start]) => start).sort((a, b) => a - b);
  const last = isEndless ? starts[jobs - 1] : Math.max(...times.map(([, end]) => end));
  const filled = times.reduce((total, [start, end]) => total + Math.max(0, Math.min(end, last) - start), 0);
  return {
    what,
    ours: 100 * filled / (slots * (last - starts[0])),
    unit: "%",
    atLeast,
  };
}
