import { dirname, join } from "node:path";
import { statOf } from "../../base/paths.ts";
import { formatBytes } from "../../base/text.ts";
import { BrokerError, type ErrorBody, errorBody, orError, toBrokerError } from "../../errors/error.ts";
import type { Node } from "../../nodes/node.ts";
import { fetchOutputs, type FetchResult } from "../../workspace/sync/fetch.ts";
import { escapedName, rootOf, throughRealFolders } from "../../workspace/sync/local_files.ts";
import { checkRoom } from "../../workspace/sync/room.ts";
import { type Attempt, isDone, type Placement, placementOf } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { saveOwnFiles } from "../own_files.ts";
import { logsInPlace } from "../schedule/run_spec.ts";
import { advance, foldersLeftOn } from "../store.ts";
import { metricsFileOf } from "../submit/request.ts";
import type { FetchedOutputs } from "../transition.ts";
import { collectOwnFiles, leftOutText, MEND_AND_FETCH } from "./collect.ts";
import { copyRunFile } from "./copy_log.ts";
import { checkSameHost } from "./follow.ts";

const FIRST_FETCH_MS = 5000;
const WHILE_RUNNING_MS = 15_000;
const RETRY_MS = 3000;

export interface BringOptions {
  /** Also brings back the job's files that were deleted here. */
  again?: boolean;
  onProgress?(done: number, total: number): void;
}

/** Copies the log and the metrics file that the host has kept in the run's directory. */
async function copyLog(node: Node, attempt: Attempt): Promise<void> {
  const { phase, request: { log }, policyPath } = attempt;
  const { runId } = placementOf(attempt)!;
  const [path, metricsPath] = [log, metricsFileOf(log)].map((place) => join(dirname(policyPath), place));
  const needsSize = phase.stage !== "over" || isDone(attempt);
  const size = needsSize ? (await node.runner.readFile(runId, "log", { offset: 0, length: 0 })).size : phase.logSize;
  // The host may have pruned the run, and its lack of a log must not replace the copy here.
  if (isDone(attempt) && size === 0) return;
  checkRoom(path, { name: log, size }, size - (statOf(path)?.size ?? 0));
  await Promise.all([copyRunFile(node, runId, "log", path), copyRunFile(node, runId, "metrics", metricsPath)]);
}

/** From a host that has only a copy of the project: the log, and what has changed in the write roots. */
async function fetchFromWorkspace(
  context: JobContext,
  node: Node,
  attempt: Attempt,
  options: BringOptions & { emptyFolders: string[] },
): Promise<FetchResult> {
  const { phase, request } = attempt;
  const { workspace, roots, runId, folder } = placementOf(attempt)!;
  const project = dirname(attempt.policyPath);
  let reportedAt = Date.now();
  const onProgress = (done: number, total: number): void => {
    if (Date.now() - reportedAt < 500) return;
    reportedAt = Date.now();
    options.onProgress?.(done, total);
    advance(context.db, attempt, { kind: "fetch_progress", done, total }).catch(() => {});
  };
  const logCopy = logsInPlace(request.log, workspace) ? null : await orError(copyLog(node, attempt));
  const startedAt = (phase.stage !== "waiting" && phase.started?.started_at) || 0;
  const endedAt = phase.stage === "over" ? phase.endedAt : null;
  const job = { runId, outputDir: request.outputDir, startedAt, endedAt };
  const pair = { node, workspace: workspace!, project, roots, stateFolder: context.stateFolder, onProgress };
  const outdated = await foldersLeftOn(context.db, node.id);
  const result = await fetchOutputs(pair, { job, again: options.again, exclude: folder?.exclude, outdated });
  for (const empty of options.emptyFolders) {
    const inside = escapedName(`${request.outputDir}/${empty}x`);
    const root = rootOf(inside, roots);
    if (!root) continue;
    const folder = dirname(throughRealFolders(project, root, inside, node.id));
    const made = await orError(Deno.mkdir(join(project, folder), { recursive: true }));
    if (made) result.leftOut.push({ path: folder, reason: "an empty folder that cannot be made here" });
  }
  if (logCopy) result.failures.push(logCopy);
  return result;
}

function folderGone({ target, tree }: Placement): ErrorBody {
  return errorBody(
    "HOST_ERROR",
    `The job's working folder ${tree} was removed from ${target.id} before its files came home.`,
    {
      hint: "What had come home before is all that is left. Retry the job.",
    },
  );
}

