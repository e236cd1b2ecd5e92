import { dirname, join } from "node:path";
import { entriesOf, isWithin, realPath, removeIfExists, statOf } from "../../base/paths.ts";
import { quote } from "../../base/text.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import type { Changes, LeftOut, RemoteFile, SyncedEntry } from "../../nodes/channel/replies/files.ts";
import type { EndReport } from "../../nodes/end_reports.ts";
import { contentOf, rootOf } from "./local_files.ts";
import { exclusively } from "./lock.ts";
import { JOB_FOLDER, type SyncPair } from "./pair.ts";
import { type Pass, suspectsOf } from "./suspects.ts";
import { isEntry, partialFolder, takeAll, type Taken } from "./take.ts";

export interface FetchOptions {
  /** Paths to look at. Default: all the roots. */
  only?: string[];
  /** The job on whose behalf this runs. Times are the host's. */
  job?: { runId: string; outputDir: string; startedAt: number; endedAt: number | null };
  /** Also brings back the job's files that were deleted here. */
  again?: boolean;
  /** Globs that stay on the host. */
  exclude?: string[];
  /** The output folders of jobs that have gone on elsewhere, so that what the host has of them is outdated. */
  outdated?: string[];
}

export interface Conflict {
  path: string;
  kept_as: string;
}

/** Of other jobs' files it says nothing. */
export interface FetchResult {
  conflicts: Conflict[];
  /** Files that the job may have written, and that could not be taken yet. */
  unsettled: number;
  /** What keeps some files away, until there is room for instance. */
  failures: BrokerError[];
  leftOut: LeftOut[];
  /** The size of the files in the job's output folder that `exclude` keeps on the host. */
  excludedBytes: number;
}

/** While other jobs run, a file counts as finished once it has been left alone this long. */
const QUIET_SEC = 2;
/** File times come from a coarser clock than a run's. */
const CLOCK_SLACK_SEC = 0.02;

type Verdict = "take" | "wait" | "leave";

function judge(file: RemoteFile, changes: Changes, job: FetchOptions["job"]): Verdict {
  const isIn = (folder: string | null): boolean => folder !== null && isWithin(join(changes.folder, file.path), folder);
  const isOwn = job !== undefined && isWithin(file.path, job.outputDir);
  if (changes.active_output_dirs.length === 0 || (isOwn && job.endedAt !== null && !file.open)) return "take";
  // Whoever is still writing it brings it home.
  if (file.open || (job && !isOwn && changes.active_output_dirs.some(isIn))) return "leave";
  if (changes.now - file.changed_at >= QUIET_SEC) return "take";
  return job?.endedAt && file.changed_at > job.endedAt ? "leave" : "wait";
}

/** For each running job, the kinds of its files that had only just changed at the last fetch. */
const restlessKinds = new Map<string, Set<string>>();

/** `step-10.pt` and `step-20.pt` are of one kind. */
function kindOf({ path }: RemoteFile): string {
  return path.replace(/\d+/g, "0");
}

/**
 * A checkpoint that is saved every second is never left alone. So a job's closed file is taken as it is if a human asks
 * for it, or if it would have to wait a second time.
 */
function waitedEnough(waiting: RemoteFile[], { job, again }: FetchOptions): RemoteFile[] {
  if (!job) return [];
  const own = waiting.filter(({ path }) => isWithin(path, job.outputDir));
  const before = restlessKinds.get(job.runId);
  if (own.length) restlessKinds.set(job.runId, new Set(own.map(kindOf)));
  else restlessKinds.delete(job.runId);
  return own.filter((file) => again || before?.has(kindOf(file)));
}

async function tidy(pair: SyncPair): Promise<void> {
  for (const root of pair.roots) {
    const folder = partialFolder(pair, root);
    if (!statOf(folder)) continue;
    removeIfExists(folder);
    await Deno.remove(dirname(folder)).catch(() => {}); // Unless another host's transfer is using it.
  }
}

/** Deletes here what the job deleted there, unless it has been changed here since. */
async function passOnDeletions(pair: SyncPair, deleted: SyncedEntry[], outputDir: string): Promise<void> {
  const own = deleted.filter(({ path }) => rootOf(path, [outputDir]));
  const top = join(pair.project, outputDir);
  const deleteCopy = async (entry: SyncedEntry): Promise<void> => {
    let path = join(pair.project, entry.path);
    if (!isWithin(realPath(dirname(path)), realPath(top)) || await contentOf(path, entry) !== entry.hash) return;
    do Deno.removeSync(path); while ((path = dirname(path)) !== top && entriesOf(path).length === 0);
  };
  // A file that the user has protected here stays.
  for (const entry of own) await orError(deleteCopy(entry));
  const entries = own.map(({ path }) => ({ path, stamp: null }));
  // On a full host they are just listed again next time.
  if (own.length) await orError(pair.node.link.request("note_synced", { workspace: pair.workspace, entries }));
}

