import { dirname, resolve } from "node:path";
import { statOf } from "../base/paths.ts";
import { formatDuration, plural, usd } from "../base/text.ts";
import { budgetOf } from "../cloud/budget.ts";
import type { Rental } from "../cloud/rental.ts";
import { rentalView } from "../cloud/view.ts";
import { BrokerError, orError } from "../errors/error.ts";
import type { Attempt, Over } from "../jobs/attempt.ts";
import type { JobContext } from "../jobs/context.ts";
import {
  atStages,
  groupsThatMayRent,
  type Period,
  sweepRound,
  sweepsWithPausedRuns,
  withFileTrouble,
} from "../jobs/store.ts";
import { lastApprovedAt } from "../policy/approvals.ts";
import type { Db } from "../store/db.ts";
import { sweepView } from "../sweeps/view.ts";

/** Something that will not mend itself, or that costs money while it lasts. */
export interface Attention {
  kind: "policy" | "sweep_paused" | "outputs" | "host" | "idle_gpu" | "rental" | "budget" | "notifications" | "store";
  /** The job, sweep, rental or host that it is about. */
  id?: string;
  message: string;
  hint: string;
}

/** With an `identity`, it is worth one notification. The same trouble always has the same identity. */
export type Concern = Attention & { identity?: string };

const MAX_JOBS_READ = 500;
/** A host or a download that fails for less than this is left to recover without a notification. */
const PATIENCE_SEC = 300;
const LONG_IDLE_SEC = 600;
const BUDGET_WARNING_PART = 0.8;

export async function policyConcerns({ policy }: Pick<JobContext, "policy">): Promise<Concern[]> {
  const refusal = await orError(policy.forNewWork());
  if (!(refusal instanceof BrokerError)) return [];
  const hint = refusal.code === "POLICY_NOT_APPROVED"
    ? "Run `gpubroker approve-policy` in the project."
    : refusal.body.hint;
  return [{ kind: "policy", message: `${refusal.message} No new work can start.`, hint }];
}

/** A sweep gives one notification for each time that it is started or retried, whether it ends or pauses. */
export async function sweepIdentity(db: Db, id: string): Promise<string> {
  return `${id} ${await sweepRound(db, id)}`;
}

async function pausedSweeps(db: Db, period: Period): Promise<Concern[]> {
  const concerns: Concern[] = [];
  for (const id of await sweepsWithPausedRuns(db, period)) {
    const { state, name, error } = await sweepView(db, { id });
    if (state !== "paused") continue;
    concerns.push({
      kind: "sweep_paused",
      id,
      message: `${name ? `The sweep ${name}` : id} is paused, because its first runs all failed${
        error ? ` with ${error.code}` : ""
      }.`,
      hint: "Mend the cause and retry the sweep, or stop it.",
      identity: await sweepIdentity(db, id),
    });
  }
  return concerns;
}

function outputConcern(jobs: Attempt[]): Concern {
  const [{ jobId, id, sweepId }] = jobs;
  const { outputs, outputsError, conflicts = [], endedAt } = jobs[0].phase as Over;
  const whose = `The files of ${jobId}${jobs.length > 1 ? ` and ${plural(jobs.length - 1, "other job")}` : ""}`;
  const concern = { kind: "outputs", id: jobId, identity: `outputs ${outputs} ${sweepId ?? id}` } as const;
  if (outputs === "conflict") {
    const kept = conflicts[0] ? ` The job's ${conflicts[0].path} is kept as ${conflicts[0].kept_as}.` : "";
    return {
      ...concern,
      message: `${whose} include some that had also changed in the project.${kept}`,
      hint: "Keep the version that you want under the plain name, and delete the other.",
    };
  }
  const why = outputsError ? ` ${outputsError.message}` : "";
  if (outputs === "lost") {
    return { ...concern, message: `${whose} are lost.${why}`, hint: "Retry the job to make them again." };
  }
  const isStuck = outputsError && Date.now() / 1000 - endedAt > PATIENCE_SEC;
  return {
    ...concern,
    message: `${whose} are not home yet.${why}`,
    hint: outputsError?.hint ?? "They are on their way. `gpubroker fetch` shows how far.",
    identity: isStuck ? concern.identity : undefined,
  };
}

/** Whether the human has deleted or renamed all the job's versions of its conflicting files. */
function isConflictResolved({ phase, policyPath }: Attempt): boolean {
  const { outputs, conflicts = [] } = phase as Over;
  return outputs === "conflict" && conflicts.length > 0 &&
    conflicts.every(({ kept_as }) => !statOf(resolve(dirname(policyPath), kept_as), { follow: false }));
}

