import { join } from "node:path";
import { sleep } from "../../base/async.ts";
import { keyOf } from "../../base/hash.ts";
import { controlHostName } from "../../base/state_folder.ts";
import { BrokerError } from "../../errors/error.ts";
import type { SyncPair } from "./pair.ts";

const BEAT_MS = 5000;
/** A holder that has not touched the lock for this long is suspended. */
const FROZEN_MS = 30_000;

function touch(lock: Deno.FsFile): void {
  try {
    lock.utimeSync(new Date(), new Date());
  } catch { /* On a read-only disk, waiters give up early and try again. */ }
}

/**
 * Runs one fetch from a workspace at a time, among all processes. A suspended holder is named, and not waited for.
 * `work` is told when the last one ended, in epoch ms.
 */
export async function exclusively<T>(
  { stateFolder, node, workspace }: SyncPair,
  work: (lastEndedAt: number) => Promise<T>,
): Promise<T> {
  const path = join(stateFolder, "locks", `sync-${keyOf([controlHostName(), node.id, workspace])}`);
  Deno.mkdirSync(join(stateFolder, "locks"), { recursive: true });
  using lock = Deno.openSync(path, { write: true, create: true });
  for (let tries = 0; !lock.tryLockSync(true); tries++) {
    // A holder that has only just taken the lock has had no time to touch it.
    if (tries > 10 && Date.now() - lock.statSync().mtime!.getTime() > FROZEN_MS) {
      throw new BrokerError(
        "HOST_ERROR",
        `A suspended gpubroker process on this machine was fetching from ${node.id}.`,
        {
          hint: `Resume or end it. \`fuser ${path}\` shows its pid. The files stay on the host meanwhile.`,
        },
      );
    }
    await sleep(20);
  }
  const lastEndedAt = lock.statSync().mtime!.getTime();
  touch(lock);
  const beat = setInterval(() => touch(lock), BEAT_MS);
  try {
    return await work(lastEndedAt);
  } finally {
    clearInterval(beat);
    touch(lock);
  }
}
