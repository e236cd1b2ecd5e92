import { list, read, until } from "./util.ts";
import type { World } from "./world.ts";

/** The Python that waits for the next job, and the two processes above it. */
export function waitingProcesses(world: World): number[] {
  return world.processes(/^gpubroker-waiting$|_gpubroker_waiting/);
}

/** Waits until a start request would be taken, and returns the pid of the Python that waits, if there is one. */
export async function awaitWaiting(world: World): Promise<number | undefined> {
  const LISTENING = "00010000";
  await until("the next job is waited for", () => {
    const rows = read("/proc/net/unix").split("\n").map((line) => line.split(/ +/));
    const sockets = rows.filter((row) => row[3] === LISTENING).map((row) => `socket:[${row[6]}]`);
    const targetOf = (path: string) => {
      try {
        return Deno.readLinkSync(path);
      } catch {
        return "";
      }
    };
    return world.processes(/^gpubroker-waiting$/).some((pid) =>
      list(`/proc/${pid}/fd`).some((fd) => sockets.includes(targetOf(`/proc/${pid}/fd/${fd}`)))
    );
  });
  return world.processes(/_gpubroker_waiting/)[0];
}
