import { join } from "node:path";
import { sleep } from "../base/async.ts";
import { Memo } from "../base/collections.ts";
import { randomToken } from "../base/ids.ts";
import { noteResult } from "../broker/notices.ts";
import { BrokerError } from "../errors/error.ts";
import type { JobView } from "../jobs/report/view.ts";
import { entryFiles } from "../jobs/submit/entry.ts";
import { POLICY_FILE } from "../policy/locate.ts";
import type { Db } from "../store/db.ts";
import type { SweepView } from "../sweeps/view.ts";
import { validate } from "../tools/call.ts";
import { describeProject } from "../tools/remote/describe_project.ts";
import type { AnyTool, CallContext } from "../tools/tool.ts";
import { Snapshots } from "../workspace/snapshot/take.ts";
import { checkAcceptsUploads } from "../workspace/snapshot/uploads.ts";
import { Connection } from "./connection.ts";
import { addWarnings, Deliveries, markBrought, moveToCheckout } from "./deliveries.ts";
import { checkIsCheckout, inputForServer, type LaunchInput, likelyEntry, retryWarnings } from "./launch_input.ts";
import { type Link, remoteFolder, serverAddress } from "./link.ts";
import { openLocalStore, pruneLocalStore } from "./local_store.ts";
import { leftOutWarnings, sendCode } from "./send_code.ts";
import { onlyOnServer } from "./wire.ts";

export type Description = Awaited<ReturnType<typeof describeProject.run>>;
export type RemoteCall = Pick<CallContext, "signal" | "conversation" | "isRepeated" | "onProgress">;

interface Input extends LaunchInput {
  action?: string;
  job_id?: string;
  wait_sec?: number;
  request_key?: string;
}

/** A result may itself be a job or a sweep, or hold some. */
type Result = Partial<JobView> & Partial<SweepView> & {
  job?: JobView;
  jobs?: JobView[];
  sweeps?: SweepView[];
  done?: boolean;
};

/** The tools whose results say that a job's files are home. */
const SHOW_ENDINGS = ["run_python_on_gpu", "run_sweep", "manage_gpu_job", "wait_for_jobs", "follow_job"];
/** Even a call that does not wait gives files this long to come. */
const FILES_GRACE_MS = 2000;

function sendsCode({ name }: AnyTool, { action }: Input): boolean {
  return name === "run_python_on_gpu" || name === "run_sweep" || (name === "manage_gpu_job" && action === "retry");
}

/** Says early, and in the user's terms, what the server would refuse an upload for. */
export function checkScopeToLaunch({ scope }: Description): void {
  if (scope !== "read") return;
  throw new BrokerError("POLICY_DENIED", 'A launch needs the scope "run", and this token has "read".', {
    hint: "Ask the server's administrator for a token that has it.",
  });
}

function jobsIn(result: Result): JobView[] {
  return [...result.job_lifecycle ? [result as JobView] : [], ...result.job ? [result.job] : [], ...result.jobs ?? []];
}

/** A broker on another machine, as one checkout uses it. Its calls take and give what `call` does. */
export class RemoteBroker {
  readonly server: string;
  readonly root: string;
  readonly #connection: Connection;
  readonly #deliveries: Deliveries;
  readonly #local = new Memo<{ db: Db; snapshots: Snapshots }>();
  #description: Description | undefined;
  #opened: Db | undefined;

  constructor({ server, root }: Link) {
    [this.server, this.root] = [serverAddress(server), root];
    this.#connection = new Connection(this.server);
    this.#deliveries = new Deliveries(this.#connection, root);
  }

  get hasAnswered(): boolean {
    return this.#connection.hasAnswered;
  }

  async describe(input: { retry_of?: string } = {}): Promise<Description> {
    return this.#description = await this.#connection.send<Description>(describeProject.name, { input });
  }

