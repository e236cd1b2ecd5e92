import { join } from "node:path";
import { PROGRAMS } from "./needs.ts";
import { descendantsOf, freePort, isAlive, kill, list, put, PYTHON, read, REPO, run, until } from "./util.ts";
import type { World } from "./world.ts";

export type GpuFields = Record<string, string | number>;

/** A machine's home folder and simulated GPUs. */
export class Machine {
  readonly bin: string;
  gpus: GpuFields[] = [];

  constructor(readonly world: World, readonly name: string, readonly home: string, gpus: number | GpuFields[]) {
    this.bin = join(world.dir, "hosts", name, "bin");
    put(join(this.bin, "nvidia-smi"), read(join(REPO, "tests/rig/nvidia-smi.sh")), 0o755);
    Deno.mkdirSync(home, { recursive: true });
    this.setProcesses([]);
    this.setGpus(typeof gpus === "number" ? Array(gpus).fill({}) : gpus);
  }

  /** All the test hosts share /tmp, so each GPU needs a uuid of its own. */
  setGpus(gpus: GpuFields[]): void {
    const idle = {
      name: "NVIDIA RTX A5000",
      "memory.total": 24564,
      "memory.used": 3,
      "memory.free": 24240,
      "utilization.gpu": 0,
    };
    this.gpus = gpus.map((fields, index) => ({
      uuid: `GPU-${this.world.id}-${this.name}-${index}`,
      ...idle,
      ...fields,
    }));
    this.smiFile(
      "gpus",
      this.gpus.map((gpu) => `${Object.entries(gpu).map((pair) => pair.join("=")).join("|")}\n`).join(""),
    );
  }

  setProcesses(rows: [gpu: number, pid: number | string, memory: number | string, name: string][]): void {
    this.smiFile("apps", rows.map(([gpu, ...rest]) => `${[this.gpus[gpu].uuid, ...rest].join(", ")}\n`).join(""));
  }

  smiFile(name: string, text: string): void {
    Deno.renameSync(put(join(this.bin, `${name}.new`), text), join(this.bin, name));
  }

  get state(): string {
    // The self-extracting build unpacks itself into "program".
    const name = list(join(this.home, ".gpubroker")).find((name) => name !== "program");
    return join(this.home, ".gpubroker", name ?? "none");
  }

  runFolder(job: { attempt_id: string }): string {
    const folders = list(join(this.state, "runs")).filter((name) => name.startsWith(job.attempt_id)).map((name) =>
      join(this.state, "runs", name)
    );
    return folders.find((folder) => read(join(folder, "started.json")))!;
  }

  supervisorOf(job: { attempt_id: string }): number {
    return JSON.parse(read(join(this.runFolder(job), "started.json"))).supervisor.pid;
  }

  reaperOf(job: { attempt_id: string }): number {
    return JSON.parse(read(join(this.runFolder(job), "started.json"))).reaper.pid;
  }

  /** Kills the job's supervisor and its reaper so that neither can replace the other. */
  async killSupervision(job: { attempt_id: string }): Promise<void> {
    const pair = [this.supervisorOf(job), this.reaperOf(job)];
    kill(pair[1], "SIGSTOP");
    for (const pid of pair) kill(pid);
    await until("nobody supervises the job", () => !pair.some(isAlive));
  }
}

export interface SshHostOptions {
  gpus?: number | GpuFields[];
  /** What the host has at the project's path. Default: the project itself. */
  project?: "shared" | "hidden" | "clone";
  home?: string;
  hostname?: string;
  /** Logs in as a user who exists only on this host. */
  user?: { uid: number; shell?: string; password?: string };
  landlock?: boolean;
  /** Shell code that runs in the host's own mount namespace before sshd starts. */
  setup?: string;
  /** A command that sshd runs under, such as `ip netns exec NAME`. */
  under?: string[];
  sshd?: string;
  sshConfig?: string;
  /** Delays the link by this much, there and back. */
  roundTripMs?: number;
  env?: Record<string, string>;
  port?: number;
  hostKey?: string;
}

/** A real sshd on loopback. */
export class SshHost extends Machine {
  readonly folder: string;
  ip = "127.0.0.1";
  port: number;
  pid = 0;

  constructor(world: World, name: string, readonly options: SshHostOptions) {
    super(world, name, options.home ?? join(world.dir, "hosts", name, "home"), options.gpus ?? 2);
    this.folder = join(world.dir, "hosts", name);
    this.port = options.port ?? freePort();
  }

