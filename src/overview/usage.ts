import { round, sum } from "../base/collections.ts";
import { spentSince } from "../cloud/budget.ts";
import { nodeIdOf } from "../cloud/rental.ts";
import { allRentals } from "../cloud/store.ts";
import { heldSince } from "../inference/store.ts";
import { placementOf } from "../jobs/attempt.ts";
import { allPlaced, endedUse } from "../jobs/store.ts";
import { gpuSeconds } from "../jobs/usage.ts";
import type { Queries } from "../store/db.ts";

/** Who has used how much, in GPU time and in money. */

export const GROUPINGS = ["user", "project", "node"] as const;
export type Grouping = typeof GROUPINGS[number];

/** It has the one name that the rows are grouped by. */
export interface UsageRow extends Partial<Record<Grouping, string>> {
  gpu_hours: number;
  cost_usd: number;
  /** The attempts of jobs that ran in the period. */
  runs: number;
}

interface Use extends Record<Grouping, string> {
  gpuSeconds?: number;
  costUsd?: number;
  runs?: number;
}

async function usesSince(db: Queries, projects: string[], since: number): Promise<Use[]> {
  const now = Date.now();
  const uses: Use[] = [];
  for (const project of projects) {
    for (const { owner, node, gpu_ms, runs } of await endedUse(db, project, since)) {
      uses.push({ user: owner, project, node, gpuSeconds: gpu_ms / 1000, runs });
    }
  }
  for (const attempt of await allPlaced(db)) {
    const { owner, project, phase } = attempt;
    if (phase.stage !== "placed" || !phase.started) continue;
    const node = placementOf(attempt)!.target.id;
    uses.push({ user: owner, project, node, gpuSeconds: gpuSeconds(attempt, since), runs: 1 });
  }
  for (const { owner, project, target, gpu_count, created_at, ends_at } of await heldSince(db, since)) {
    const heldMs = Math.max(0, Math.min(now, ends_at) - Math.max(since, created_at));
    uses.push({ user: owner, project, node: JSON.parse(target).id, gpuSeconds: gpu_count * heldMs / 1000 });
  }
  for (const rental of await allRentals(db)) {
    const costUsd = spentSince(rental, since, now);
    if (costUsd > 0) uses.push({ user: rental.owner, project: rental.project, node: nodeIdOf(rental), costUsd });
  }
  return uses.filter(({ project }) => projects.includes(project));
}

/** The most GPU time first. A rental's whole cost goes to its owner. It needs `fillSummaries`. */
export async function usageRows(db: Queries, projects: string[], since: number, by: Grouping): Promise<UsageRow[]> {
  const groups = Map.groupBy(await usesSince(db, projects, since), (use) => use[by]);
  return [...groups].map(([name, uses]) => ({
    [by]: name,
    gpu_hours: round(sum(uses.map((use) => use.gpuSeconds ?? 0)) / 3600, 6),
    cost_usd: round(sum(uses.map((use) => use.costUsd ?? 0)), 4),
    runs: sum(uses.map((use) => use.runs ?? 0)),
  })).sort((a, b) => b.gpu_hours - a.gpu_hours || b.cost_usd - a.cost_usd);
}