  #openLocal(): Promise<{ db: Db; snapshots: Snapshots }> {
    return this.#local.get("store", async () => {
      const db = this.#opened = await openLocalStore();
      return { db, snapshots: new Snapshots(db, remoteFolder()) };
    });
  }

  /** Sends the checkout's code, and gives the input as the server is to read it. */
  async #prepareLaunch(
    given: Input,
    { onProgress }: RemoteCall,
  ): Promise<{ input: Input; uploadId: string; warnings: string[] }> {
    const { root } = this;
    checkIsCheckout(root);
    const [about, { db, snapshots }] = await Promise.all([
      this.describe({ retry_of: given.job_id }),
      this.#openLocal(),
    ]);
    checkAcceptsUploads({ settings: about });
    checkScopeToLaunch(about);
    const warnings = about.origin ? retryWarnings(root, given.job_id!, about.origin) : [];
    const rules = { root, path: join(root, POLICY_FILE), hash: about.policy_hash, settings: about.settings };
    const input = inputForServer(rules, given);
    const snapshot = await snapshots.take(
      rules,
      entryFiles(rules, about.origin?.entry ?? await likelyEntry(rules, input)),
    );
    const sender = {
      connection: this.#connection,
      db,
      snapshots,
      rules,
      account: `${about.project} ${about.user}`,
      onProgress,
    };
    const uploadId = await sendCode(sender, snapshot);
    await pruneLocalStore(db);
    return { input, uploadId, warnings: [...warnings, ...leftOutWarnings(snapshot.manifest)] };
  }

  /** Brings the files of the caller's own work that the result shows as over. What is not here yet is not done. */
  async #bringFiles(tool: AnyTool, { wait_sec }: Input, result: Result, began: number): Promise<void> {
    const about = this.#description ?? await this.describe();
    const waitSec = Math.min(wait_sec ?? (tool.name === "wait_for_jobs" ? Infinity : 0), about.sync_timeout_sec);
    const deadline = Math.max(began + waitSec * 1000, Date.now() + FILES_GRACE_MS);
    const jobs = jobsIn(result).filter(({ owner }) => owner === about.user);
    const sweeps = [...result.state ? [result as SweepView] : [], ...result.sweeps ?? []].filter(({ owner }) =>
      owner === about.user
    );
    for (const job of jobs) moveToCheckout(job, about.root, this.root);
    const areHere = await Promise.all([
      ...jobs.map((job) => this.#deliveries.bringJob(job, deadline)),
      ...sweeps.map((sweep) => this.#deliveries.bringSweep(sweep, deadline)),
    ]);
    if (!areHere.includes(false)) return;
    if (result.done === undefined) {
      return addWarnings(result, ["Not all its files have come from the server. Wait for it with wait_for_jobs."]);
    }
    // A follower gives up on files that only a person can help, as it does on the server itself.
    if (result.job?.outputs_error?.retryable !== false) result.done = false;
    // A download that fails at once must not make a loop of calls spin.
    if (result.done === false) await sleep(Math.min(FILES_GRACE_MS, deadline - Date.now()));
  }

  /** After the server's own `fetch`, which has brought the files that far. */
  async #fetchFiles(result: Result, { onProgress }: RemoteCall): Promise<void> {
    const about = this.#description ?? await this.describe();
    const jobs = jobsIn(result);
    const sweepId = result.jobs && !("node_id" in result) ? jobs[0]?.sweep_id : undefined;
    const ofRuns = sweepId ? await this.#deliveries.fetchRuns(sweepId, onProgress) : undefined;
    for (const job of jobs) {
      moveToCheckout(job, about.root, this.root);
      if (!ofRuns) await this.#deliveries.fetch(job, onProgress);
      else if (ofRuns.has(job.job_id)) markBrought(job, ofRuns.get(job.job_id)!);
    }
  }

  async call<Output extends object>(tool: AnyTool, raw: unknown, context: RemoteCall = {}): Promise<Output> {
    if (tool.humanOnly || tool.localOnly) throw onlyOnServer(this.server);
    const began = Date.now();
    const given = validate(tool, raw) as Input;
    const launch = sendsCode(tool, given) ? await this.#prepareLaunch(given, context) : undefined;
    // With a key, a call whose answer was lost can be made again, and gives the same job.
    const key = "request_key" in tool.input.shape ? { request_key: given.request_key ?? randomToken(24) } : undefined;
    const result = await this.#connection.send<Result>(tool.name, {
      input: { ...launch?.input ?? given, ...key },
      upload_id: launch?.uploadId,
      is_repeated: context.isRepeated,
      mayRepeat: key !== undefined || !(launch || tool.name === "ask_model"),
      signal: context.signal,
      onProgress: context.onProgress,
    });
    addWarnings(result, launch?.warnings ?? []);
    if (tool.name === "fetch") await this.#fetchFiles(result, context);
    else if (SHOW_ENDINGS.includes(tool.name)) await this.#bringFiles(tool, given, result, began);
    if (context.conversation) {
      const conversation = { id: context.conversation, policyPath: this.root };
      // The call has been made, whether or not the hook will know of it.
      await this.#openLocal().then(({ db }) => noteResult(db, conversation, result, { startedWork: Boolean(launch) }))
        .catch(() => {});
    }
    return result as Output;
  }

  async close(): Promise<void> {
    await this.#opened?.close();
  }
}
