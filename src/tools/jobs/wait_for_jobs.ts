import { z } from "zod";
import { within } from "../../base/async.ts";
import { parseSubjectId, type SubjectKind } from "../../base/ids.ts";
import { jsonSize } from "../../base/text.ts";
import { findRental } from "../../cloud/store.ts";
import { rentalView } from "../../cloud/view.ts";
import { type Attempt, isDone } from "../../jobs/attempt.ts";
import { withNumberInLine } from "../../jobs/report/line.ts";
import { type JobBrief, jobBrief, type JobView, jobView } from "../../jobs/report/view.ts";
import { waitFor } from "../../jobs/report/wait.ts";
import { retryRefusedLogins } from "../../jobs/schedule/refused_logins.ts";
import { findJob, sweepState } from "../../jobs/store.ts";
import { refresh } from "../../jobs/track/follow.ts";
import { asLastSeen } from "../../jobs/track/unsaved.ts";
import { findSweep } from "../../sweeps/store.ts";
import { sweepView } from "../../sweeps/view.ts";
import { list } from "../bounded.ts";
import { forgetNodeList } from "../nodes/list_nodes.ts";
import { pageOf } from "../paging.ts";
import { cursor, id, wait_sec, waitDeadline, word } from "../parameters.ts";
import { isSteady } from "../rentals/common.ts";
import { defineTool } from "../tool.ts";
import { resolveId } from "./resolve_id.ts";

const JOBS_BYTES = 20_000;

/** In full where that fits, and in brief otherwise. */
function views(attempts: Attempt[]): (JobView | JobBrief)[] {
  const full = attempts.map(jobView);
  return jsonSize(full) <= JOBS_BYTES ? full : attempts.map(jobBrief);
}

export const waitForJobs = defineTool({
  name: "wait_for_jobs",
  description:
    "Block until jobs or sweeps are over with their outputs home, or rentals are ready. A paused sweep counts as done. If done is false, time " +
    "ran out: call again. Cheaper than polling status.",
  returns: "`done`, `jobs[]` (in brief when there are many), `sweeps[]`, `rentals[]`",
  scope: "read",
  changes: false,
  isRepeated: true,
  input: z.strictObject({
    job_ids: list(id, { least: 1, most: 1000 }).describe("Jobs, sweeps or starting rentals"),
    until: word(["all", "any"]).default("all").describe("Default all"),
    wait_sec: wait_sec.describe("Default and maximum: sync_timeout_sec"),
    cursor,
  }),
  subjects: { job_ids: { kinds: ["rental", "work"], use: "see" } },
  async run(input, context) {
    const { broker, signal } = context;
    const ref = await broker.policy.ref();
    const ids = [...new Set(await Promise.all(input.job_ids.map((text) => resolveId(broker.db, ref, text))))];
    const idsOf = (...kinds: SubjectKind[]): string[] => ids.filter((id) => kinds.includes(parseSubjectId(id)));
    const load = (): Promise<Attempt[]> => Promise.all(idsOf("job", "other").map((id) => findJob(broker.db, ref, id)));
    const sweeps = await Promise.all(idsOf("sweep").map((id) => findSweep(broker.db, ref, id)));
    const deadline = waitDeadline(context, input.wait_sec ?? Infinity);
    await retryRefusedLogins(broker);
    // Even a wait of no length asks the hosts once.
    if ((input.wait_sec ?? Infinity) < 1) {
      await within(refresh(broker, await load()), Math.min(context.deadline, Date.now() + 3000));
    }
    const { value, isDone: done } = await waitFor(broker, { deadline, signal }, async () => {
      const stored = await load();
      const attempts = stored.map(asLastSeen);
      const rentals = await Promise.all(idsOf("rental").map((id) => findRental(broker.db, ref, id)));
      const sweepStates = await Promise.all(sweeps.map(({ id }) => sweepState(broker.db, id)));
      const verdicts = [
        // The files of a job that is not on record cannot come home, so they are not waited for.
        ...attempts.map((attempt) => isDone(attempt) || Boolean(attempt.unsaved && attempt.phase.stage === "over")),
        ...sweepStates.map((state) => state !== "active"),
        ...rentals.map(isSteady),
      ];
      return {
        value: { attempts, rentals },
        isDone: input.until === "any" ? verdicts.includes(true) : !verdicts.includes(false),
        active: stored,
      };
    });
    if (done && value.rentals.length) forgetNodeList(broker);
    // One cursor pages through all three lists.
    const all = [
      ...value.rentals.map(rentalView),
      ...await Promise.all(sweeps.map((sweep) => sweepView(broker.db, sweep))),
      ...views(await Promise.all(value.attempts.map((attempt) => withNumberInLine(broker.db, attempt)))),
    ];
    const { items, next_cursor } = pageOf(all, input.cursor);
    return {
      done,
      jobs: items.filter((item) => "job_id" in item),
      sweeps: items.filter((item) => "total" in item),
      rentals: items.filter((item) => "node_id" in item),
      next_cursor,
    };
  },
});
