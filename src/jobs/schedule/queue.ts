import { TIMED_OUT, within } from "../../base/async.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import { SurveyCache } from "../../nodes/gpus/survey_cache.ts";
import type { Policy } from "../../policy/parse.ts";
import { hasVariable, nameIn, policyVariables } from "../../policy/variables.ts";
import type { Db } from "../../store/db.ts";
import type { Attempt } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { isRepeat } from "../request.ts";
import {
  advance,
  compareInLine,
  firstRunsInLine,
  MAX_SINGLE_JOBS,
  nextInLane,
  nextRunInLine,
  type PlaceInLine,
  type RecentUse,
  recentUse,
  singleJobsInLine,
} from "../store.ts";
import { isWantOfGpus, recordBlocked, tryToStart, waitingText } from "./dispatch.ts";
import { FullDemands } from "./full_demands.ts";
import type { DispatchOptions } from "./offers.ts";

/** A start that takes longer, because of an upload, goes on beside the rest of the pass. */
const START_PATIENCE_MS = 1500;
const SURVEY_LIFE_MS = 2000;
const TRIES_IN_A_FULL_LANE = 5;
/** With no more sweeps and lanes than this, each is tried, so that all show current reasons. */
const SHORT_LINE = 8;

export interface QueuePass {
  /** The variables for want of which jobs were passed over. */
  lacking: string[];
  /** The sweeps with a run that may still be taken by a node that has yet to answer. */
  undecidedSweeps: string[];
}

/** With "goOn", the next of the attempt's sweep or lane is worth trying. With "full", no GPU is free for that either. */
type TurnResult = "goOn" | "full" | "blocked" | "undecided";

/** A place in one pass over the queue. */
interface Turn {
  attempt: Attempt;
  /** A sweep's repeated runs have the position of its first waiting run, ahead of that run. */
  position: number;
  /** That first waiting run, if `attempt` is a repeated one. */
  aheadOf?: Attempt;
}

/** Runs that were restarted or moved off a node go first. */
function turnAmong(repeat: Attempt | undefined, other: Attempt | undefined): Turn[] {
  const attempt = repeat ?? other;
  return attempt ? [{ attempt, position: (other ?? attempt).position, aheadOf: repeat && other }] : [];
}

/** A sweep's turn after `last`. Its runs differ only in their arguments, so while one cannot start, the next is not tried. */
async function sweepTurnAfter(db: Db, last: Attempt): Promise<Turn[]> {
  const isPastRepeats = !isRepeat(last.request);
  const cursor = { policyPath: last.policyPath, sweepId: last.sweepId!, afterSeq: last.seq };
  const repeat = isPastRepeats ? undefined : await nextRunInLine(db, { ...cursor, isRepeat: true });
  return turnAmong(
    repeat,
    await nextRunInLine(db, { ...cursor, isRepeat: false, afterSeq: isPastRepeats ? last.seq : 0 }),
  );
}

function sortLine(line: Turn[], use: RecentUse): void {
  const placeOf = ({ attempt: { owner, seq }, position }: Turn): PlaceInLine => ({ owner, seq, position });
  line.sort((a, b) => compareInLine(use, placeOf(a), placeOf(b)));
}

function turnOf(attempt: Attempt): Turn {
  return { attempt, position: attempt.position };
}

/** The single jobs that one pass tries, each of them once. */
class SingleJobs {
  readonly #seen = new Set<string>();
  readonly #triedInFullLanes = new Map<string, number>();

  constructor(private readonly db: Db) {}

  async first(policyPath: string): Promise<Turn[]> {
    const jobs = await singleJobsInLine(this.db, policyPath);
    for (const { id } of jobs) this.#seen.add(id);
    return jobs.map(turnOf);
  }