/** Whether an entry is in the job's folder, or changed while the job ran. */
function mayBeJobs(job: FetchOptions["job"], { path, changed_at = 0 }: { path: string; changed_at?: number }): boolean {
  if (!job || isWithin(path, job.outputDir)) return true;
  return changed_at >= job.startedAt - CLOCK_SLACK_SEC && changed_at <= (job.endedAt ?? Infinity) + CLOCK_SLACK_SEC;
}

/** Whether the job answers for an entry: it is in the job's folder, or is shared and changed while the job ran. */
function concerns(job: FetchOptions["job"], entry: { path: string; changed_at: number }): boolean {
  if (!job || isWithin(entry.path, job.outputDir)) return true;
  return !JOB_FOLDER.test(entry.path) && mayBeJobs(job, entry);
}

/** A job's routine fetch looks at the job's folder and at what was touched. Any other looks at all that it is asked for. */
async function beginPass(
  pair: SyncPair,
  { only, job, again, exclude }: FetchOptions,
): Promise<Omit<Pass, "isComplete">> {
  if (only || !job || again) return { paths: only ?? pair.roots, finish: () => {} };
  const suspects = await suspectsOf(pair, "fetch", pair.roots, JSON.stringify(exclude));
  await suspects.askHost(pair);
  suspects.add([job.outputDir]);
  return suspects.begin();
}

interface Listing {
  changes: Changes;
  finish: Pass["finish"];
  /** Set if the changes came with the report of the job's end. */
  report?: EndReport;
}

/** The host's own list is used unless another fetch has changed its record since. */
async function listChanges(pair: SyncPair, options: FetchOptions, lastFetchEndedAt: number): Promise<Listing> {
  const { only, job, again, exclude = [] } = options;
  const report = job && pair.node.ends.get(job.runId);
  const reported = job && pair.node.ends.take(job.runId, "changes");
  if (reported && !again && lastFetchEndedAt < report!.askedAt) return { changes: reported, finish: () => {}, report };
  const { paths, finish } = await beginPass(pair, options);
  const changes = await pair.node.link.request("list_changes", {
    workspace: pair.workspace,
    paths,
    roots: only ?? pair.roots,
    run: job?.runId ?? null,
    exclude,
    again_since: again && job ? job.startedAt - CLOCK_SLACK_SEC : null,
  });
  return { changes, finish };
}

function resultOf(
  changes: Changes,
  results: Map<RemoteFile, Taken>,
  job: FetchOptions["job"],
): FetchResult {
  const entries = [...changes.conflicts, ...[...results.values()].filter(isEntry)];
  const latest = new Map(entries.map((entry) => [entry.path, entry]));
  const conflicts = [...latest.values()].filter((entry) => entry.kept_as && mayBeJobs(job, entry));
  const jobs = [...results].filter(([file]) => concerns(job, file));
  const tooLong = jobs.filter(([, taken]) => taken === "name too long");
  return {
    conflicts: conflicts.map(({ path, kept_as }) => ({ path: path.toWellFormed(), kept_as: kept_as! })),
    excludedBytes: changes.excluded_bytes,
    unsettled: jobs.filter(([, taken]) => taken === "changed").length,
    failures: jobs.flatMap(([, taken]) => taken instanceof BrokerError ? taken : []),
    leftOut: [
      ...changes.skipped.filter((entry) => concerns(job, entry)),
      ...tooLong.map(([{ path }]) => ({ path, reason: "name too long for this machine" })),
    ],
  };
}

/**
 * Brings home what has changed in the host's write roots. Outside the job's own folder it deletes and overwrites nothing.
 * Without a job to answer for them, the first of the failures is thrown.
 */
export function fetchOutputs(pair: SyncPair, options: FetchOptions = {}): Promise<FetchResult> {
  const { only, job } = options;
  const outdated = options.outdated?.filter((folder) => folder !== job?.outputDir) ?? [];
  return exclusively(pair, async (lastEndedAt) => {
    const { changes, finish, report } = await listChanges(pair, options, lastEndedAt);
    const stray = changes.files.find(({ path }) => !rootOf(path, pair.roots));
    const files = changes.files.filter((file) =>
      rootOf(file.path, pair.roots) && !rootOf(file.path, outdated) &&
      (file.synced?.stamp !== file.stamp || mayBeJobs(job, file))
    );
    const { take = [], wait = [] } = Object.groupBy(files, (file) => judge(file, changes, job));
    const overdue = waitedEnough(wait, options);
    const results = await takeAll(pair, [...take, ...overdue], { folder: changes.folder, job, report });
    const result = resultOf(changes, results, job);
    if (job && !result.unsettled && !result.failures.length) {
      await passOnDeletions(pair, changes.deleted, job.outputDir);
    }
    if (!only) await tidy(pair);
    if (stray) {
      const message = `${pair.node.id} listed ${
        quote(String(stray.path))
      }, which is outside the write roots. It was not fetched.`;
      throw new BrokerError("HOST_ERROR", message, { hint: "Do not trust this host until you know why." });
    }
    const remaining = [...files.filter((file) => !isEntry(results.get(file) ?? "changed")), ...changes.skipped];
    finish(remaining.map(({ path }) => path));
    if (!job && result.failures.length) throw result.failures[0];
    return { ...result, unsettled: result.unsettled + wait.length - overdue.length };
  });
}
