import { sleep } from "../base/async.ts";
import { closeInheritedOnExec } from "../base/descriptors.ts";
import { statOf } from "../base/paths.ts";
import { selfCommand } from "../base/self.ts";
import { KeeperLock } from "./keeper_lock.ts";
import type { Broker } from "./open.ts";
import { hasPendingWork, reconcile } from "./reconcile.ts";

const STEP_MS = 200;
/** An agent's next launch often follows at once, and a keeper that is still there has its hosts connected. */
const LINGER_MS = 3000;
const SPAWN_PAUSE_MS = 1500;

/** Reconciles until `shouldLeave` says so. A failed step is only reported: the store may be back in a moment. */
export async function reconcileWhile(
  broker: Broker,
  shouldLeave: (state: { idleMs: number; lacks: string[] }) => boolean,
  signal?: AbortSignal,
): Promise<void> {
  let lacks: string[] = [];
  let busyAt = Date.now();
  while (!signal?.aborted && !shouldLeave({ idleMs: Date.now() - busyAt, lacks })) {
    const seen = broker.activity.count;
    const isPending = await reconcile(broker, (variables) => lacks = variables).catch((
      error,
    ) => (broker.report("reconcile", error), true));
    if (isPending) busyAt = Date.now();
    else lacks = [];
    await broker.activity.waitSince(seen, STEP_MS, signal);
  }
}

/** The detached keeper's whole life. */
export async function runKeeper(broker: Broker): Promise<void> {
  const lock = new KeeperLock(broker.stateFolder, broker.policy.requirePath());
  do {
    // A process that is only looking for a keeper holds the lock for an instant.
    for (let tries = 0; !lock.tryTake(); tries++) {
      if (tries === 3) return;
      await sleep(10);
    }
    let announced = "";
    await reconcileWhile(broker, ({ idleMs, lacks }) => {
      const notice = `${Math.floor(Date.now() / 5000)} ${lacks}`;
      if (notice !== announced) lock.announce(lacks);
      announced = notice;
      return !lock.isHeld || idleMs > LINGER_MS;
    });
    if (!lock.isHeld) return;
    // A writer that saw the lock held has committed by now, so one more look after releasing it misses nothing.
    lock.release();
  } while (await hasPendingWork(broker));
}

/** Returns a function that starts a detached keeper unless one is at work. */
export function keeperStarter(
  stateFolder: string,
  policyPath: () => string | null,
  { demo }: { demo: boolean },
): () => void {
  let spawnedAt = -Infinity;
  return (): void => {
    const path = policyPath();
    const isStarting = performance.now() - spawnedAt < SPAWN_PAUSE_MS;
    if (!path || isStarting || !statOf(stateFolder) || new KeeperLock(stateFolder, path).hasAbleKeeper()) return;
    closeInheritedOnExec();
    const [program, ...args] = selfCommand();
    const child = new Deno.Command(program, {
      args: [...args, "keeper"],
      cwd: "/",
      env: {
        ...absolutePaths(),
        GPU_BROKER_HOME: stateFolder,
        GPU_BROKER_KEEPER: JSON.stringify({ config: path, demo }),
      },
      stdin: "null",
      stdout: "null",
      stderr: "null",
      detached: true,
    }).spawn();
    child.unref();
    spawnedAt = performance.now();
  };
}

/** The keeper works in `/`, where a relative path would mean something else. */
function absolutePaths(): Record<string, string> {
  const named = ["GPU_BROKER_SSH_CONFIG", "GPU_MCP_SSH_KEY"].filter((name) => /^[^/~]/.test(Deno.env.get(name) ?? ""));
  return Object.fromEntries(named.map((name) => [name, `${Deno.cwd()}/${Deno.env.get(name)}`]));
}
