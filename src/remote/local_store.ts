import { pruneWatches } from "../broker/notices.ts";
import type { Db } from "../store/db.ts";
import { openStore } from "../store/open.ts";
import { claimDailyPruning, pruneTables } from "../store/prune.ts";
import { pruneSnapshots } from "../workspace/snapshot/store.ts";
import { pruneJournals } from "./journal.ts";
import { remoteFolder } from "./link.ts";

const KEPT_MS = 90 * 86_400_000;

/** A client's own store. It has the snapshots that were sent, and what the hook has told agents. Nothing in it is needed. */
export function openLocalStore(): Promise<Db> {
  return openStore(remoteFolder(), "");
}

/** No keeper runs on a client, so a launch does this, once a day. */
export async function pruneLocalStore(db: Db): Promise<void> {
  if (!await claimDailyPruning(db)) return;
  pruneJournals(Date.now() - KEPT_MS);
  await pruneTables(db);
  await pruneWatches(db, Date.now() - KEPT_MS);
  await pruneSnapshots(db, []);
}
