import { z } from "zod";
import { isDone } from "../../jobs/attempt.ts";
import { wereRemovedAtHome } from "../../jobs/own_files.ts";
import { type Had, sendFiles } from "../../jobs/report/send_files.ts";
import { attemptsOf, findJob, startedRuns } from "../../jobs/store.ts";
import { findSweep } from "../../sweeps/store.ts";
import { list, text } from "../bounded.ts";
import { defineView } from "../dashboard/view.ts";
import { id } from "../parameters.ts";

const MAX_FILES = 400_000;
const key = text(16);

export const readJobFiles = defineView({
  name: "read_job_files",
  description: "A job's logs and output folder as they are at home, without what the client has already.",
  input: z.strictObject({
    job_id: id,
    had: list(key, { most: MAX_FILES }).default([]),
    begun: list(z.tuple([key, z.int().nonnegative()]), { most: MAX_FILES }).default([]),
  }),
  subjects: { job_id: { use: "read" } },
  async run({ job_id, had, begun }, { broker: { db, policy } }) {
    const attempts = await attemptsOf(db, (await findJob(db, await policy.ref(), job_id)).jobId);
    const known: Had = new Map<string, number | true>([...begun, ...had.map((key) => [key, true] as const)]);
    const [latest] = attempts;
    // Files that a warning names, such as those of fetch_exclude, may never have been here.
    const hasWarnings = latest.phase.stage === "over" && Boolean(latest.phase.outputWarnings?.length);
    const is_removed = !hasWarnings && await wereRemovedAtHome(db, latest);
    // The job's state is read before its files are listed, so that files which are called final are whole.
    return { attempt: latest.number, is_final: isDone(latest), is_removed, ...sendFiles(attempts, known) };
  },
});

export const viewStartedRuns = defineView({
  name: "view_started_runs",
  description: "The runs of a sweep that have had a node, and so may have files.",
  input: z.strictObject({ sweep_id: id }),
  subjects: { sweep_id: { use: "read" } },
  async run({ sweep_id }, { broker: { db, policy } }) {
    return { runs: await startedRuns(db, (await findSweep(db, await policy.ref(), sweep_id)).id) };
  },
});
