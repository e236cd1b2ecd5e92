import { BrokerError } from "../errors/error.ts";
import type { Caller } from "./caller.ts";

/** What a call does with a job, a sweep, a reservation or a rental. */
export type Use =
  /** Its state, arguments and metrics. */
  | "see"
  /** Its log, files or code. */
  | "read"
  /** Stops it, retries it or ends it. */
  | "change";

/** Callers on the broker's own machine may do all. */
export function mayUse(caller: Pick<Caller, "via" | "user" | "isNamedUser">, owner: string, use: Use): boolean {
  if (caller.via !== "http" || caller.user === owner || use === "see") return true;
  return use === "read" && !caller.isNamedUser;
}

export function checkMayUse(caller: Caller, { id, owner }: { id: string; owner: string }, use: Use): void {
  if (mayUse(caller, owner, use)) return;
  const what = use === "read" ? "read its log, files and code" : "change it";
  throw new BrokerError("POLICY_DENIED", `${id} belongs to another caller, ${owner}. Only its owner can ${what}.`, {
    hint: "Ask its owner, or use the command line on the broker's machine.",
  });
}

const PRIVATE_FIELDS = ["log_tail", "message", "warnings", "conflicts", "left_behind"];

function withoutPrivateFields(job: Record<string, unknown>): Record<string, unknown> {
  const kept = Object.fromEntries(Object.entries(job).filter(([field]) => !PRIVATE_FIELDS.includes(field)));
  if (!job.error) return kept;
  // An error's own words quote the log.
  const { code, retryable } = Object(job.error);
  const message = `Only its owner, ${job.owner}, can read the details.`;
  return { ...kept, error: { code, message, retryable, hint: "Ask its owner." } };
}

/** A result without what the jobs and sweeps in it show of logs and files that the caller may not read. */
export function withheldFrom<Result>(caller: Caller, result: Result): Result {
  if (Array.isArray(result)) return result.map((item) => withheldFrom(caller, item)) as Result;
  if (!result || Object.getPrototypeOf(result) !== Object.prototype) return result;
  const fields = Object.fromEntries(Object.entries(result).map(([key, value]) => [key, withheldFrom(caller, value)]));
  const { owner, job_id, sweep_id } = fields;
  const isJobOrSweep = typeof owner === "string" && typeof (job_id ?? sweep_id) === "string";
  return (isJobOrSweep && !mayUse(caller, owner, "read") ? withoutPrivateFields(fields) : fields) as Result;
}
