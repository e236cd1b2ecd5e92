import { z } from "zod";
import { newsOf } from "../../broker/news.ts";
import { currentRentals, rentalView } from "../../cloud/view.ts";
import { longestTtlSec } from "../../inference/start.ts";
import { jobBrief } from "../../jobs/report/view.ts";
import { atStages, beingStarted, countQueued, findJob, lastEnded } from "../../jobs/store.ts";
import { leadersOf, seriesIn } from "../../sweeps/ranking.ts";
import { findSweep, isSweepId } from "../../sweeps/store.ts";
import { list } from "../bounded.ts";
import { defineView } from "../dashboard/view.ts";
import { id } from "../parameters.ts";
import { ownScope } from "../subjects.ts";

/** Small views for commands. They go through `call`, so that they work through a remote broker too. */

const LEADERS = 10;

export const viewBriefs = defineView({
  name: "view_briefs",
  description: "Jobs in brief.",
  input: z.strictObject({ job_ids: list(id, { most: 1000 }) }),
  subjects: { job_ids: { use: "see" } },
  async run({ job_ids }, { broker: { db, policy } }) {
    const ref = await policy.ref();
    return { jobs: await Promise.all(job_ids.map(async (id) => jobBrief(await findJob(db, ref, id)))) };
  },
});

export const viewLeaders = defineView({
  name: "view_leaders",
  description: "A sweep's best runs, each with all its arguments and the curve that it is ranked by.",
  input: z.strictObject({ sweep_id: id }),
  subjects: { sweep_id: { use: "see" } },
  async run({ sweep_id }, { broker: { db, policy } }) {
    const sweep = await findSweep(db, await policy.ref(), sweep_id);
    const leaders = (await leadersOf(db, sweep, LEADERS)).map(({ attempt, value, mean }) => ({
      job: jobBrief(attempt),
      args: attempt.request.args,
      points: seriesIn(sweep, attempt)?.points,
      value,
      mean,
    }));
    return { leaders };
  },
});

export const viewActive = defineView({
  name: "view_active",
  description: "The ids of the active jobs and sweeps that the caller can stop.",
  input: z.strictObject({}),
  async run(_, { broker: { db, policy }, caller }) {
    const scope = { ...await policy.ref(), onlyOwner: caller.via === "http" ? caller.user : undefined };
    const active = (await atStages(db, scope, ["waiting", "paused", "placed"])).reverse();
    // The waiting and the newest come first, so that none starts on a GPU that an older one frees.
    const { waiting = [], placed = [] } = Object.groupBy(active, ({ phase }) => phase.stage);
    return { ids: [...new Set([...waiting, ...placed].map(({ jobId, sweepId }) => sweepId ?? jobId))] };
  },
});

export const viewLaunch = defineView({
  name: "view_launch",
  description: "What the caller's launch of the last `within_ms` is waiting for, while its own call has yet to return.",
  input: z.strictObject({ within_ms: z.number().nonnegative() }),
  async run({ within_ms }, { broker: { db, policy }, caller }) {
    const starting = await beingStarted(db, policy.requirePath());
    const isTheirs = starting?.owner === caller.user && !starting.sweepId &&
      Date.now() - starting.createdAt <= within_ms;
    return { waiting_for: isTheirs && starting.phase.stage === "waiting" ? starting.phase.waitingFor : undefined };
  },
});

export const viewLiveRentals = defineView({
  name: "view_live_rentals",
  description: "The project's live rentals.",
  input: z.strictObject({}),
  run: async (_, { broker }) => ({ rentals: (await currentRentals(broker)).map(rentalView) }),
});

export const viewBoard = defineView({
  name: "view_board",
  description: "The nodes that can take work, the jobs that run or have just ended, and the start of the queue.",
  input: z.strictObject({}),
  async run(_, context) {
    const { broker } = context;
    const [policy, ref] = [await context.policy(), await broker.policy.ref()];
    const recent = await lastEnded(broker.db, policy.project, ["succeeded", "failed"], 3);
    return {
      hosts: (await broker.targets(policy)).filter(({ notReady }) => !notReady).map(({ id }) => id),
      jobs: [...await atStages(broker.db, ref, ["placed"], 100), ...recent].map(jobBrief),
      queue: (await atStages(broker.db, await ownScope(context), ["waiting", "paused"], 5)).map(jobBrief),
      queued: await countQueued(broker.db, ref),
      rentals: (await currentRentals(broker)).map(rentalView),
    };
  },
});

export const viewWorkloads = defineView({
  name: "view_workloads",
  description: "The policy's workloads. It is refused while the policy awaits approval.",
  input: z.strictObject({}),
  async run(_, { broker }) {
    const policy = await broker.policy.forNewWork();
    const workloads = Object.entries(policy.settings.workloads)
      .map(([name, { serve, path }]) => ({ name, path, is_model: serve !== undefined }));
    return { workloads, longest_ttl_sec: longestTtlSec(policy) };
  },
});

export const viewNews = defineView({
  name: "view_news",
  description: "What there is to tell an agent about a job or a sweep.",
  input: z.strictObject({ job_id: id }),
  subjects: { job_id: { use: "see" } },
  async run({ job_id }, { broker: { db, policy } }) {
    const ref = await policy.ref();
    const id = isSweepId(job_id) ? (await findSweep(db, ref, job_id)).id : (await findJob(db, ref, job_id)).jobId;
    return await newsOf(db, id);
  },
});
