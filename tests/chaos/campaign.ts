/** `deno task chaos [SEED] [FAULTS]`: random work and random faults, in rounds. Each round ends by checking the promises. */
import assert from "node:assert/strict";
import { join } from "node:path";
import type { Agent } from "../rig/agent.ts";
import { type Any, list, range, read, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";
import { Faults, GPUS_A_HOST, type Pick } from "./faults.ts";
import { seededPick } from "./seeded.ts";
import { Witness } from "./witness.ts";

const FAULTS_A_ROUND = 50;
const BROKERS = 3;
const pause = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

export interface Findings {
  /** How often each fault was struck, and how many jobs ended in each way. */
  tally: Record<string, number>;
  brokenPromises: string[];
}

class Campaign {
  readonly findings: Findings = { tally: {}, brokenPromises: [] };
  readonly #agents: (Promise<Agent | null> | null)[] = Array(BROKERS).fill(null);
  /** The ids and names of the jobs that have been checked. */
  readonly #checked = new Set<string>();
  readonly #stopped = new Set<string>();
  readonly #accepted: string[] = [];
  readonly #nameOf = new Map<string, string>();
  #names = 0;
  #requestKeys = 0;

  constructor(
    private readonly world: World,
    private readonly pick: Pick,
    private readonly faults: Faults,
    private readonly witness: Witness,
  ) {}

  #count(what: string): void {
    this.findings.tally[what] = (this.findings.tally[what] ?? 0) + 1;
  }

  /** Records a failed check and goes on, so that one campaign shows every kind of fault that it meets. */
  async #check(subject: unknown, check: () => unknown): Promise<void> {
    try {
      await check();
    } catch (error) {
      const finding = `${(error as Error).message}\n  in ${JSON.stringify(subject)}`;
      if (!this.findings.brokenPromises.includes(finding)) this.findings.brokenPromises.push(finding);
    }
  }

  /** As a careful client would: through any broker, again and again, until it has an answer that is not worth retrying. */
  #ask(name: string, input: object): Promise<Any> {
    let slot = this.pick(range(BROKERS));
    return until(`${name} is answered`, async () => {
      slot = (slot + 1) % BROKERS;
      const starting = this.#agents[slot] ??= this.world.agent().catch(() => null);
      const result = await (await starting)?.attempt(name, input).catch(() => null);
      if (!result && this.#agents[slot] === starting) this.#agents[slot] = null;
      assert.notEqual(result?.code, "INTERNAL_ERROR", `${name}: ${JSON.stringify(result)}`);
      return result?.retryable && result.code !== "NO_FREE_GPU" ? null : result;
    }, 240_000);
  }

  #newRun(status: string): string[] {
    return [`${this.#names++}`, this.pick(["0", "0.1", "0.4", "1", "2"]), status];
  }

  async #work(): Promise<void> {
    const kind = this.pick(["launch", "launch", "launch", "launch", "sweep", "reserve", "stop"]);
    const request_key = `${kind} ${this.#requestKeys++}`;
    const script_path = this.witness.script;
    if (kind === "launch") {
      const share = this.pick([0, 0, 0, 7, 10, 13]);
      const before = this.pick([false, false, true]) ? this.#accepted.at(-1) : undefined;
      const run = this.#newRun(this.pick(["0", "0", "0", "0", "3", "-10"]));
      const { job_id } = await this.#ask("run_python_on_gpu", {
        script_path,
        args: [...run, `${share}`, ...before ? [this.#nameOf.get(before)] : []],
        queue: this.pick([true, true, false]),
        gpu_count: share ? 1 : this.pick([1, 1, 2]),
        share_vram_gb: share || undefined,
        after: before && [before],
        max_restarts: this.pick([0, 3]),
        priority: this.pick(["low", "normal", "normal", "high"]),
        wait_sec: this.pick([undefined, 3]),
        request_key,
      });
      if (!job_id) return;
      this.#accepted.push(job_id);
      this.#nameOf.set(job_id, run[0]);
    } else if (kind === "sweep") {
      // Many runs of one length are what makes the keeper send followers.
      const isSteady = this.pick(range(6)) === 0;
      await this.#ask("run_sweep", {
        script_path,
        runs: isSteady ? range(18).map(() => [`${this.#names++}`, "1.1", "0"]) : range(3).map(() => this.#newRun("0")),
        max_restarts: this.pick([0, 3]),
        request_key,
      });
    } else if (kind === "reserve") {
      const node_id = this.pick(["a", "b"]);
      const { handle } = await this.#ask("reserve_node", { node_id, ttl_seconds: 2, request_key });
      if (handle) await this.#ask("release_node", { handle });
    } else if (this.#accepted.length) {
      const job_id = this.pick(this.#accepted.slice(-4));
      this.#stopped.add(job_id);
      this.witness.checkOverMeansGone(await this.#ask("manage_gpu_job", { action: "stop", job_id, grace_sec: 1 }));
    }
  }

  /** The latest jobs, once all of them are over and home. */
  async #finishedJobs(): Promise<Any[]> {
    let jobs: Any[] = [];
    const unfinished = () => jobs.filter(({ outputs }) => !outputs || outputs === "pending");
    await until("every job is done", async () => {
      jobs = (await this.world.json(["jobs", "--limit", "150"])).jobs;
      for (const job of jobs) this.witness.checkOverMeansGone(job);
      if (unfinished().length) await pause(500);
      return unfinished().length === 0;
    }, 120_000).catch((error) =>
      // Later rounds would prove little while work is stuck.
      assert.fail(`${error.message}: ${JSON.stringify(unfinished())}\nkeeper.log: ${this.#keepersLog().slice(-3000)}`)
    );
    return jobs;
  }

  #hasFollowed({ attempt_id }: Any): boolean {
    return this.world.hosts.some(({ state }) =>
      list(join(state, "runs")).some((id) =>
        id.startsWith(attempt_id) && read(join(state, "runs", id, "spec.json")).includes('"follows"')
      )
    );
  }

  async #checkPromises(): Promise<void> {
    const { runsAtRestart, killedPids } = this.faults;
    const history = { stoppedJobs: this.#stopped, runsAtRestart, killedPids };
    for (const { job_id } of await this.#finishedJobs()) {
      if (this.#checked.has(job_id)) continue;
      const job = await this.#ask("manage_gpu_job", { job_id });
      // An immutable folder looks like one bad entry and not like a read-only disk, so the job asks for a fetch.
      if (job.warnings?.some((warning: string) => warning.includes("(operation not permitted)"))) {
        this.#count("fetches that a job's warning asked for");
        await this.#check(job, () => this.world.json(["fetch", job_id]));
      }
      const before = job.after && await this.#ask("manage_gpu_job", { job_id: job.after[0] });
      if (job.warnings?.some((warning: string) => warning.startsWith("This attempt is restart"))) {
        this.#count("restarted jobs");
      }
      if (this.#hasFollowed(job)) this.#count("runs that followed another");
      if (job.share_vram_gb) this.#count("jobs with a share");
      if (before) this.#count("jobs that came after another");
      await this.#check(job, () => {
        if (before && job.runtime_sec !== null) assert.equal(before.job_lifecycle, "succeeded");
        if (job.error?.code === "DEPENDENCY_FAILED") assert.notEqual(before.job_lifecycle, "succeeded");
        this.#count(`jobs: ${this.witness.checkOutcome(job, history)}`);
        this.witness.checkFiles(job);
      });
      this.#checked.add(job_id).add(job.args[0]);
    }
    await this.#check("the scripts' evidence", () => {
      const unrecorded = [...this.witness.namesThatRan(), ...this.#accepted].filter((id) => !this.#checked.has(id));
      assert.deepEqual(unrecorded, [], "every run, and every accepted job, is on record");
    });
    await until("every GPU is free again", async () => {
      const { gpus } = await this.#ask("check_gpus", { samples: 1 });
      return gpus.filter((gpu: Any) => gpu.availability === "available").length === 2 * GPUS_A_HOST;
    });
    await this.#check("the project", () => {
      assert.deepEqual(list(this.world.path("results")).filter((name) => name.startsWith(".")), []);
      assert.deepEqual(list(this.world.project).filter((name) => ["model.pt", "out"].includes(name)), []);
    });
  }

  async round(faults: number): Promise<void> {
    const requests = [];
    for (let struck = 0; struck < faults;) {
      if (this.pick(range(3)) === 0) requests.push(this.#check("a request", () => this.#work()));
      await pause(this.pick([20, 60, 150, 300]));
      const fault = await this.faults.strike();
      if (fault) {
        this.#count(fault);
        struck++;
      }
      await this.faults.heal("some");
    }
    await this.faults.heal("all");
    await Promise.all(requests);
    await this.#checkPromises();
  }

  #keepersLog(): string {
    return read(join(this.world.env.GPU_BROKER_HOME, "keeper.log"));
  }

  async checkKeepersLog(): Promise<void> {
    const log = this.#keepersLog();
    await this.#check("keeper.log", () => assert.equal(/.*INTERNAL_ERROR.*(\n.*){0,8}/.exec(log)?.[0], undefined));
  }
}

