/** The campaign's machines and disks, and all that it does to them. */
import { join } from "node:path";
import { FaultyDisk } from "../rig/faulty_disk.ts";
import type { SshHost } from "../rig/host.ts";
import { exists, kill, list, put, range, until } from "../rig/util.ts";
import type { World } from "../rig/world.ts";

export type Pick = <T>(items: T[]) => T;

export const GPUS_A_HOST = 3;
const DISK_MEGABYTES = 128;
const FROZEN_AT_ONCE = 2;
const VICTIMS = {
  "broker": / serve --stdio$/,
  "keeper": / keeper$/,
  "helper or supervisor": /gpubroker-helper$/,
  "keeper's standby": / gpubroker-standby /,
  "reaper": /^gpubroker-reaper /,
  "waiting process": /^gpubroker-waiting$|_gpubroker_waiting/,
  "connection": /^\S*ssh /,
};

export class Faults {
  /** The runs that had no outcome on disk when their host went down. */
  readonly runsAtRestart = new Set<string>();
  /** A job's main process looks like a supervisor until it has started the script, and may be hit as one. */
  readonly killedPids = new Set<number>();
  readonly #frozen: number[] = [];

  private constructor(
    private readonly world: World,
    private readonly pick: Pick,
    private readonly disks: Record<string, FaultyDisk>,
  ) {}

  /** Host a shares the project, and its login is root. Host b has a copy, and its login is not. */
  static async setUp(world: World, pick: Pick): Promise<Faults> {
    const mount = (path: string) => FaultyDisk.mount(world, path, DISK_MEGABYTES);
    const disks = {
      "host a's disk": await mount(join(world.dir, "disk-a")),
      "host b's disk": await mount(join(world.dir, "disk-b")),
      "the state folder's disk": await mount(world.env.GPU_BROKER_HOME),
      "the project's disk": await mount(world.project),
    };
    // A /dev/shm of its own, which a restart empties.
    const common = { gpus: GPUS_A_HOST, setup: "mount -t tmpfs tmpfs /dev/shm" };
    await world.addHost("a", { ...common, home: disks["host a's disk"].path });
    await world.addHost("b", { ...common, home: disks["host b's disk"].path, project: "hidden", user: { uid: 54324 } });
    for (const host of world.hosts) host.smiFile("before", 'while [ -e "$here/hung" ]; do sleep 0.2; done');
    return new Faults(world, pick, disks);
  }

  #kill(pid: number): void {
    this.killedPids.add(pid);
    kill(pid);
  }

  async #restart(host: SshHost): Promise<void> {
    const noteUnfinished = () => {
      const runs = join(host.state, "runs");
      for (const run of list(runs)) if (!exists(join(runs, run, "outcome.json"))) this.runsAtRestart.add(run);
    };
    await host.stop();
    noteUnfinished();
    await until("the host is down", () => host.processes().map((pid) => kill(pid)).length === 0);
    noteUnfinished();
    await host.start();
  }

  async #strikeHost(): Promise<string | null> {
    const host = this.pick(this.world.hosts);
    const fault = this.pick(
      ["host restarted", "all connections cut", "all helpers and supervisors killed", "nvidia-smi hung"] as const,
    );
    if (fault === "host restarted") await this.#restart(host);
    else if (fault === "all connections cut") host.cutConnections();
    else if (fault === "nvidia-smi hung") {
      if (exists(join(host.bin, "hung"))) return null;
      put(join(host.bin, "hung"), "");
    } else if (host.processes(VICTIMS["helper or supervisor"]).map((pid) => this.#kill(pid)).length === 0) {
      return null;
    }
    return fault;
  }

  async #strikeDisk(): Promise<string | null> {
    const [name, disk] = this.pick(Object.entries(this.disks));
    const fault = this.pick(["filled", "write-protected"]);
    if (disk.isFaulty) return null;
    if (fault === "filled") disk.fill();
    else await disk.protect();
    return `${name} ${fault}`;
  }

  #strikeProcess(): string | null {
    const [kind, pattern] = this.pick(Object.entries(VICTIMS));
    const pid = this.pick(this.world.processes(pattern));
    const freezes = this.pick([true, false]);
    if (!pid) return null;
    if (freezes) {
      kill(pid, "SIGSTOP");
      this.#frozen.push(pid);
    } else this.#kill(pid);
    return `${kind} ${freezes ? "frozen" : "killed"}`;
  }

  /** Returns what it did, or null if there was nothing of the chosen kind to strike. */
  async strike(): Promise<string | null> {
    const die = this.pick(range(10));
    if (die === 0) return await this.#strikeHost();
    return die === 1 ? await this.#strikeDisk() : this.#strikeProcess();
  }

  /** Mends some of the lasting faults by chance, or else all of them. */
  async heal(which: "some" | "all"): Promise<void> {
    const isDue = (oneIn: number) => which === "all" || this.pick(range(oneIn)) === 0;
    while (this.#frozen.length > (which === "all" ? 0 : FROZEN_AT_ONCE)) kill(this.#frozen.shift()!, "SIGCONT");
    for (const disk of Object.values(this.disks)) if (isDue(10)) await disk.mend();
    for (const { bin } of this.world.hosts) {
      if (isDue(30) && exists(join(bin, "hung"))) Deno.removeSync(join(bin, "hung"));
    }
  }
}
