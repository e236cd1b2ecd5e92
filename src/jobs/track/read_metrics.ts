import { basename, dirname } from "node:path";
import { shorten } from "../../base/text.ts";
import { toBrokerError } from "../../errors/error.ts";
import type { MetricFile, MetricFiles } from "../../nodes/channel/replies/files.ts";
import type { Node } from "../../nodes/node.ts";
import type { RunState } from "../../nodes/runners/run.ts";
import type { Db } from "../../store/db.ts";
import { type Attempt, placementOf } from "../attempt.ts";
import { eventReader } from "../metrics/read_events.ts";
import { readJsonLines } from "../metrics/read_json_lines.ts";
import { guessFromLog } from "../metrics/read_log.ts";
import { patternReader } from "../metrics/read_patterns.ts";
import { readTable } from "../metrics/read_table.ts";
import type { Reader } from "../metrics/reader.ts";
import { emptySource, readSource, type Source, type SourceKind } from "../metrics/source.ts";
import { loadSources } from "../metrics/store.ts";
import { hasValues, type Metrics, summarize } from "../metrics/summary.ts";
import type { JobRequest } from "../request.ts";

export interface MetricsUpdate {
  metrics: Metrics;
  /** The sources that have changed. */
  sources: Map<string, Source>;
  /** There is more to read. */
  isBehind: boolean;
  /** The job is over, and made no files of its own. */
  isFolderEmpty: boolean;
}

type Seen = Extract<RunState, { state: "alive" | "over" }>;

/** A long backlog is read in turns, so that it does not hold up the node's other jobs. */
const TURN_MS = 1000;
const SEARCH_EVERY_MS = 2500;
/** For a run that its next value may stop. */
const SEARCH_EAGERLY_MS = 900;
/** When this process may next have a run's folder searched. */
const nextSearchAt = new Map<string, number>();

function isSearchDue(state: Seen, { ranking }: JobRequest): boolean {
  const now = Date.now();
  const everyMs = ranking?.firstRung ? SEARCH_EAGERLY_MS : SEARCH_EVERY_MS;
  for (const [id, at] of nextSearchAt) if (now > at) nextSearchAt.delete(id);
  if (state.state === "over") return true;
  if (state.age_sec * 1000 < everyMs || nextSearchAt.has(state.id)) return false;
  nextSearchAt.set(state.id, now + everyMs);
  return true;
}

async function search(node: Node, state: Seen): Promise<MetricFiles> {
  const isOver = state.state === "over";
  const args = { id: state.id, is_over: isOver, is_last_use: isOver && !state.outcome.successor };
  return (isOver && node.ends.get(state.id)?.metric_files) || await node.link.request("find_metric_files", args);
}

function readerFor(name: string, { metricPatterns }: JobRequest): [SourceKind, Reader] {
  if (name === "metrics") return ["reported", readJsonLines];
  if (name === "log") {
    return metricPatterns?.length ? ["patterns", patternReader(metricPatterns)] : ["guessed", guessFromLog];
  }
  return name.endsWith(".csv") ? ["table", readTable] : ["events", eventReader(basename(dirname(name)))];
}

/** A host that does not answer is asked again. Any other failure must not keep the job from ending. */
function asDamage(cause: unknown): string {
  const error = toBrokerError(cause);
  if (error.code !== "HOST_ERROR" && error.code !== "DISK_FULL") throw error;
  return shorten(error.message, 150);
}

/** Reads what the run's metrics file, log and libraries' files have gained. Null if nothing has. */
export async function readMetrics(
  db: Db,
  node: Node,
  attempt: Attempt,
  state: RunState,
): Promise<MetricsUpdate | null> {
  if (state.state !== "alive" && state.state !== "over") return null;
  const { request, metrics, number } = attempt;
  const isOver = state.state === "over";
  const seen = state.metrics_size + state.log_size ? `${state.metrics_stamp} ${state.log_size}` : undefined;
  const searches = placementOf(attempt)?.folder !== undefined && state.started !== null && isSearchDue(state, request);
  if (!searches && !isOver && seen === metrics.seen) return null;
  let searchFault: string | undefined;
  const [found, attempts] = await Promise.all([
    searches ? search(node, state).catch((error) => void (searchFault = asDamage(error))) : undefined,
    loadSources(db, attempt.jobId, number),
  ]);
  const [current, changed] = [attempts.at(-1)!, new Map<string, Source>()];
  const files: MetricFile[] = [
    { name: "metrics", size: state.metrics_size, stamp: state.metrics_stamp, written_at: 0 },
    ...found?.files ?? [],
    { name: "log", size: state.log_size, stamp: `${state.log_size}`, written_at: 0 },
  ];
  const deadline = Date.now() + TURN_MS;
  let isBehind = false;
  for (const file of files.filter(({ name, size }) => size > 0 || current.has(name))) {
    const [kind, reader] = readerFor(file.name, request);
    if (kind === "guessed" && hasValues(current.values())) continue;
    const known = current.get(file.name) ?? emptySource(kind);
    const read = async (offset: number, length: number): Promise<Uint8Array> =>
      (await node.runner.readFile(state.id, file.name, { offset, length })).bytes;
    const result = await readSource(known, file, { reader, read, isOver, deadline, wanted: request.ranking?.metric })
      .catch((error) => ({ source: { ...known, damage: asDamage(error) }, isBehind: false }));
    isBehind ||= result.isBehind;
    if (result.source === known) continue;
    current.set(file.name, result.source);
    changed.set(file.name, result.source);
  }
  if (changed.size === 0 && !isOver) return null;
  const summary = summarize(attempts, request.ranking, request.restart?.count);
  const warnings = [
    ...summary.warnings ?? [],
    ...(searchFault ? [`The job's folder could not be searched for metrics: ${searchFault}`] : []),
    ...(isOver && request.metricPatterns?.length && !current.get("log")?.curves.length
      ? ["No line of the log matches metric_patterns."]
      : []),
  ];
  return {
    metrics: { ...summary, warnings, seen: isBehind ? "behind" : seen },
    sources: changed,
    isBehind,
    isFolderEmpty: found?.is_empty ?? false,
  };
}