export async function campaign(
  seed: number,
  faults: number,
  onRound: (done: number, findings: Findings) => void = () => {},
): Promise<Findings> {
  await using world = new World();
  const pick = seededPick(seed);
  const striker = await Faults.setUp(world, pick);
  const witness = new Witness(world);
  await world.approve({ nodes: ["a", "b"], cache_roots: [witness.folder], preload: seed % 2 ? ["json"] : [] });
  const running = new Campaign(world, pick, striker, witness);
  for (let done = 0; done < faults; done += FAULTS_A_ROUND) {
    await running.round(Math.min(FAULTS_A_ROUND, faults - done));
    onRound(Math.min(done + FAULTS_A_ROUND, faults), running.findings);
  }
  await running.checkKeepersLog();
  return running.findings;
}

if (import.meta.main) {
  const [seed = Date.now() % 1_000_000, faults = 2000] = Deno.args.map(Number);
  let shown = 0;
  const showNew = ({ brokenPromises }: Findings) => {
    for (const finding of brokenPromises.slice(shown)) console.error(`BROKEN: ${finding}`);
    shown = brokenPromises.length;
  };
  const findings = await campaign(seed, faults, (done, soFar) => {
    showNew(soFar);
    console.error(`seed ${seed}: ${shown} promises broken after ${done} faults`);
  });
  showNew(findings);
  console.table(Object.fromEntries(Object.entries(findings.tally).sort()));
  Deno.exit(shown ? 1 : 0);
}