/** One for each kind of trouble on each node. */
async function outputConcerns(db: Db, period: Period): Promise<Concern[]> {
  const jobs = [
    ...(await withFileTrouble(db, period, MAX_JOBS_READ)).filter((job) => !isConflictResolved(job)),
    ...await atStages(db, period, ["fetching"], MAX_JOBS_READ),
  ];
  const troubleOf = ({ phase }: Attempt): string => {
    const { outputs, outputsError, placement } = phase as Over;
    return `${outputs} ${outputsError?.code} ${placement?.target.id}`;
  };
  return [...Map.groupBy(jobs, troubleOf).values()].map(outputConcern);
}

function runningConcerns(placed: Attempt[]): Concern[] {
  const nowSec = Date.now() / 1000;
  const byHost = new Map<string, Concern>();
  const idle: Concern[] = [];
  for (const { id, jobId, sweepId, phase } of placed) {
    if (phase.stage !== "placed") continue;
    const { unreachable, silentSince = nowSec, idleSince = nowSec, placement: { target } } = phase;
    if (unreachable && !byHost.has(target.id)) {
      byHost.set(target.id, {
        kind: "host",
        id: target.id,
        message: `${jobId} cannot be followed. ${unreachable.message}`,
        hint: unreachable.hint,
        identity: nowSec - silentSince > PATIENCE_SEC ? `host ${target.id} ${id}` : undefined,
      });
    } else if (!unreachable && nowSec - idleSince > LONG_IDLE_SEC) {
      idle.push({
        kind: "idle_gpu",
        id: jobId,
        message: `${jobId} runs, and its GPU has been idle for ${formatDuration(nowSec - idleSince)}.`,
        hint: "Read its log. If it hangs, stop it.",
        identity: `idle ${sweepId ?? id}`,
      });
    }
  }
  return [...byHost.values(), ...idle];
}

/** A job's own rental that has stopped is restarted or given up without a human, until a first recovery has failed. */
function isSeenTo({ forJob, recoveryTriedAt }: Rental): boolean {
  return forJob !== undefined && recoveryTriedAt === undefined;
}

function rentalConcern(rental: Rental): Concern {
  const { node_id, state, cost_per_hour, cost_usd, deadline, note } = rentalView(rental);
  const ends = deadline && state !== "stopped" ? ` It ends by ${deadline}.` : "";
  return {
    kind: "rental",
    id: node_id,
    message: `The rental ${node_id} is ${state}, at ${usd(cost_per_hour)} an hour and ${usd(cost_usd)} so far.${ends}`,
    hint: note ?? `If it is no longer needed, run \`gpubroker destroy ${node_id}\`.`,
    identity: state === "stopped" && !isSeenTo(rental) ? `stopped ${rental.label}` : undefined,
  };
}

async function budgetConcerns({ db, policy }: Pick<JobContext, "db" | "policy">): Promise<Concern[]> {
  const approved = await policy.approved();
  const limit = approved?.settings.cloud?.max_total_usd;
  if (!approved || !limit) return [];
  const { spent_usd } = await budgetOf(db, approved.project, limit);
  if (spent_usd < BUDGET_WARNING_PART * limit) return [];
  return [{
    kind: "budget",
    message: spent_usd < limit
      ? `${usd(spent_usd)} of the budget of ${usd(limit)} is spent.`
      : `The whole budget of ${usd(limit)} is spent: ${usd(spent_usd)} so far.`,
    hint: "To rent more, raise max_total_usd and run `gpubroker approve-policy`.",
    identity: spent_usd < limit ? `budget ${limit}` : `budget ${limit} spent`,
  }];
}

/** Jobs for which nothing can be rented until a human steps in. One for each cause. */
async function rentingConcerns(db: Db, { project, policyPath }: Period): Promise<Concern[]> {
  const byCause = new Map<string, Concern>();
  for (const { first: { jobId, sweepId, phase } } of await groupsThatMayRent(db, policyPath)) {
    const note = phase.stage === "waiting" ? phase.rentNote : undefined;
    if (!note?.stop?.needsHuman || byCause.has(note.stop.code)) continue;
    const { code, hint } = note.stop;
    byCause.set(code, {
      kind: code === "BUDGET_EXCEEDED" ? "budget" : "rental",
      id: sweepId ?? jobId,
      message: `${sweepId ?? jobId} waits for ${note.text}`,
      hint,
      identity: `renting ${code} ${code === "BUDGET_EXCEEDED" ? await lastApprovedAt(db, project) : sweepId ?? jobId}`,
    });
  }
  return [...byCause.values()];
}

/** What the project's work needs a human for, the most pressing first. `rentals` are its live ones. */
export async function workConcerns(
  context: Pick<JobContext, "db" | "policy">,
  period: Period,
  rentals: Rental[],
): Promise<Concern[]> {
  const { db } = context;
  return [
    ...rentals.map(rentalConcern),
    ...await rentingConcerns(db, period),
    ...await pausedSweeps(db, period),
    ...await outputConcerns(db, period),
    ...runningConcerns(await atStages(db, period, ["placed"])),
    ...await budgetConcerns(context),
  ];
}
