import { join, relative } from "node:path";
import { forEachLimited, Semaphore, TIMED_OUT, within } from "../base/async.ts";
import { keyOf } from "../base/hash.ts";
import { isWithin } from "../base/paths.ts";
import { formatBytes } from "../base/text.ts";
import { BrokerError, orError } from "../errors/error.ts";
import type { JobBrief, JobView } from "../jobs/report/view.ts";
import type { SweepView } from "../sweeps/view.ts";
import { viewStartedRuns } from "../tools/remote/files.ts";
import type { Connection } from "./connection.ts";
import { type Brought, download, type Wish } from "./download.ts";

/** Makes a server's answer true on this machine: a job's files are called home only once they are in the checkout. */

type Job = JobBrief & Partial<JobView>;

/** A download that is under way or has ended. */
interface Delivery {
  outcome: Promise<Brought | BrokerError>;
  progress?: { done: number; total: number };
}

const JOBS_AT_ONCE = 4;
const MAX_REMEMBERED = 20_000;

export class Deliveries {
  readonly #deliveries = new Map<string, Delivery>();
  readonly #slots = new Semaphore(JOBS_AT_ONCE);

  constructor(private readonly connection: Connection, private readonly root: string) {}

  /** One that has failed or found nothing is tried again by the next caller, after this one has been told. */
  async #outcomeOf(
    key: string,
    deadline: number,
    start: (delivery: Delivery) => Promise<Brought>,
  ): Promise<[Brought | BrokerError | null, Delivery]> {
    let delivery = this.#deliveries.get(key);
    if (!delivery) {
      delivery = {} as Delivery;
      delivery.outcome = orError(start(delivery));
      if (this.#deliveries.size >= MAX_REMEMBERED) this.#deliveries.clear();
      this.#deliveries.set(key, delivery);
    }
    const outcome = await within(delivery.outcome, deadline);
    if (outcome instanceof BrokerError || (outcome !== TIMED_OUT && outcome.lost)) this.#deliveries.delete(key);
    return [outcome === TIMED_OUT ? null : outcome, delivery];
  }

  #download(wish: Wish): Promise<Brought> {
    return this.#slots.run(() => download(this.connection, this.root, wish));
  }

  /** For a person's `fetch`: waits for as long as it takes, and brings back what was deleted here. */
  async fetch(job: Job, onProgress?: (text: string) => void): Promise<void> {
    let shownAt = Date.now();
    const show = (done: number, total: number): void => {
      if (Date.now() - shownAt < 200) return;
      shownAt = Date.now();
      onProgress?.(`fetching ${formatBytes(done)} of ${formatBytes(total)}`);
    };
    markBrought(job, await this.#download({ jobId: job.job_id, again: true, onProgress: show }));
  }

  /** `fetch` for every run of a sweep. Returns them by id. */
  async fetchRuns(sweepId: string, onProgress?: (text: string) => void): Promise<Map<string, Brought>> {
    const [runs, brought] = [await this.#startedRuns(sweepId), new Map<string, Brought>()];
    await forEachLimited(runs, JOBS_AT_ONCE, async ({ job_id }) => {
      brought.set(job_id, await this.#download({ jobId: job_id, again: true }));
      onProgress?.(`fetched ${brought.size} of ${runs.length} runs`);
    });
    return brought;
  }

  async #startedRuns(sweep_id: string): Promise<{ job_id: string; attempt: number }[]> {
    type Runs = Awaited<ReturnType<typeof viewStartedRuns.run>>;
    return (await this.connection.send<Runs>(viewStartedRuns.name, { input: { sweep_id } })).runs;
  }

  /** Brings the files of a job that is over. If they are not here by the deadline, it marks them as pending, and gives false. */
  async bringJob(job: Job, deadline: number): Promise<boolean> {
    const hasRun = job.runtime_sec !== null || (job.attempt ?? 1) > 1;
    if (!job.outputs || job.outputs === "pending" || !hasRun) return true;
    const { job_id: jobId, attempt = 1 } = job;
    const [outcome, { progress }] = await this.#outcomeOf(
      `${jobId} ${attempt}`,
      deadline,
      (delivery) =>
        this.#download({ jobId, attempt, onProgress: (done, total) => delivery.progress = { done, total } }),
    );
    if (outcome === null) Object.assign(job, { outputs: "pending", outputs_progress: progress });
    else if (outcome instanceof BrokerError) Object.assign(job, { outputs: "pending", outputs_error: outcome.body });
    else markBrought(job, outcome);
    return outcome !== null && !(outcome instanceof BrokerError);
  }

  /** The same for all the runs of a sweep that has ended. Until they are here, it counts as active. */
  async bringSweep(sweep: SweepView, deadline: number): Promise<boolean> {
    if (sweep.state === "active") return true;
    const runs = await this.#startedRuns(sweep.sweep_id);
    const [outcome, { progress }] = await this.#outcomeOf(keyOf([sweep.sweep_id, runs]), deadline, async (delivery) => {
      const all: Brought = { conflicts: [], warnings: [] };
      const progress = delivery.progress = { done: 0, total: runs.length };
      await forEachLimited(runs, JOBS_AT_ONCE, async ({ job_id: jobId, attempt }) => {
        const { conflicts, warnings, lost } = await this.#download({ jobId, attempt });
        all.warnings.push(
          ...lost ? [lost.message] : [],
          ...warnings,
          ...conflicts.map(({ path, kept_as }) => `${path} was kept. The run's version is ${kept_as}.`),
        );
        progress.done++;
      });
      return all;
    });
    if (outcome && !(outcome instanceof BrokerError)) {
      addWarnings(sweep, outcome.warnings.slice(0, 2));
      return true;
    }
    const why = outcome ? `${outcome.code}: ${outcome.message}` : `${progress?.done} of ${progress?.total} runs`;
    Object.assign(sweep, { state: "active", waiting_for: `its files to come from the server (${why})` });
    return false;
  }
}

export function addWarnings(result: { warnings?: string[] }, warnings: string[]): void {
  if (warnings.length) result.warnings = [...result.warnings ?? [], ...warnings];
}

export function markBrought(job: Job, { conflicts, warnings, lost }: Brought): void {
  addWarnings(job, warnings);
  if (lost) Object.assign(job, { outputs: "lost", outputs_error: lost });
  if (conflicts.length === 0) return;
  job.conflicts = [...job.conflicts ?? [], ...conflicts].slice(0, 10);
  if (job.outputs === "home") job.outputs = "conflict";
}

/** Names the job's log and output folder in the checkout, in place of the server's folder. */
export function moveToCheckout(job: Job, serverRoot: string, root: string): void {
  const moved = (path: string): string => isWithin(path, serverRoot) ? join(root, relative(serverRoot, path)) : path;
  if (job.output_dir) job.output_dir = moved(job.output_dir);
  if (job.output) job.output = { path: moved(job.output.path) };
}
