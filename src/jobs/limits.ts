import { BrokerError } from "../errors/error.ts";
import type { Policy } from "../policy/parse.ts";
import type { Queries } from "../store/db.ts";

export function noFreeGpu(message: string): BrokerError {
  const hint =
    "Pass queue: true (--queue) to start when a GPU is free, or try again later. check_gpus shows who holds what.";
  return new BrokerError("NO_FREE_GPU", message, { hint, retryAfterSeconds: 30 });
}

/** The refusal, if `count` more GPUs would take the project past `max_gpus`. */
export async function pastMaxGpus(
  db: Queries,
  { project, settings }: Policy,
  count: number,
): Promise<BrokerError | null> {
  if (settings.max_gpus === undefined) return null;
  const [{ held }] = await db.query<{ held: number }>(
    "SELECT COALESCE(SUM(gpu_count), 0) AS held FROM attempts WHERE stage = 'placed' AND project || '' = ?",
    [project],
  );
  if (held + count <= settings.max_gpus) return null;
  return noFreeGpu(`The project holds ${held} of its max_gpus = ${settings.max_gpus}.`);
}
