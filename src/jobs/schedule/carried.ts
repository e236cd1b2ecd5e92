import { keyOf } from "../../base/hash.ts";
import type { OwnFiles } from "../../nodes/runners/run.ts";
import type { Place } from "../../policy/place.ts";
import type { Queries } from "../../store/db.ts";
import { type Attempt, type Placement, placementOf } from "../attempt.ts";
import { loadOwnFiles } from "../own_files.ts";
import { attemptsOf } from "../store.ts";

/** The files that an attempt starts with: those of its job's earlier attempts, and those of the jobs in its inputs. */

export interface Carried extends OwnFiles {
  jobId: string;
  /** The jobs whose files its last attempt started with. */
  inputJobIds: string[];
  outputDir: Place;
  /** The run for which a host may have kept files that fetch_exclude names. */
  keptBy: string | null;
  /** Some attempt of that job has started. */
  hasRun: boolean;
  /** That of the last attempt that started. */
  inputsKey?: string;
  /** The runs that were given up on a silent host, which may have written there since. */
  leftRuns: { runId: string; node: string }[];
}

async function carriedFrom(db: Queries, jobId: string, beforeNumber: number): Promise<Carried> {
  const attempts = (await attemptsOf(db, jobId)).filter(({ number }) => number < beforeNumber);
  const lastRun = attempts.find(({ phase }) => phase.stage === "over" && phase.started);
  return {
    jobId,
    inputJobIds: lastRun?.request.inputJobs?.map(({ jobId }) => jobId) ?? [],
    outputDir: attempts[0].request.outputDir,
    ...await loadOwnFiles(db, jobId),
    keptBy: (lastRun && placementOf(lastRun)?.folder?.owner) ?? null,
    hasRun: lastRun !== undefined,
    inputsKey: lastRun && placementOf(lastRun)?.inputsKey,
    leftRuns: attempts.flatMap(({ phase }) =>
      phase.stage === "over" && phase.stopReason === "host_silent"
        ? { runId: phase.placement!.runId, node: phase.placement!.target.id }
        : []
    ),
  };
}

export interface CarriedFiles {
  inputs: Carried[];
  earlier: Carried | null;
}

export async function carriedFiles(db: Queries, { jobId, number, request }: Attempt): Promise<CarriedFiles> {
  return {
    inputs: await Promise.all((request.inputJobs ?? []).map((input) => carriedFrom(db, input.jobId, Infinity))),
    earlier: number > 1 ? await carriedFrom(db, jobId, number) : null,
  };
}

function keyOfRuns(jobs: Carried[]): string {
  return keyOf(jobs.map(({ keptBy }) => keptBy), 16);
}

/** Whether one of the stage's own inputs, which are among `all`, has run again since the stage did. */
function isOutdated(stage: Carried, all: Carried[]): boolean {
  const own = stage.inputJobIds.flatMap((id) => all.find(({ jobId }) => jobId === id) ?? []);
  return stage.inputsKey !== undefined && own.length === stage.inputJobIds.length && keyOfRuns(own) !== stage.inputsKey;
}

/** What a placement keeps of the inputs, so that a restart can tell whether they are still the same. */
export function inputsRecord(
  { request }: Attempt,
  { inputs, earlier }: CarriedFiles,
): Pick<Placement, "inputsKey" | "hasNewerInputs" | "outdatedInput"> {
  if (inputs.length === 0) return {};
  const inputsKey = keyOfRuns(inputs);
  const differs = (earlier?.inputsKey ?? inputsKey) !== inputsKey;
  const outdatedInput = inputs.find((stage) => isOutdated(stage, inputs))?.jobId;
  return { inputsKey, outdatedInput, hasNewerInputs: (request.restart && differs) || undefined };
}
