import { insert, type Queries } from "../store/db.ts";
import type { News } from "./news.ts";

/** Which agent conversation started what, and what it has been told. The hook runs this on every tool call, so it imports little. */
export interface Conversation {
  id: string;
  /** Through a remote broker, the checkout's top folder. */
  policyPath: string;
  /** That broker's address. */
  server?: string;
}

/** Gives the news of a job or a sweep: from this store, or from a remote broker. */
export type NewsSource = (subject: string) => Promise<News>;

type Fields = Record<string, unknown>;

/** Every object in a result, however a client has wrapped it or turned it into text. */
function* objectsIn(value: unknown, depth = 0): Generator<Fields> {
  if (typeof value === "string" && /^\s*[{[]/.test(value)) {
    try {
      yield* objectsIn(JSON.parse(value), depth + 1);
    } catch { /* It only looked like JSON. */ }
  } else if (value && typeof value === "object" && depth < 10) {
    yield value as Fields;
    for (const inner of Object.values(value)) yield* objectsIn(inner, depth + 1);
  }
}

/** True for the first caller only. */
export async function claimNotice(db: Queries, { id, policyPath }: Conversation, event: string): Promise<boolean> {
  const sql =
    `INSERT INTO notices (conversation, policy_path, event, at) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING event`;
  return (await db.query(sql, [id, policyPath, event, Date.now()])).length > 0;
}

export async function hasNotice(db: Queries, { id, policyPath }: Conversation, event: string): Promise<boolean> {
  const sql = "SELECT 1 FROM notices WHERE conversation = ? AND policy_path = ? AND event = ?";
  return (await db.query(sql, [id, policyPath, event])).length > 0;
}

const UNDELIVERED = "undelivered ";

/** Keeps news that was taken and did not reach the agent, for `takeNews` to give again. */
export async function keepUndelivered(db: Queries, conversation: Conversation, news: string[]): Promise<void> {
  for (const line of news) await claimNotice(db, conversation, UNDELIVERED + line);
}

async function takeUndelivered(db: Queries, { id, policyPath }: Conversation): Promise<string[]> {
  const rows = `FROM notices WHERE conversation = ? AND policy_path = ? AND event LIKE '${UNDELIVERED}%'`;
  // There is rarely any, and looking first saves the hook a write.
  if ((await db.query(`SELECT 1 ${rows}`, [id, policyPath])).length === 0) return [];
  const taken = await db.query<{ event: string }>(`DELETE ${rows} RETURNING event`, [id, policyPath]);
  return taken.map(({ event }) => event.slice(UNDELIVERED.length));
}

/** Notes the jobs and sweeps that a call started, and the endings that its result has already shown. */
export async function noteResult(
  db: Queries,
  conversation: Conversation,
  result: unknown,
  { startedWork }: { startedWork: boolean },
): Promise<void> {
  const ids = startedWork ? JSON.stringify(result ?? null).match(/(job|sweep)-\d{8}T\d{6}Z-[a-z2-9]{10}/g) ?? [] : [];
  const [subject] = ids;
  if (subject) {
    const row = { conversation: conversation.id, policy_path: conversation.policyPath, subject };
    await insert(db, "watches", [row], "ON CONFLICT DO NOTHING");
  }
  for (const { attempt_id, outputs } of objectsIn(result)) {
    if (typeof attempt_id === "string" && outputs && outputs !== "pending") {
      await claimNotice(db, conversation, `over ${attempt_id}`);
    }
  }
}

/** Each piece of news is given once. `isWatching` says whether more can come. */
export async function takeNews(
  db: Queries,
  conversation: Conversation,
  newsOf: NewsSource = async (subject) => (await import("./news.ts")).newsOf(db, subject),
): Promise<{ news: string[]; isWatching: boolean }> {
  const key = [conversation.id, conversation.policyPath];
  const watched = await db.query<{ subject: string }>(
    "SELECT subject FROM watches WHERE conversation = ? AND policy_path = ?",
    key,
  );
  const result = { news: await takeUndelivered(db, conversation), isWatching: false };
  for (const { subject } of watched) {
    // Clients cut long hook output. The rest is told next time.
    if (result.news.length >= 20) return { ...result, isWatching: true };
    const { event, text, isOver } = await newsOf(subject);
    if (event && await claimNotice(db, conversation, event)) result.news.push(text!);
    if (isOver) {
      await db.query("DELETE FROM watches WHERE conversation = ? AND policy_path = ? AND subject = ?", [
        ...key,
        subject,
      ]);
    } else result.isWatching = true;
  }
  return result;
}

/** Makes this process the one that waits for the conversation. The function returned says whether it still is. */
export async function becomeWaiter(db: Queries, conversation: Conversation): Promise<() => Promise<boolean>> {
  const event = `waiter ${crypto.randomUUID()}`;
  const key = [conversation.id, conversation.policyPath];
  await db.query("DELETE FROM notices WHERE conversation = ? AND policy_path = ? AND event LIKE 'waiter %'", key);
  await claimNotice(db, conversation, event);
  return () => hasNotice(db, conversation, event);
}

/** Forgets the watches on jobs and sweeps from before `time`, whose conversations have ended. An id begins with its time. */
export async function pruneWatches(db: Queries, time: number): Promise<void> {
  const day = new Date(time).toISOString().slice(0, 10).replaceAll("-", "");
  const sql = "DELETE FROM watches WHERE SUBSTR(subject, 1, ?) = ? AND SUBSTR(subject, ?, 8) < ?";
  for (const kind of ["job-", "sweep-"]) await db.query(sql, [kind.length, kind, kind.length + 1, day]);
}
