import type { News } from "../broker/news.ts";
import type { NewsSource } from "../broker/notices.ts";
import { BrokerError } from "../errors/error.ts";
import { Connection } from "./connection.ts";
import { serverAddress } from "./link.ts";

/** The hook holds up an agent's tool call, so it does not wait long for a server. */
const PATIENCE_MS = 3000;

/** While the server is away there is no news, and the job is still watched. */
export function newsFrom(server: string): NewsSource {
  const connection = new Connection(serverAddress(server));
  let silentUntil = 0;
  return async (job_id) => {
    if (Date.now() < silentUntil) return { isOver: false };
    try {
      const signal = AbortSignal.timeout(PATIENCE_MS);
      return await connection.send<News>("view_news", { input: { job_id }, signal });
    } catch (error) {
      if (!(error instanceof BrokerError)) throw error;
      if (error.code === "JOB_NOT_FOUND") return { isOver: true };
      // Waiting cannot mend a refused token, and the agent must not be held up for it.
      if (!error.body.retryable) throw error;
      silentUntil = Date.now() + PATIENCE_MS;
      return { isOver: false };
    }
  };
}