/** Returns how the attempt's outputs stand now. Null while the job runs, or some of its files are not finished. */
async function bringOnce(context: JobContext, attempt: Attempt, options: BringOptions): Promise<FetchedOutputs | null> {
  const placement = placementOf(attempt)!;
  const node = context.fleet.node(placement.target);
  await checkSameHost(node, placement.hostState);
  const collection = await collectOwnFiles(context.db, node, attempt, options);
  const { conflicts, unsettled, excludedBytes, failures, leftOut } = placement.workspace
    ? await fetchFromWorkspace(context, node, attempt, { ...options, emptyFolders: collection?.emptyFolders ?? [] })
    : { conflicts: [], unsettled: 0, excludedBytes: 0, failures: [], leftOut: [] };
  const failure = failures[0] ?? collection?.failure;
  if (failure) throw failure;
  // A fetch that began while the job ran proves nothing about its last files.
  if (attempt.phase.stage !== "over" || unsettled) return null;
  if (collection?.finalFiles) await saveOwnFiles(context.db, attempt, collection.finalFiles, { isFinal: true });
  // The files are home even if a full host cannot note it. `clean` goes by the store.
  const marking = orError(node.runner.markFetched(placement.runId));
  // The caller who has been told of the end does not wait for this either.
  const unmarked = node.ends.get(placement.runId) ? null : await marking;
  if (unmarked && unmarked.code !== "DISK_FULL") throw unmarked;
  if (!collection && attempt.phase.outputs === "pending") {
    return { outputs: "lost", outputsError: folderGone(placement) };
  }
  // Without the run, the host cannot repeat what it said of the job's files.
  if (!collection && attempt.phase.outputs !== "pending") {
    const { outputs, conflicts, outputsError, outputWarnings } = attempt.phase;
    return { outputs, conflicts, outputsError, outputWarnings };
  }
  const workspace = `${placement.hostState}/workspaces/${placement.workspace}/files`;
  const until = node.target.kind === "rental" ? ", until the rental ends" : "";
  const left = `${leftOutText(leftOut)} It stays on ${node.id} in ${workspace}${until}. ${MEND_AND_FETCH}`;
  const excluded = `${formatBytes(excludedBytes)} of its output folder, which fetch_exclude names, stay on ${node.id}.`;
  return {
    outputs: conflicts.length ? "conflict" : "home",
    conflicts: conflicts.length ? conflicts.slice(0, 20) : undefined,
    outputWarnings: [
      ...collection?.warnings ?? [],
      ...(leftOut.length ? [left] : []),
      ...(excludedBytes ? [excluded] : []),
    ],
  };
}

/** Brings an attempt's own files, outputs and log home, and records how it went. */
export async function bringOutputsHome(
  context: JobContext,
  attempt: Attempt,
  options: BringOptions = {},
): Promise<Attempt> {
  const placement = placementOf(attempt);
  // On a shared host, only what a warning names can still be missing.
  const mayLackFiles = !isDone(attempt) ||
    (options.again && attempt.phase.stage === "over" && attempt.phase.outputWarnings?.length);
  if (!placement?.workspace && !(placement?.folder && mayLackFiles)) return attempt;
  try {
    const outputs = await bringOnce(context, attempt, options);
    if (!outputs) return attempt;
    return await advance(context.db, attempt, { kind: "fetched", outputs });
  } catch (cause) {
    const error = toBrokerError(cause);
    await advance(context.db, attempt, { kind: "fetch_failed", error: error.body });
    throw error;
  }
}

/** Fetches for attempts that are over, and from time to time for those that run, for as long as it is called. */
export function keepFetching(context: JobContext, attempts: Attempt[]): void {
  for (const attempt of attempts) {
    const { phase } = attempt;
    if (phase.stage === "waiting" || isDone(attempt) || !(phase.placement?.workspace || phase.placement?.folder)) {
      continue;
    }
    // A host's clock may be ahead, so only a start that is close to now counts as recent.
    const isYoung = !phase.started || Math.abs(Date.now() - phase.started.started_at * 1000) < FIRST_FETCH_MS;
    if (phase.stage === "placed" && isYoung) continue;
    const hints = context.fleet.node(phase.placement.target).hints.count;
    const reasons = [phase.stage, ...(phase.stage === "over" && phase.outputsError ? [`hint ${hints}`] : [])];
    context.tasks.offer(`fetch ${attempt.id}`, { everyMs: RETRY_MS, reasons }, async () => {
      const began = Date.now();
      const brought = await orError(bringOutputsHome(context, attempt));
      if (brought instanceof BrokerError) {
        context.report(`fetch ${attempt.id}`, brought);
        // A quota shows only once a download has used it up, so that is not done again at once.
        return Math.max(RETRY_MS, brought.code === "DISK_FULL" ? 10 * (Date.now() - began) : 0);
      }
      // Large checkpoints must not keep the link busy all night.
      return phase.stage === "over" ? 500 : Math.max(WHILE_RUNNING_MS, 4 * (Date.now() - began));
    });
  }
}
