import { fromUtf8, wholeCharacters } from "../../base/text.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import { type Attempt, buildOf, isDone, placementOf } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { attemptsOf } from "../store.ts";
import { withProjectPaths } from "../track/failure.ts";
import { attemptWithLog, logSource } from "./log.ts";

/** How far a follower has got. Each attempt has a log of its own. */
export interface LogCursor {
  /** The number of the attempt whose log `offset` is in. Default: the latest that has a log. */
  attempt?: number;
  offset: number;
  /** Given if the output of the environment's build is wanted too. */
  build_offset?: number;
  /** The follower has been told that this attempt has started. */
  is_announced?: boolean;
}

export type LogPiece =
  | { kind: "log" | "build"; text: string }
  | { kind: "started" }
  | { kind: "ended"; attempt: number; code?: string };

export interface LogStep {
  pieces: LogPiece[];
  cursor: LogCursor;
  /** The log has more than one step takes. */
  hasMore: boolean;
  /** The job is over and all has been given. */
  isOver: boolean;
}

const READ_BYTES = 256 * 1024;
const STEP_BYTES = 4 * READ_BYTES;

async function readOn(
  context: JobContext,
  attempt: Attempt,
  from: number,
): Promise<{ pieces: LogPiece[]; offset: number; hasMore: boolean }> {
  let [offset, text, taken] = [from, "", 0];
  while (taken < STEP_BYTES) {
    const read = await orError(logSource(context, attempt)(offset, READ_BYTES));
    if (read instanceof BrokerError) break;
    const bytes = wholeCharacters(read.bytes);
    // The job has cut its log short, as `> /dev/stdout` does.
    if (read.size > 0 && read.size < offset) offset = 0;
    else if (bytes.length === 0) break;
    offset += bytes.length;
    taken += bytes.length;
    text += withProjectPaths(fromUtf8(bytes), placementOf(attempt)?.tree);
  }
  const pieces: LogPiece[] = text ? [{ kind: buildOf(attempt) ? "build" : "log", text }] : [];
  return { pieces, offset, hasMore: taken >= STEP_BYTES };
}

/** What the job's logs have gained since the cursor. `latest` is its latest attempt. */
export async function followLog(context: JobContext, latest: Attempt, from: LogCursor): Promise<LogStep> {
  const { phase } = latest;
  const cursor = { ...from, attempt: from.attempt ?? (await attemptWithLog(context.db, latest)).number };
  const step: LogStep = { pieces: [], cursor, hasMore: false, isOver: false };
  const take = async (attempt: Attempt, offset: number): Promise<number> => {
    const read = await readOn(context, attempt, offset);
    step.pieces.push(...read.pieces);
    step.hasMore ||= read.hasMore;
    return read.offset;
  };
  if (cursor.attempt < latest.number) {
    const ended = (await attemptsOf(context.db, latest.jobId)).find(({ number }) => number === cursor.attempt);
    const over = ended?.phase.stage === "over" ? ended.phase : null;
    if (over && over.outputs !== "lost") cursor.offset = await take(ended!, cursor.offset);
    if (step.hasMore) return step;
    step.pieces.push({ kind: "ended", attempt: cursor.attempt, code: over?.error?.code });
    [cursor.offset, cursor.is_announced] = [0, false];
  }
  // A restart that was taken back leaves the attempt before it, whose log has been shown.
  if (cursor.attempt > latest.number && phase.stage === "over") {
    [cursor.offset, cursor.is_announced] = [phase.logSize, true];
  }
  cursor.attempt = latest.number;
  const hasStarted = phase.stage !== "waiting" && phase.started !== null;
  if (hasStarted && !cursor.is_announced) {
    cursor.is_announced = true;
    step.pieces.push({ kind: "started" });
  }
  if (cursor.build_offset !== undefined && buildOf(latest)) {
    cursor.build_offset = await take(latest, cursor.build_offset);
  }
  if (hasStarted && !(phase.stage === "placed" && phase.unreachable)) cursor.offset = await take(latest, cursor.offset);
  const isStuck = phase.stage === "over" && phase.outputsError?.retryable === false;
  return { ...step, isOver: !step.hasMore && (isDone(latest) || isStuck) };
}
