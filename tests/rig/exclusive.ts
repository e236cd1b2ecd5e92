import assert from "node:assert/strict";
import { join } from "node:path";
import { list, read } from "./util.ts";
import type { World } from "./world.ts";

/**
 * A script that leaves its own evidence, apart from anything that gpubroker records: one line for each time that it is
 * run, and a mark if another run has its GPU. Its arguments are its name, and how long it runs.
 */
export function witnessScript(world: World): { script: string; settings: object } {
  const folder = join(world.dir, "witness");
  Deno.mkdirSync(folder, { recursive: true });
  const script = world.script(`
    import fcntl
    FOLDER = ${JSON.stringify(folder)}
    name, seconds = sys.argv[1], float(sys.argv[2])
    gpus = [open(f"{FOLDER}/gpu-{os.environ['HOME'].replace('/', '_')}-{index}", "w") for index in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    try:
        for gpu in gpus: fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError: open(f"{FOLDER}/collision-{name}", "w").close()
    with open(f"{FOLDER}/run-{name}", "a") as file: print(os.getpid(), file=file)
    time.sleep(seconds)
    with open(OUT + "/result", "w") as file: file.write(name)
    print("finished", name)
    open(f"{FOLDER}/end-{name}", "w").close()`);
  return { script, settings: { cache_roots: [folder] } };
}

/** The names that ran, having checked that none ran twice and that no GPU had two at once. */
export function witnessed(world: World): string[] {
  const files = list(join(world.dir, "witness"));
  assert.deepEqual(files.filter((name) => name.startsWith("collision")), []);
  const runs = files.filter((name) => name.startsWith("run-"));
  assert.deepEqual(
    runs.filter((name) => read(join(world.dir, "witness", name)).split("\n").length > 2),
    [],
    "each ran at most once",
  );
  return runs.map((name) => name.slice("run-".length));
}
