import { invalidArgument } from "../../errors/error.ts";
import { nameIn, providerKeyMarks } from "../../policy/variables.ts";
import type { Queries } from "../../store/db.ts";
import type { JobRequest } from "../request.ts";
import { firstWaitingRuns, kindsOfWaitingJobs } from "../store.ts";

/**
 * Refuses to queue a request beside jobs that were submitted with other values of the forwarded variables. Values are
 * never stored, so a checkout's one keeper must itself have those of every job that waits.
 */
export async function checkVariablesAgree(
  db: Queries,
  policyPath: string,
  { variableMarks: marks = [] }: Pick<JobRequest, "variableMarks">,
  exceptSweep?: string,
): Promise<void> {
  if (marks.length === 0) return;
  const runs = (await firstWaitingRuns(db)).filter(({ sweepId }) => sweepId !== exceptSweep);
  const line = [...await kindsOfWaitingJobs(db, policyPath), ...runs];
  for (const other of line.filter((attempt) => attempt.policyPath === policyPath)) {
    const theirs = other.request.variableMarks ?? [];
    const lacked = theirs.filter((mark) => !marks.includes(mark));
    // A keeper with their variables serves this request too, and so does one with ours if we lack none of theirs.
    if (lacked.length === 0 || marks.every((mark) => theirs.includes(mark))) continue;
    const id = other.sweepId ?? other.jobId;
    throw invalidArgument(
      `${id} waits in the queue with another value of ${lacked.map(nameIn).join(", ")} than this command has.`,
      `Launch with the same value, or wait until ${id} has started, or stop it.`,
    );
  }
}

/** The marks of this process's variables that the keeper must have to start the job. */
export function keeperNeedsOf({ variableMarks = [], rent }: Pick<JobRequest, "variableMarks" | "rent">): string[] {
  return rent ? [...variableMarks, ...providerKeyMarks()] : variableMarks;
}
