import { plural, quote } from "../base/text.ts";
import type { Period } from "../jobs/store.ts";
import type { Concern } from "../overview/attention.ts";
import type { Db } from "../store/db.ts";
import { type Message, undelivered } from "./outbox.ts";

const OVERDUE_MS = 60_000;

/** Tells a report's reader that silence did not mean that all was well. */
export async function deliveryConcerns(db: Db, { policyPath, since }: Period): Promise<Concern[]> {
  const missed = await undelivered(db, policyPath, [since, Date.now() - OVERDUE_MS]);
  if (missed.length === 0) return [];
  const why = missed.find(({ failure }) => failure)?.failure ?? "no broker had the URL";
  const { title }: Message = JSON.parse(missed[0].message);
  return [{
    kind: "notifications",
    message: `${plural(missed.length, "notification")} did not go out: ${why}. The last was ${quote(title)}.`,
    hint: "Check the URL with `gpubroker doctor --notify`.",
  }];
}
