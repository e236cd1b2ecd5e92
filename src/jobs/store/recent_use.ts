import { insert, type Queries } from "../../store/db.ts";

/** How much GPU time each owner has had lately, which decides whose turn it is. One row for each owner holds it. */

const HALF_LIFE_SEC = 3600;
/** A job that has a GPU counts as having had it this much longer, so that GPUs which come free together go round. */
const HEAD_START_SEC = 60;
/** Less than this counts as none, so that those who have long been idle are equals. */
const NEGLIGIBLE_SEC = 0.001;

interface Row {
  owner: string;
  /** As it stood at `at`, in epoch ms. */
  gpu_seconds: number;
  /** How many GPUs its jobs have had since then. */
  gpus: number;
  at: number;
}

/** By owner. One that is missing has had none. */
export type RecentUse = Map<string, number>;

/** GPU time counts half as much with every half-life that has passed since. */
export function fadedGpuSeconds({ gpu_seconds, gpus, at }: Omit<Row, "owner">, now: number): number {
  const left = 0.5 ** (Math.max(0, now - at) / 1000 / HALF_LIFE_SEC);
  return gpu_seconds * left + gpus * (1 - left) * HALF_LIFE_SEC / Math.LN2;
}

export async function recentUse(db: Queries): Promise<RecentUse> {
  const now = Date.now();
  return new Map((await db.query<Row>("SELECT * FROM recent_use")).map((row) => {
    const seconds = fadedGpuSeconds(row, now) + row.gpus * HEAD_START_SEC;
    return [row.owner, seconds < NEGLIGIBLE_SEC ? 0 : seconds];
  }));
}

/** Call it in the transaction that gives one of the owner's attempts a node, or takes it off one. */
export async function noteGpusChanged(tx: Queries, owner: string): Promise<void> {
  const now = Date.now();
  const [known] = await tx.query<Row>("SELECT * FROM recent_use WHERE owner = ?", [owner]);
  // A GPU of which the owner has several shares counts once.
  const [{ gpus }] = await tx.query<{ gpus: number }>(
    `SELECT COALESCE(SUM(CASE WHEN shared_gpu IS NULL THEN gpu_count END), 0) + COUNT(DISTINCT shared_gpu) AS gpus
     FROM attempts WHERE stage = 'placed' AND owner || '' = ?`,
    [owner],
  );
  const row = { owner, gpu_seconds: known ? fadedGpuSeconds(known, now) : 0, gpus, at: now };
  const replace = "gpu_seconds = excluded.gpu_seconds, gpus = excluded.gpus, at = excluded.at";
  await insert(tx, "recent_use", [row], `ON CONFLICT (owner) DO UPDATE SET ${replace}`);
}