  /** Behind a job that found no free GPU only a few more are tried, so that a short line shows current reasons. */
  async behind(attempt: Attempt, { isFull }: { isFull: boolean }): Promise<Turn[]> {
    const tried = (this.#triedInFullLanes.get(attempt.id) ?? 0) + Number(isFull);
    if (tried >= TRIES_IN_A_FULL_LANE || this.#seen.size >= MAX_SINGLE_JOBS) return [];
    const next = await nextInLane(this.db, attempt);
    if (!next) return [];
    this.#triedInFullLanes.set(next.id, tried);
    if (this.#seen.has(next.id)) return [];
    this.#seen.add(next.id);
    return [turnOf(next)];
  }
}

async function firstTurns(db: Db, policyPath: string, singles: SingleJobs): Promise<Turn[]> {
  const line = await singles.first(policyPath);
  for (const runs of Map.groupBy(await firstRunsInLine(db, policyPath), ({ sweepId }) => sweepId).values()) {
    line.push(
      ...turnAmong(runs.find(({ request }) => isRepeat(request)), runs.find(({ request }) => !isRepeat(request))),
    );
  }
  return line;
}

/** The submitter's variables that the job must be given, and that this process lacks or has another value of. */
export function lackingVariables({ settings }: Policy, { request }: Attempt): string[] {
  const { present, absent } = policyVariables(settings);
  const isForwarded = (mark: string): boolean => [...present, ...absent].includes(nameIn(mark));
  return (request.variableMarks ?? request.forwarded).filter((mark) => isForwarded(mark) && !hasVariable(mark));
}

/** Tries the attempt in its turn. */
async function takeTurn(
  context: JobContext,
  policy: Policy,
  { attempt, position, aheadOf }: Turn,
  options: DispatchOptions,
  fullDemands: FullDemands,
): Promise<TurnResult> {
  const blocked = await tryToStart(context, policy, { ...attempt, position }, options);
  if (!blocked) return "goOn";
  const recorded = await recordBlocked(context, attempt, blocked);
  if (recorded.phase.stage !== "waiting" || blocked.isAlone) return "goOn";
  if (aheadOf) {
    // That run holds the sweep's place in line, and is not tried in this pass.
    const { waitingFor, wants } = recorded.phase;
    await advance(context.db, aheadOf, { kind: "wait", waitingFor, wants });
  }
  if (blocked.isUndecided) return "undecided";
  if (!isWantOfGpus(blocked.error) || blocked.parks) return "blocked";
  fullDemands.add(attempt, blocked.wants);
  return "full";
}

/** One pass over the checkout's queue, in order. */
export async function advanceQueue(context: JobContext, policyPath: string): Promise<QueuePass> {
  const { db } = context;
  const singles = new SingleJobs(db);
  const line = await firstTurns(db, policyPath, singles);
  let use = await recentUse(db);
  sortLine(line, use);
  const goOnBehind = async (attempt: Attempt, result: TurnResult): Promise<void> => {
    const isFull = result === "full" || result === "undecided";
    if (!attempt.sweepId) line.push(...await singles.behind(attempt, { isFull }));
    else if (result === "goOn") line.push(...await sweepTurnAfter(db, attempt));
    // A start has added to its owner's GPU time.
    if (result === "goOn") use = await recentUse(db);
    sortLine(line, use);
  };
  const isLong = line.length > SHORT_LINE;
  const fullDemands = new FullDemands();
  const lacking = new Set<string>();
  const undecidedSweeps: string[] = [];
  const promised = new Map<number, string[]>();
  const starts: Promise<unknown>[] = [];
  let surveys: SurveyCache | undefined;
  while (line.length) {
    const turn = line.shift()!;
    const { attempt } = turn;
    if (isLong && fullDemands.covers(attempt)) continue;
    const policy = await orError(context.policy.forNewWork());
    if (policy instanceof BrokerError) {
      await advance(db, attempt, { kind: "wait", waitingFor: waitingText(policy) });
      await goOnBehind(attempt, "full");
      continue;
    }
    const lacks = lackingVariables(policy, attempt);
    if (lacks.length) {
      for (const mark of lacks) lacking.add(mark);
      const names = lacks.map(nameIn).join(", ");
      const waitingFor =
        `a broker that has ${names} as the job's submitter did: run any gpubroker command where that is set`;
      await advance(db, attempt, { kind: "wait", waitingFor });
      if (turn.aheadOf) line.unshift(turnOf(turn.aheadOf));
      await goOnBehind(attempt, "full");
      continue;
    }
    if (!surveys || performance.now() - surveys.since > SURVEY_LIFE_MS) surveys = new SurveyCache(policy.settings);
    // A sweep's runs prepare their hosts and folders side by side, once each has chosen its GPUs. With other owners in
    // line they go one by one, because each start changes whose turn it is.
    const chosen = Promise.withResolvers<TurnResult>();
    const isOnlyOwner = line.every((other) => other.attempt.owner === attempt.owner);
    const onChosen = attempt.sweepId && isOnlyOwner ? (): void => chosen.resolve("goOn") : undefined;
    const trying = takeTurn(context, policy, turn, { surveys, promised, onChosen }, fullDemands).catch(
      (error): TurnResult => {
        context.report(`start ${attempt.jobId}`, error);
        return "blocked";
      },
    );
    const result = await within(Promise.race([trying, chosen.promise]), Date.now() + START_PATIENCE_MS);
    if (attempt.sweepId && (result === TIMED_OUT || result === "undecided")) undecidedSweeps.push(attempt.sweepId);
    if (result !== TIMED_OUT) starts.push(trying);
    await goOnBehind(attempt, result === TIMED_OUT ? "blocked" : result);
  }
  await within(Promise.all(starts), Date.now() + START_PATIENCE_MS);
  return { lacking: [...lacking], undecidedSweeps };
}
