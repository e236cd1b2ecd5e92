import assert from "node:assert/strict";
import { join } from "node:path";
import type { ClientOptions } from "@modelcontextprotocol/client";
import { stringify } from "smol-toml";
import type { Value } from "../../src/store/db.ts";
import { openStore } from "../../src/store/open.ts";
import { Agent } from "./agent.ts";
import { LAUNCHER } from "./bundle.ts";
import { type GpuFields, Machine, SshHost, type SshHostOptions } from "./host.ts";
import {
  allPids,
  type Any,
  exists,
  finished,
  isAlive,
  kill,
  list,
  put,
  PYTHON,
  type Ran,
  read,
  REPO,
  run,
  until,
} from "./util.ts";

const DENO_DIR = JSON.parse(await run([Deno.execPath(), "info", "--json"])).denoDir;
const FROM_SOURCE = [
  Deno.execPath(),
  "run",
  "-A",
  "--quiet",
  "--config",
  join(REPO, "deno.json"),
  join(REPO, "main.ts"),
];
export const GPUBROKER = Deno.env.get("GPU_BROKER_TEST_COMMAND")?.split(" ") ??
  (Deno.env.get("GPU_BROKER_TEST_BUNDLE") ? [LAUNCHER] : FROM_SOURCE);

export interface CliOptions {
  env?: Record<string, string>;
  cwd?: string;
  stdin?: string;
}

/** A scratch home, project and set of hosts. Disposing of it ends its processes, and checks the keeper's log. */
export class World {
  readonly id = crypto.randomUUID().slice(0, 8);
  readonly dir = Deno.realPathSync(Deno.makeTempDirSync({ dir: "/tmp", prefix: "gb-" }));
  readonly home = join(this.dir, "home");
  readonly keys = join(this.dir, "keys");
  readonly project: string;
  readonly local: Machine;
  readonly env: Record<string, string>;
  readonly hosts: SshHost[] = [];
  readonly cleanups: (() => unknown)[] = [];
  command = GPUBROKER;
  settings: Any = {};
  #scripts = 0;

  constructor({ gpus = 2, projectName = "project" }: { gpus?: number | GpuFields[]; projectName?: string } = {}) {
    Deno.chmodSync(this.dir, 0o755);
    this.project = join(this.dir, projectName);
    Deno.mkdirSync(join(this.project, "jobs"), { recursive: true });
    this.local = new Machine(this, "local", this.home, gpus);
    this.env = {
      HOME: this.home,
      PATH: `${this.local.bin}:/usr/bin:/bin`,
      GPU_BROKER_HOME: join(this.dir, "state"),
      GPU_BROKER_SSH_CONFIG: put(join(this.dir, "ssh_config"), ""),
      GPU_BROKER_DEBUG: "1",
      TEST_WORLD: this.id,
      DENO_DIR,
      DENO_NO_UPDATE_CHECK: "1",
      NO_COLOR: "1",
    };
  }

  /** With an approved policy for this machine alone. */
  static async local(settings: object = {}, options: ConstructorParameters<typeof World>[0] = {}): Promise<World> {
    const world = new World(options);
    await world.approve({ nodes: ["localhost"], ...settings });
    return world;
  }

  async makeKeys(): Promise<void> {
    if (exists(this.keys)) return;
    Deno.mkdirSync(this.keys);
    for (const name of ["host", "user"]) {
      await run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", join(this.keys, name)]);
    }
    put(join(this.keys, "known_hosts"), `test ${read(join(this.keys, "host.pub"))}`);
  }

  async addHost(name: string, options: SshHostOptions = {}): Promise<SshHost> {
    await this.makeKeys();
    const host = new SshHost(this, name, options);
    this.hosts.push(host);
    await host.start();
    const { sshConfig, user, roundTripMs } = options;
    const delay = roundTripMs && `ProxyCommand ${PYTHON} ${REPO}/tests/rig/slow_link.py %h %p ${roundTripMs}`;
    this.addSshAlias(name, host.port, [sshConfig, user && "User guest", delay].filter(Boolean).join("\n"));
    return host;
  }

  addSshAlias(name: string, port: number, first = ""): void {
    const entry = `Host ${name}
      ${first}
      HostName 127.0.0.1
      Port ${port}
      HostKeyAlias test
      UserKnownHostsFile ${this.keys}/known_hosts
      GlobalKnownHostsFile /dev/null
      IdentityFile ${this.keys}/user
      IdentitiesOnly yes
      KexAlgorithms curve25519-sha256\n`;
    Deno.writeTextFileSync(this.env.GPU_BROKER_SSH_CONFIG, entry, { append: true });
  }

  /** Puts faulty_ssh.py in front of ssh. */
  interceptSsh(): void {
    Deno.symlinkSync(join(REPO, "tests/rig/faulty_ssh.py"), join(this.local.bin, "ssh"));
  }

  path(...parts: string[]): string {
    return join(this.project, ...parts);
  }

  write(path: string, content: string | Uint8Array): string {
    put(this.path(path), content);
    return path;
  }

