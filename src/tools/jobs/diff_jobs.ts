import { z } from "zod";
import { findJob } from "../../jobs/store.ts";
import { diffJobs } from "../../overview/diff.ts";
import { id } from "../parameters.ts";
import { defineTool, PERSON_RESULT_BYTES } from "../tool.ts";

/** For the command line and the dashboard. No server lists it. */
export const diffTwoJobs = defineTool({
  name: "diff_jobs",
  description: "What differs between two jobs: code, arguments, environment, GPU and metrics.",
  returns: "The differences",
  scope: "read",
  changes: false,
  maxResultBytes: PERSON_RESULT_BYTES,
  input: z.strictObject({ from: id, to: id }),
  subjects: { from: { use: "read" }, to: { use: "read" } },
  async run({ from, to }, { broker: { db, policy } }) {
    const ref = await policy.ref();
    return await diffJobs(db, [await findJob(db, ref, from), await findJob(db, ref, to)], { withPatches: true });
  },
});
