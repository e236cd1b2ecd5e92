import { z } from "zod";
import { isoTime } from "../../base/ids.ts";
import { shorten } from "../../base/text.ts";
import type { Attempt } from "../../jobs/attempt.ts";
import { STEP_NAMES } from "../../jobs/metrics/reader.ts";
import { jobBrief } from "../../jobs/report/view.ts";
import { runsOf } from "../../jobs/store.ts";
import { usageOf } from "../../jobs/usage.ts";
import { allLatestValues } from "../../overview/diff.ts";
import { isKey, parametersOf, varyingNames } from "../../overview/parameters.ts";
import { type Leader, leadersOf } from "../../sweeps/ranking.ts";
import { findSweep, recentSweeps } from "../../sweeps/store.ts";
import { sweepView } from "../../sweeps/view.ts";
import { id } from "../parameters.ts";
import { defineView } from "./view.ts";

const MAX_ROWS = 300;
const MAX_AVERAGED_RUNS = 1000;
const MAX_PARAMETERS = 12;
const MAX_SWEEPS = 30;

export const viewSweep = defineView({
  name: "view_sweep",
  description: "A sweep with its leaderboard, and each run's values of the parameters that the runs differ in.",
  input: z.strictObject({ sweep_id: id }),
  subjects: { sweep_id: { use: "see" } },
  async run({ sweep_id }, { broker: { db, policy } }) {
    const sweep = await findSweep(db, await policy.ref(), sweep_id);
    const leaders = await leadersOf(db, sweep, MAX_ROWS);
    // A mean's row stands for all the runs of its group.
    const rowOf = ({ request, jobId }: Attempt): string => request.group ?? jobId;
    const ranked = new Set(leaders.map(({ attempt }) => rowOf(attempt)));
    const runs = await runsOf(db, sweep.id, sweep.averageOver ? MAX_AVERAGED_RUNS : MAX_ROWS);
    const members = Map.groupBy(runs, rowOf);
    const unranked = [...members].filter(([row]) => !ranked.has(row)).map(([, [attempt]]): Leader => ({
      attempt,
      value: null,
    }));
    const rows = [...leaders, ...unranked].slice(0, MAX_ROWS);
    const all = rows.map(({ attempt }) => parametersOf(attempt.request.args));
    const parameters = varyingNames(all).filter((name) => !isKey(name, sweep.averageOver)).slice(0, MAX_PARAMETERS);
    const names = new Set(rows.flatMap(({ attempt }) => [...allLatestValues(attempt).keys()]));
    return {
      ...await sweepView(db, sweep),
      note: sweep.note,
      parameters,
      metric_names: [...names].filter((name) => !STEP_NAMES.includes(name)),
      is_cut: rows.length === MAX_ROWS && sweep.total > MAX_ROWS,
      runs: rows.map(({ attempt, value, mean }, index) => ({
        ...jobBrief(attempt),
        value,
        /** The runs that the row stands for, of those that have started. */
        started_ids: (members.get(rowOf(attempt)) ?? [attempt]).filter(usageOf).map(({ jobId }) => jobId),
        mean: mean && { spread: mean.spread, count: mean.count, total: mean.total },
        parameters: parameters.map((name) => all[index].has(name) ? shorten(all[index].get(name)!, 100) : null),
      })),
    };
  },
});

export const viewSweeps = defineView({
  name: "view_sweeps",
  description: "The project's newest sweeps.",
  input: z.strictObject({}),
  async run(_, { broker: { db, policy } }) {
    const recent = await recentSweeps(db, await policy.ref(), MAX_SWEEPS);
    return {
      sweeps: await Promise.all(
        recent.map(async ({ id, createdAt }) => ({ ...await sweepView(db, { id }), submitted_at: isoTime(createdAt) })),
      ),
    };
  },
});
