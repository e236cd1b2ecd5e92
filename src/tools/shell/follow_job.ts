import { z } from "zod";
import { followLog, type LogCursor, type LogPiece } from "../../jobs/report/follow_log.ts";
import { withNumberInLine } from "../../jobs/report/line.ts";
import { jobView } from "../../jobs/report/view.ts";
import { waitFor } from "../../jobs/report/wait.ts";
import { findJob } from "../../jobs/store.ts";
import { defineView } from "../dashboard/view.ts";
import { id } from "../parameters.ts";

/** Output is gathered for this long, so that a job which prints all the time does not cost a call for each line. */
const GATHER_MS = 80;
/** With no output, the job's state is given after this long. */
const QUIET_MS = 500;

const offset = z.int().nonnegative();

export const followJob = defineView({
  name: "follow_job",
  description: "What a job's log has gained, as soon as there is any, and how the job stands.",
  input: z.strictObject({
    job_id: id,
    cursor: z.strictObject({
      attempt: z.int().positive().optional(),
      offset,
      build_offset: offset.optional(),
      is_announced: z.boolean().optional(),
    }),
  }),
  subjects: { job_id: { use: "read" } },
  async run(input, { broker, signal }) {
    const [ref, began] = [await broker.policy.ref(), Date.now()];
    const pieces: LogPiece[] = [];
    let cursor: LogCursor = input.cursor;
    const { value } = await waitFor(broker, { deadline: began + QUIET_MS, signal }, async () => {
      const attempt = await findJob(broker.db, ref, input.job_id);
      const step = await followLog(broker, attempt, cursor);
      pieces.push(...step.pieces);
      cursor = step.cursor;
      const hasEnough = step.hasMore || (pieces.length > 0 && Date.now() - began >= GATHER_MS);
      return { value: { attempt, done: step.isOver }, isDone: step.isOver || hasEnough, active: [attempt] };
    });
    return { done: value.done, job: jobView(await withNumberInLine(broker.db, value.attempt)), pieces, cursor };
  },
});
