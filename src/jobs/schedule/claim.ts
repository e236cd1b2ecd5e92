import { randomToken } from "../../base/ids.ts";
import type { Db } from "../../store/db.ts";
import type { Attempt } from "../attempt.ts";
import { setClaimExpiry, takeClaim } from "../store.ts";

/**
 * A claim tells other processes that somebody is starting an attempt, so that they do not repeat its uploads or forbid
 * its launch. It lapses when its holder dies. Nothing but effort depends on it.
 */
export const CLAIM_MS = 4000;

export function isClaimed({ claimedUntil }: Attempt): boolean {
  return claimedUntil >= Date.now();
}

export function newClaimToken(): string {
  return randomToken(12);
}

/** Keeps a claim that `token` already has for as long as `work` takes. */
export async function holdingClaim<T>(db: Db, attemptId: string, token: string, work: () => Promise<T>): Promise<T> {
  // A claim that cannot be written lapses, which costs only effort.
  const setExpiry = (until: number): Promise<void> => setClaimExpiry(db, attemptId, token, until).catch(() => {});
  const renewal = setInterval(() => setExpiry(Date.now() + CLAIM_MS), CLAIM_MS / 4);
  try {
    return await work();
  } finally {
    clearInterval(renewal);
    await setExpiry(0);
  }
}

/** Null, without doing the work, if another process has the claim. */
export async function withClaim<T>(db: Db, attemptId: string, work: () => Promise<T>): Promise<T | null> {
  const token = newClaimToken();
  const isWon = await takeClaim(db, attemptId, token, Date.now() + CLAIM_MS);
  return isWon ? await holdingClaim(db, attemptId, token, work) : null;
}
