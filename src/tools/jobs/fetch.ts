import { z } from "zod";
import { parseSubjectId } from "../../base/ids.ts";
import { formatBytes } from "../../base/text.ts";
import { isLive } from "../../cloud/rental.ts";
import { findRental, lookUpRental } from "../../cloud/store.ts";
import { type RentalView, rentalView } from "../../cloud/view.ts";
import { unfinishedOn } from "../../cloud/work.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import { type Attempt, placementOf } from "../../jobs/attempt.ts";
import { wereRemovedAtHome } from "../../jobs/own_files.ts";
import { type JobBrief, jobBrief, jobView, shownPath } from "../../jobs/report/view.ts";
import { findJob, getAttempt, runsOf, unfinishedAttempts } from "../../jobs/store.ts";
import { refresh } from "../../jobs/track/follow.ts";
import { bringOutputsHome } from "../../jobs/track/outputs.ts";
import type { Queries } from "../../store/db.ts";
import { findSweep, isSweepId } from "../../sweeps/store.ts";
import { fitting } from "../paging.ts";
import { fetchRentalFiles, recoverIfStopped } from "../rentals/fetch.ts";
import { defineTool, type ToolContext } from "../tool.ts";
import { resolveId } from "./resolve_id.ts";

/** A fetch that ends without the files has failed, whatever else has become of their rental. */
function checkNotLost(attempt: Attempt): Attempt {
  const { phase } = attempt;
  if (phase.stage === "over" && phase.outputs === "lost" && phase.outputsError) {
    throw BrokerError.from(phase.outputsError);
  }
  return attempt;
}

async function fetchAttempt(context: ToolContext, attempt: Attempt): Promise<Attempt> {
  const { broker } = context;
  const target = placementOf(attempt)?.target;
  const rental = target?.kind === "rental"
    ? await recoverIfStopped(context, (await lookUpRental(broker.db, target.id))!)
    : null;
  const current = async (): Promise<Attempt> => (await getAttempt(broker.db, attempt.id))!;
  if (rental && !isLive(rental)) return checkNotLost(await current());
  await refresh(broker, [attempt]);
  const onProgress = (done: number, total: number): void =>
    context.onProgress?.(`fetching ${formatBytes(done)} of ${formatBytes(total)}`);
  return await bringOutputsHome(broker, await current(), { again: true, onProgress });
}

/** Refuses to call files home that were deleted here after the host had dropped its copy. */
async function checkNotGone(db: Queries, attempt: Attempt): Promise<Attempt> {
  const { phase, request } = attempt;
  if (phase.stage !== "over" || !await wereRemovedAtHome(db, attempt)) return attempt;
  const folder = shownPath(attempt, request.outputDir);
  // Files that a warning names, such as those of fetch_exclude, may never have been here.
  const message = phase.outputWarnings?.length
    ? `${folder} is not here, and nothing could be fetched. ${phase.outputWarnings.join(" ")}`
    : `${folder} was removed, and ${phase.placement?.target.id} no longer has a copy.`;
  throw new BrokerError("HOST_ERROR", message, { hint: "Retry the job to make any missing files again." });
}

/** Agents need no such tool: the keeper fetches by itself, and `wait_for_jobs` waits for it. */
export const fetchTool = defineTool({
  name: "fetch",
  description: "Bring outputs home now.",
  returns: "A job, or the jobs of a sweep or rental",
  scope: "run",
  changes: true,
  input: z.strictObject({ job_id: z.string().max(200) }),
  subjects: { job_id: { kinds: ["rental", "work"], use: "change" } },
  async run(input, context) {
    const { broker } = context;
    const { db } = broker;
    const ref = await broker.policy.ref();
    const job_id = await resolveId(db, ref, input.job_id);
    const rental = parseSubjectId(job_id) === "rental" ? await findRental(db, ref, job_id) : null;
    if (!rental && !isSweepId(job_id)) {
      const job = await findJob(db, ref, job_id);
      // A retry waits for the files of the attempt before it.
      for (const earlier of await unfinishedAttempts(db, job.jobId)) {
        if (earlier.number < job.number) await fetchAttempt(context, earlier);
      }
      return jobView(await checkNotGone(db, await fetchAttempt(context, job)));
    }
    const attempts = rental ? await unfinishedOn(db, rental) : await runsOf(db, (await findSweep(db, ref, job_id)).id);
    // One job's trouble is reported once the others' files have come.
    const [jobs, failures]: [JobBrief[], BrokerError[]] = [[], []];
    for (const attempt of attempts) {
      const fetched = await orError(fetchAttempt(context, attempt));
      if (fetched instanceof BrokerError) failures.push(fetched);
      else jobs.push(jobBrief(fetched));
      // Each further try at a rental could restart it again.
      if (rental && failures.at(-1)?.code === "NODE_UNREACHABLE") break;
    }
    if (failures.length) throw failures[0];
    if (rental) await fetchRentalFiles(context, await findRental(db, ref, job_id));
    const view: Partial<RentalView> = rental ? rentalView(await findRental(db, ref, job_id)) : {};
    return { ...view, jobs: fitting(jobs) };
  },
});
