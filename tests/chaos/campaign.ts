/** `deno task chaos [SEED] [FAULTS]`: random work and random faults, in rounds. Each round ends by checking the promises. */
import assert from "node:assert/strict";
import { join } from "node:path";
import { sha256 } from "../../src/base/hash.ts";
import type { Agent } from "../rig/agent.ts";
import { witnessed, witnessScript } from "../rig/exclusive.ts";
import type { SshHost } from "../rig/host.ts";
import { type Any, exists, isAlive, kill, list, range, read, run, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

const FAULTS_A_ROUND = 50;
const pause = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

class Campaign {
  readonly tally: Record<string, number> = {};
  readonly #agents: (Promise<Agent | null> | null)[] = [null, null, null];
  readonly #frozen: number[] = [];
  readonly #killed = new Set<number>();
  readonly #checked = new Set<string>();
  readonly #stopped = new Set<string>();
  readonly #accepted: string[] = [];
  #requests: Promise<unknown>[] = [];
  #draws = 0;
  #names = 0;

  constructor(private readonly world: World, private readonly seed: number, private readonly script: string) {}

  #pick<T>(items: T[]): T {
    return items[parseInt(sha256(`${this.seed} ${this.#draws++}`).slice(0, 8), 16) % items.length];
  }

  #count(what: string): void {
    this.tally[what] = (this.tally[what] ?? 0) + 1;
  }

  /** As a careful client would: through any broker, again and again, until it has an answer that is not worth retrying. */
  #ask(name: string, input: object): Promise<Any> {
    let slot = this.#pick(range(3));
    return until(`${name} is answered`, async () => {
      slot = (slot + 1) % 3;
      const starting = this.#agents[slot] ??= this.world.agent().catch(() => null);
      const result = await (await starting)?.attempt(name, input).catch(() => null);
      if (!result && this.#agents[slot] === starting) this.#agents[slot] = null;
      assert.notEqual(result?.code, "INTERNAL_ERROR", JSON.stringify(result));
      return result?.retryable && result.code !== "NO_FREE_GPU" ? null : result;
    }, 240_000);
  }

  async #work(): Promise<void> {
    const newRun = () => [`${this.#names++}`, this.#pick(["0", "0.1", "0.4", "1"])];
    const kind = this.#pick(["launch", "launch", "launch", "launch", "sweep", "reserve", "stop"]);
    const request_key = `${kind} ${this.#draws}`;
    if (kind === "launch") {
      const input = {
        script_path: this.script,
        args: newRun(),
        queue: this.#pick([true, true, false]),
        gpu_count: this.#pick([1, 1, 2]),
        request_key,
      };
      const { job_id } = await this.#ask("run_python_on_gpu", input);
      if (job_id) this.#accepted.push(job_id);
    } else if (kind === "sweep") {
      await this.#ask("run_sweep", { script_path: this.script, runs: range(3).map(newRun), request_key });
    } else if (kind === "reserve") {
      const { handle } = await this.#ask("reserve_node", {
        node_id: this.#pick(["a", "b"]),
        ttl_seconds: 2,
        request_key,
      });
      if (handle) await this.#ask("release_node", { handle });
    } else if (this.#accepted.length) {
      const job_id = this.#pick(this.#accepted.slice(-4));
      this.#stopped.add(job_id);
      this.#checkOverMeansGone(await this.#ask("manage_gpu_job", { action: "stop", job_id, grace_sec: 1 }));
    }
  }

  #kill(pid: number): void {
    this.#killed.add(pid);
    kill(pid);
  }

  async #restart(host: SshHost): Promise<void> {
    await host.stop();
    const onHost = () =>
      this.world.processes().filter((pid) => read(`/proc/${pid}/environ`).includes(`HOME=${host.home}\0`));
    await until("the host is down", () => onHost().map((pid) => this.#kill(pid)).length === 0);
    await host.start();
  }

  /** False if there was nothing of the chosen kind to strike. */
  async #strike(): Promise<boolean> {
    const { world } = this;
    const victims = {
      broker: / serve --stdio$/,
      keeper: / keeper$/,
      "helper or supervisor": /gpubroker-helper$/,
      connection: /^\S*ssh /,
    };
    const kind = this.#pick([
      ...Object.keys(victims),
      ...Object.keys(victims),
      "helper or supervisor",
      "connection",
      "host",
    ]);
    let what: string;
    if (kind === "host") {
      const host = this.#pick(world.hosts);
      what = this.#pick(["host restarted", "all connections cut", "disk filled"]);
      if (what === "host restarted") await this.#restart(host);
      else if (what === "all connections cut") host.cutConnections();
      else await run(["sh", "-c", 'cat /dev/zero > "$0" 2>/dev/null; true', join(world.hosts[1].home, "filler")]);
    } else {
      const [pid, freezes] = [this.#pick(world.processes(victims[kind as "broker"])), this.#pick([true, false])];
      if (!pid) return false;
      what = `${kind} ${freezes ? "frozen" : "killed"}`;
      if (freezes) kill(this.#frozen[this.#frozen.push(pid) - 1], "SIGSTOP");
      else this.#kill(pid);
    }
    this.#count(what);
    return true;
  }

  async #heal(keepFrozen: number): Promise<void> {
    for (const pid of this.#frozen.splice(0, Math.max(0, this.#frozen.length - keepFrozen))) kill(pid, "SIGCONT");
    if (keepFrozen === 0 || this.#pick(range(6)) === 0) {
      await Deno.remove(join(this.world.hosts[1].home, "filler")).catch(() => {});
    }
  }

  /** Promise 3: a job is declared over only when it is. */
  #checkOverMeansGone({ outputs, args, job_id }: Any): void {
    const pid = outputs && Number(read(join(this.world.dir, "witness", `run-${args[0]}`)));
    assert.ok(
      !pid || !isAlive(pid) || !read(`/proc/${pid}/cmdline`).includes(this.script),
      `${job_id} is over, and still runs`,
    );
  }

  /** Promise 2: the job's outcome, log and outputs are what really happened. */
  #checkNothingIsLost(job: Any, ran: string[]): void {
    const { world } = this;
    const [name] = job.args;
    const says = `seed ${this.seed}: ${JSON.stringify(job)}`;
    const ranToItsEnd = exists(join(world.dir, "witness", `end-${name}`));
    assert.equal(job.outputs, "home", says);
    if (ranToItsEnd) {
      assert.deepEqual(
        [read(join(job.output_dir, "result")), read(job.output.path)],
        [name, `finished ${name}\n`],
        says,
      );
    }
    if (job.job_lifecycle === "succeeded") assert.ok(ranToItsEnd, says);
    else if (job.job_lifecycle === "cancelled") assert.ok(this.#stopped.has(job.job_id), says);
    else if (job.runtime_sec === null) assert.ok(job.job_lifecycle === "failed" && !ran.includes(name), says);
    else if (job.job_lifecycle === "failed") {
      assert.ok(job.outcome.signal === "9" || job.host === "b", `only a restart or b's full disk fails a job; ${says}`);
    } else {assert.ok(
        this.#killed.has(world.hosts.find((host) => host.name === job.host)!.supervisorOf(job)),
        `its supervisor was not killed; ${says}`,
      );}
    this.#count(`jobs ${job.job_lifecycle}`);
  }

  async round(faults: number): Promise<void> {
    for (let struck = 0; struck < faults;) {
      if (this.#pick(range(3)) === 0) this.#requests.push(this.#work().catch((error) => error));
      await pause(this.#pick([20, 60, 150, 300]));
      if (await this.#strike()) struck++;
      await this.#heal(2);
    }
    await this.#heal(0);
    for (const error of await Promise.all(this.#requests.splice(0))) if (error) throw error;
    let jobs: Any[] = [];
    await until("every job is done", async () => {
      jobs = (await this.world.json(["jobs", "--limit", "150"])).jobs;
      jobs.forEach((job) => this.#checkOverMeansGone(job));
      return jobs.every(({ outputs }) => outputs && outputs !== "pending") || (await pause(500), false);
    }, 120_000).catch((error) =>
      assert.fail(`${error.message}: ${JSON.stringify(jobs.filter(({ outputs }) => outputs !== "home"))}`)
    );
    // Promise 1, and that nothing ran twice, by the scripts' own evidence.
    const ran = witnessed(this.world);
    for (const { job_id } of jobs.filter(({ job_id }) => !this.#checked.has(job_id))) {
      const job = await this.#ask("manage_gpu_job", { job_id });
      this.#checkNothingIsLost(job, ran);
      this.#checked.add(job_id).add(job.args[0]);
    }
    assert.deepEqual(
      [...ran, ...this.#accepted].filter((known) => !this.#checked.has(known)),
      [],
      "every run, and every accepted job, is on record",
    );
    await until(
      "every GPU is free again",
      async () =>
        (await this.#ask("check_gpus", { samples: 1 })).gpus.filter((gpu: Any) => gpu.availability === "available")
          .length === 6,
    );
    assert.deepEqual(list(this.world.path("results")).filter((name) => name.startsWith(".")), []);
  }
}

export async function campaign(
  seed: number,
  faults: number,
  onRound: (done: number) => void = () => {},
): Promise<Record<string, number>> {
  await using world = new World();
  const smallDisk = join(world.dir, "small-disk");
  Deno.mkdirSync(smallDisk);
  await run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", smallDisk]);
  world.cleanups.push(() => run(["umount", "-l", smallDisk]));
  await world.addHost("a", { gpus: 3 });
  await world.addHost("b", { gpus: 3, project: "hidden", home: smallDisk });
  const { script, settings } = witnessScript(world);
  await world.approve({ nodes: ["a", "b"], ...settings });
  const running = new Campaign(world, seed, script);
  for (let done = 0; done < faults; onRound(done += FAULTS_A_ROUND)) {
    await running.round(Math.min(FAULTS_A_ROUND, faults - done));
  }
  return running.tally;
}

if (import.meta.main) {
  const [seed = Date.now() % 1_000_000, faults = 1000] = Deno.args.map(Number);
  console.table(
    await campaign(
      seed,
      faults,
      (done) => console.error(`seed ${seed}: the promises hold after ${Math.min(done, faults)} faults`),
    ),
  );
}
