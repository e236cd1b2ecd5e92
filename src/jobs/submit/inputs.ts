import { dirname, join } from "node:path";
import { isFullId } from "../../base/ids.ts";
import { entriesOf, isWithin, realPath, statOf } from "../../base/paths.ts";
import { quote } from "../../base/text.ts";
import { BrokerError, invalidArgument, policyDenied } from "../../errors/error.ts";
import type { Policy } from "../../policy/parse.ts";
import { isInside, isUnder, pathOf, type Place, toPlace } from "../../policy/place.ts";
import { tomlLine } from "../../policy/toml.ts";
import type { Db } from "../../store/db.ts";
import { type Attempt, isDone } from "../attempt.ts";
import type { InputJob, JobRequest } from "../request.ts";
import { findJob, jobsCalled, latestAttempt } from "../store.ts";

const MAX_WARNINGS = 2;

export function checkUnder(policy: Policy, key: "write_roots" | "output_roots", place: Place): void {
  const roots = policy.settings[key];
  const real = (at: Place): string => realPath(pathOf(at, policy.root));
  if (!roots.some((root) => isUnder(place, [root]) && isWithin(real(place), real(root)))) {
    const message = `${quote(place)} is outside ${key}: ${roots.join(", ")}.`;
    // The project's top folder can be no root.
    if (dirname(place) === ".") {
      throw new BrokerError("POLICY_DENIED", message, {
        hint: `Name a path in one of them, such as ${join(roots[0], place)}.`,
      });
    }
    throw policyDenied(message, tomlLine(key, [...roots, dirname(place)]));
  }
}

function resolvePath(policy: Policy, written: string): Place {
  const place = toPlace(written, policy.root);
  if (isInside(place) && !isUnder(place, policy.settings.write_roots)) {
    const hint = statOf(join(policy.root, place))
      ? "To pass on what a job wrote in its working folder, give that job's id. For data, a human adds it to data_roots."
      : "Give each input by itself: one job's id or name, or one path. Of a sweep, name one run. `gpubroker jobs` lists them.";
    throw new BrokerError("POLICY_DENIED", `The input ${quote(written)} is no job, and is outside write_roots.`, {
      hint,
    });
  }
  checkUnder(policy, "write_roots", place);
  if (!isInside(place)) {
    throw invalidArgument(
      `The input ${quote(written)} is outside the project.`,
      "Only paths in the project are uploaded.",
    );
  }
  if (!statOf(join(policy.root, place))) {
    throw invalidArgument(
      `The input ${quote(written)} does not exist.`,
      "If a job made it, wait until its outputs are home.",
    );
  }
  return place;
}

/** Whether the job's output folder is not in this checkout, and is not on its way here. */
function lacksFiles(policy: Policy, job: Attempt): boolean {
  const { outputDir } = job.request;
  return isInside(outputDir) && !statOf(join(policy.root, outputDir)) &&
    (isDone(job) || job.policyPath !== policy.path);
}

function noFiles(policy: Policy, { jobId, policyPath, request }: Attempt): BrokerError {
  const hint = policyPath === policy.path
    ? "If they were deleted here, `gpubroker fetch` may bring them back."
    : `It ran from ${dirname(policyPath)}. Launch from there, or copy its ${request.outputDir} to this checkout.`;
  return invalidArgument(`The input ${jobId} has no files in ${join(policy.root, request.outputDir)}.`, hint);
}

function hasSucceeded({ phase }: Attempt): boolean {
  return phase.lifecycle === "succeeded";
}

/** Whether the job is over without a success, and has left nothing to go on from. Only its retry can be of use. */
function hasLeftNothing(policy: Policy, job: Attempt): boolean {
  const { outputDir } = job.request;
  return isDone(job) && !hasSucceeded(job) && job.policyPath === policy.path && isInside(outputDir) &&
    entriesOf(join(policy.root, outputDir)).length === 0;
}

function hasResult({ phase }: Attempt): boolean {
  return phase.stage === "over" && phase.lifecycle === "succeeded" && phase.outputs !== "lost";
}

function isGone(policy: Policy, job: Attempt): boolean {
  return lacksFiles(policy, job) && !hasLeftNothing(policy, job);
}

/** A job that has succeeded must still stand so at the start: a retry that fails leaves half of its files. */
function namedInput(policy: Policy, job: Attempt): InputJob {
  const { jobId, phase } = job;
  if (phase.stage !== "over" || hasLeftNothing(policy, job)) return { jobId, mustSucceed: true, isAwaited: true };
  return { jobId, mustSucceed: hasResult(job) };
}

interface Stage {
  job: Attempt;
  mustSucceed: boolean;
}

/** The jobs whose files the named ones started with. A named job was right only together with these. */
async function earlierStages(db: Db, named: Attempt[]): Promise<Stage[]> {
  const inputs = Map.groupBy(named.flatMap(({ request }) => request.inputJobs ?? []), ({ jobId }) => jobId);
  for (const { jobId } of named) inputs.delete(jobId);
  const stages = await Promise.all([...inputs].map(async ([jobId, uses]) => {
    const job = await latestAttempt(db, jobId);
    if (!job) return [];
    return [{ job, mustSucceed: hasSucceeded(job) ? hasResult(job) : uses.some(({ mustSucceed }) => mustSucceed) }];
  }));
  return stages.flat();
}

/** Sorts a launch's inputs into paths and jobs. A path that exists is never taken for a job's name. */
export async function resolveInputs(
  db: Db,
  policy: Policy,
  written: string[],
): Promise<Pick<JobRequest, "inputs" | "inputJobs" | "warnings">> {
  const inputs: Place[] = [];
  const named: Attempt[] = [];
  const ref = { project: policy.project, policyPath: policy.path };
  for (const text of written) {
    const isJob = isFullId(text, "job") ||
      (!statOf(pathOf(toPlace(text, policy.root), policy.root)) && (await jobsCalled(db, ref, text)).length > 0);
    if (isJob) named.push(await findJob(db, ref, text));
    else inputs.push(resolvePath(policy, text));
  }
  const empty = named.find((job) => isGone(policy, job));
  if (empty) throw noFiles(policy, empty);
  const earlier = await earlierStages(db, named);
  const gone = earlier.filter(({ job, mustSucceed }) => (mustSucceed ? isGone : lacksFiles)(policy, job));
  const inputJobs = [
    ...earlier.filter((stage) => !gone.includes(stage)).map(({ job, mustSucceed }) => ({
      jobId: job.jobId,
      mustSucceed,
    })),
    ...named.map((job) => namedInput(policy, job)),
  ];
  const succeeded = new Set(
    [...named, ...earlier.map(({ job }) => job)].filter(hasSucceeded).map(({ jobId }) => jobId),
  );
  const warnings = [
    ...inputJobs.filter(({ jobId, mustSucceed }) => !mustSucceed && !succeeded.has(jobId)).toReversed()
      .map(({ jobId }) => `The input ${jobId} did not succeed. Its files are taken as it left them.`),
    ...gone.map(({ job }) =>
      `An input started with the files of ${job.jobId}, which are gone. This job goes without them.`
    ),
  ];
  return { inputs, inputJobs, warnings: warnings.length ? warnings.slice(0, MAX_WARNINGS) : undefined };
}