  /** A new script. `hold(name)` in it blocks until `release(name)`, and `OUT` is its output folder. */
  script(code: string): string {
    const indent = /^ */.exec(code.replace(/^\n/, ""))![0];
    const prelude = `import json, os, signal, sys, time
OUT = os.environ.get("GPU_BROKER_OUTPUT_DIR")
def hold(name):
    print("holding", name, os.getpid())
    while not os.path.exists(${JSON.stringify(this.dir)} + "/gate-" + name): time.sleep(0.02)
def metrics(**values):
    with open(os.environ["GPU_BROKER_METRICS"], "a") as file: print(json.dumps(values), file=file)
`;
    return this.write(`jobs/s${++this.#scripts}.py`, `${prelude}${code.replaceAll(`\n${indent}`, "\n").trim()}\n`);
  }

  release(name: string): void {
    put(join(this.dir, `gate-${name}`), "");
  }

  writePolicy(settings: object): void {
    this.settings = {
      schema_version: 1,
      script_roots: ["jobs"],
      write_roots: ["results"],
      output_roots: ["logs"],
      ...this.settings,
      ...settings,
    };
    this.write("gpubroker.toml", stringify(this.settings));
  }

  async approve(settings: object = {}, env: Record<string, string> = {}): Promise<void> {
    this.writePolicy(settings);
    await this.json(["approve-policy", "--yes"], { env });
  }

  async git(...args: string[]): Promise<void> {
    const [folder, rest] = args[0] === "-C" ? [this.path(args[1]), args.slice(2)] : [this.project, args];
    const settings = ["user.name=test", "user.email=test@example.org", "protocol.file.allow=always"].flatMap((
      setting,
    ) => ["-c", setting]);
    await run(["git", ...settings, ...rest], { cwd: folder, env: this.env, clearEnv: true });
  }

  spawn(args: string[], { env, cwd = this.project, stdin }: CliOptions = {}): Deno.ChildProcess {
    const [program, ...first] = this.command;
    const child = new Deno.Command(program, {
      args: [...first, ...args],
      cwd,
      clearEnv: true,
      env: { ...this.env, ...env },
      stdin: stdin === undefined ? "null" : "piped",
      stdout: "piped",
      stderr: "piped",
    }).spawn();
    if (stdin !== undefined) ReadableStream.from([new TextEncoder().encode(stdin)]).pipeTo(child.stdin).catch(() => {});
    return child;
  }

  cli(args: string[], options?: CliOptions): Promise<Ran> {
    return finished(this.spawn(args, options));
  }

  async json(
    [command, ...args]: string[],
    { code = 0, ...options }: CliOptions & { code?: number } = {},
  ): Promise<Any> {
    const at = command === "token" ? 1 : 0;
    const ran = await this.cli([command, ...args.toSpliced(at, 0, "--json")], options);
    assert.equal(ran.code, code, `${command}: ${ran.stdout}${ran.stderr}`);
    return JSON.parse(ran.stdout);
  }

  async agent(
    { env, args = [], client }: { env?: Record<string, string>; args?: string[]; client?: ClientOptions } = {},
  ): Promise<Agent> {
    const agent = await Agent.overStdio(
      [...this.command, "serve", "--stdio", ...args],
      { ...this.env, ...env },
      this.project,
      client,
    );
    this.cleanups.push(() => agent.client.close());
    return agent;
  }

  /** Runs a statement on the world's SQLite store, behind the product's back. */
  async inStore(sql: string, params: Value[] = []): Promise<void> {
    const db = await openStore(this.env.GPU_BROKER_HOME, "");
    await db.query(sql, params).finally(() => db.close());
  }

  /** Everything that inherited this world's marker, which only its own processes have. */
  processes(commandPattern = /(?:)/): number[] {
    const isOurs = (pid: number) => read(`/proc/${pid}/environ`).includes(`TEST_WORLD=${this.id}\0`);
    return allPids().filter((pid) =>
      isOurs(pid) && commandPattern.test(read(`/proc/${pid}/cmdline`).replaceAll("\0", " ").trim())
    );
  }

  keepers(): number[] {
    return this.processes(/ keeper$/);
  }

  /** As after a reboot: not even a keeper's standby is left. */
  async killBrokers(): Promise<void> {
    await until(
      "no broker is left",
      () => this.processes(/ (keeper$|serve --|gpubroker-standby )/).map((pid) => kill(pid)).length === 0,
    );
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const temporary = this.processes().flatMap((pid) =>
      /\0TMPDIR=(\/tmp\/gpubroker-tmp-\w+)/.exec(read(`/proc/${pid}/environ`))?.[1] ?? []
    );
    await until(
      "the world's processes are gone",
      () => this.processes().filter(isAlive).map((pid) => kill(pid)).length === 0,
    );
    for (const cleanup of this.cleanups.reverse()) await cleanup();
    for (const host of this.hosts) await host.stop();
    const leases = list("/tmp").filter((name) => name.startsWith(`gpubroker-GPU-${this.id}-`)).map((name) =>
      `/tmp/${name}`
    );
    const faults = read(join(this.dir, "state", "keeper.log"));
    if (Deno.env.get("GPU_BROKER_TEST_KEEP")) console.log(this.dir, faults);
    else await run(["rm", "-rf", this.dir, ...leases, ...temporary]);
    assert.doesNotMatch(faults, /INTERNAL_ERROR/, "the keeper met a fault in gpubroker");
  }
}
