import { projectNamesOf } from "../../policy/approvals.ts";
import type { WorkScope } from "../../policy/source.ts";
import { placeholders, type Queries, type Value } from "../../store/db.ts";

/** A piece of a WHERE clause, with its parameters. */
export type Condition = [sql: string, params: Value[]];

export function allOf(conditions: Condition[]): Condition {
  return [conditions.map(([sql]) => sql).join(" AND "), conditions.flatMap(([, params]) => params)];
}

/** For a table that has `project` and `sweep_id`. A project that was renamed keeps the jobs from under its old names. */
export async function scopeOf(
  db: Queries,
  table: string,
  scope: WorkScope & { sweepId?: string },
): Promise<Condition> {
  const { project, policyPath, sweepId, onlyOwner } = scope;
  if (onlyOwner) {
    return allOf([await scopeOf(db, table, { project, policyPath, sweepId }), ["attempts.owner = ?", [onlyOwner]]]);
  }
  if (sweepId) return [`${table}.sweep_id = ?`, [sweepId]];
  const names = await projectNamesOf(db, { project, policyPath });
  if (names.length === 1) return [`${table}.project = ?`, names];
  return [
    `${table}.project IN (${placeholders(names)}) AND (attempts.project = ? OR attempts.policy_path = ?)`,
    [...names, project, policyPath],
  ];
}