  get log(): string {
    return read(join(this.folder, "sshd.log"));
  }

  async #mounts(): Promise<string[]> {
    const { project = "shared", user, hostname, setup } = this.options;
    const steps = [hostname && `hostname ${hostname}`, setup];
    if (project !== "shared") {
      const other = join(this.folder, "other");
      if (project === "clone") await run(["cp", "-aT", this.world.project, other]);
      steps.push(`mkdir -p '${other}'; mount --bind '${other}' '${this.world.project}'`);
    }
    if (user) {
      const password = user.password ? (await run(["openssl", "passwd", "-6", user.password])).trim() : "*";
      const entry = `guest:${password}:${user.uid}:${user.uid}::${this.home}:${user.shell ?? "/bin/sh"}\n`;
      steps.push(`mount --bind '${put(join(this.folder, "passwd"), read("/etc/passwd") + entry)}' /etc/passwd`);
      if (Deno.statSync(this.home).uid !== user.uid) await run(["chown", "-R", `${user.uid}:${user.uid}`, this.home]);
    }
    return steps.filter((step) => step !== undefined);
  }

  async start(): Promise<this> {
    const { keys, id } = this.world;
    const env = { HOME: this.home, PATH: `${this.bin}:/usr/bin:/bin`, TEST_WORLD: id, ...this.options.env };
    const mounts = await this.#mounts();
    if (Deno.uid() === 0) Deno.mkdirSync("/run/sshd", { recursive: true });
    // Another test may take the port between our asking for it and sshd's binding it.
    for (let tries = 0;; tries++) {
      const config = put(
        join(this.folder, "sshd_config"),
        `${this.options.sshd ?? ""}
        ListenAddress ${this.ip}:${this.port}
        HostKey ${this.options.hostKey ?? `${keys}/host`}
        AuthorizedKeysFile ${keys}/user.pub
        PidFile none
        StrictModes no
        UsePAM no
        PasswordAuthentication no
        KbdInteractiveAuthentication no
        PermitUserRC no
        MaxStartups 100
        Subsystem sftp internal-sftp
        SetEnv ${Object.entries(env).map((pair) => `"${pair.join("=")}"`).join(" ")}\n`,
      );
      const before = this.log.length;
      const [program, ...args] = [
        ...this.options.under ?? [],
        ...(mounts.length ? ["unshare", "-mu", "sh", "-ec", `${mounts.join("\n")}\nexec "$@"`, "sh"] : []),
        ...(this.options.landlock === false ? [PYTHON, join(REPO, "tests/rig/without_landlock.py")] : []),
        ...[PROGRAMS.sshd, "-D", "-f", config, "-E", join(this.folder, "sshd.log")],
      ];
      const child = new Deno.Command(program, { args, cwd: "/", stdin: "null", stdout: "null", stderr: "inherit" })
        .spawn();
      this.pid = child.pid;
      await until("sshd listens", () => this.log.slice(before).includes("Server listening") || !isAlive(child.pid));
      if (isAlive(child.pid)) return this;
      if (tries === 5 || !this.log.includes("already in use")) throw new Error(`sshd did not start: ${this.log}`);
      if (!this.options.port) this.port = freePort();
    }
  }

  /** The processes of the host's logins, and all that they have started. */
  processes(pattern?: RegExp): number[] {
    return this.world.processes(pattern).filter((pid) => read(`/proc/${pid}/environ`).includes(`HOME=${this.home}\0`));
  }

  /** A loss of power. Nothing gets to run between the deaths of two processes. */
  async crash(): Promise<void> {
    await this.stop();
    for (const pid of this.processes()) kill(pid, "SIGSTOP");
    await until("the host is down", () => this.processes().map((pid) => kill(pid)).length === 0);
  }

  /** An orderly shutdown, in which every process gets TERM. */
  async shutDown(): Promise<void> {
    await this.stop();
    for (const pid of this.processes()) kill(pid, "SIGTERM");
    await until("the host is down", () => this.processes().length === 0);
  }

  /** Cuts every connection. Detached runs are no descendants of sshd, and go on. */
  cutConnections(): void {
    for (const pid of descendantsOf(this.pid)) kill(pid);
  }

  async stop(): Promise<void> {
    if (!this.pid) return;
    kill(this.pid, "SIGSTOP");
    this.cutConnections();
    kill(this.pid);
    await until("sshd is gone", () => !isAlive(this.pid));
    this.pid = 0;
    this.options.port = this.port;
  }
}
