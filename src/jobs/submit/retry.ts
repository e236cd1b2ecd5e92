import { dirname } from "node:path";
import { within } from "../../base/async.ts";
import { statOf } from "../../base/paths.ts";
import { type BrokerError, invalidArgument, orError } from "../../errors/error.ts";
import type { Policy } from "../../policy/parse.ts";
import { refOf } from "../../policy/source.ts";
import { ownUpload } from "../../workspace/snapshot/uploads.ts";
import { type Attempt, isDone } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { retriedAttempt } from "../next_attempt.ts";
import { bringOutputsHome } from "../track/outputs.ts";
import { impliesQueue, type LaunchOptions, submit } from "./launch.ts";
import { checkArguments, type CommonRequest, inputOf, type JobInput, prepareRequest } from "./request.ts";

export const CHANGEABLE = [
  "host",
  "inputs",
  "time_limit_sec",
  "min_vram_gb",
  "share_vram_gb",
  "max_restarts",
  "resume_args",
  "on_time_limit",
  "stall_sec",
  "priority",
  "rent",
] as const;

const KEPT_CODE =
  "The retry runs the same uploaded code again. To run newer code, retry from the checkout that has it.";

/** What a retry may change. All else stays as it was. */
export type RetryInput = Pick<JobInput, typeof CHANGEABLE[number] | "args" | "upload"> & { queue?: boolean };

export function ranFromElsewhere(id: string, checkout: string): BrokerError {
  return invalidArgument(`${id} ran from ${checkout}, where its code and files are.`, "Retry it from there.");
}

/** The job's request with the current code and the caller's changes. Refuses a job of another checkout. */
export async function prepareRetry(
  context: JobContext,
  policy: Policy,
  { jobId, owner, request, policyPath }: Attempt,
  input: RetryInput,
): Promise<CommonRequest> {
  const checkout = dirname(policyPath);
  if (checkout !== dirname(policy.path) && statOf(checkout)) throw ranFromElsewhere(jobId, checkout);
  const changes = Object.fromEntries(
    CHANGEABLE.flatMap((name) => input[name] === undefined ? [] : [[name, input[name]]]),
  );
  const movesHost = input.host !== undefined && input.host !== request.host;
  // The project's folder here holds other code than the checkout that an uploaded job came from.
  const keepsCode = request.uploadedFrom && !input.upload;
  const prepared = await prepareRequest(context, policy, {
    ...inputOf(request),
    upload: keepsCode ? await ownUpload(context, policy, owner, request.snapshotId) : input.upload,
    // A host and renting exclude each other, so the one that the retry gives replaces the other.
    ...input.host !== undefined ? { rent: undefined } : input.rent ? { host: undefined, gpu_index: undefined } : {},
    ...changes,
    ...movesHost ? { gpu_index: undefined } : {},
  });
  if (keepsCode) prepared.warnings = [KEPT_CODE, ...prepared.warnings ?? []];
  if (!input.inputs) return { ...prepared, inputJobs: request.inputJobs };
  // An input that started with this job's files brings them along, but the job has those anyway.
  return { ...prepared, inputJobs: prepared.inputJobs?.filter((each) => each.jobId !== jobId) };
}

/** Runs the current code with the same output folder. Earlier logs stay. */
export async function retryJob(
  context: JobContext,
  last: Attempt,
  input: RetryInput,
  options: LaunchOptions,
): Promise<Attempt> {
  const stillActive = (): BrokerError =>
    invalidArgument(`${last.jobId} is not over.`, "Stop it first, or wait for it.");
  if (last.phase.stage !== "over") throw stillActive();
  const { args: earlierArgs, commandWords = 0, resumeArgs = [] } = last.request;
  const args = input.args ? [...earlierArgs.slice(0, commandWords), ...input.args] : earlierArgs;
  if (input.args && last.request.group) {
    throw invalidArgument(
      "With other arguments, the run would not belong to its mean.",
      "Launch it as a job of its own.",
    );
  }
  checkArguments([...args, ...input.resume_args ?? resumeArgs]);
  // Most often the files are moments away, and the retry can then start in this call.
  if (!isDone(last)) {
    await within(orError(bringOutputsHome(context, last)), Math.min(options.deadline, Date.now() + 2000));
  }
  const prepared = await prepareRetry(context, options.policy, last, input);
  const queue = prepared.rent ? true : input.queue ?? (last.request.queue || impliesQueue(prepared));
  const attempt = await submit(
    context,
    retriedAttempt(refOf(options.policy), last, { ...prepared, args, queue }),
    options,
  );
  if (!attempt) throw stillActive();
  return attempt;
}
