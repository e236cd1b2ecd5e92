import { sleep } from "../base/async.ts";
import { handOver } from "../broker/keeper/reconcile.ts";
import { becomeWaiter, type Conversation, type NewsSource, takeNews } from "../broker/notices.ts";
import { openBroker } from "../broker/open.ts";
import { openLocalStore } from "../remote/local_store.ts";
import { newsFrom } from "../remote/news.ts";
import type { Db } from "../store/db.ts";

const POLL_MS = 500;

/** Where a conversation's news comes from. */
interface Watch {
  db: Db;
  newsOf?: NewsSource;
  /** Keeps the work going while nothing else does. */
  tend?(): Promise<void>;
}

export async function openWatch({ policyPath, server }: Conversation): Promise<Watch> {
  if (server) return { db: await openLocalStore(), newsOf: newsFrom(server) };
  const broker = await openBroker({ config: policyPath });
  return { db: broker.db, tend: () => handOver(broker) };
}

/** Waits for the conversation's next job event, for as long as there can be one and no later waiter has come. */
export async function awaitNews(
  { db, newsOf, tend }: Watch,
  conversation: Conversation,
  isClientThere: () => boolean,
): Promise<string[]> {
  const isTheWaiter = await becomeWaiter(db, conversation);
  while (isClientThere() && await isTheWaiter()) {
    const { news, isWatching } = await takeNews(db, conversation, newsOf);
    if (news.length || !isWatching) return news;
    await tend?.();
    await sleep(POLL_MS);
  }
  return [];
}
