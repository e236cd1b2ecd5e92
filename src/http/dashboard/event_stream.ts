import { sleep } from "../../base/async.ts";
import { utf8 } from "../../base/text.ts";
import type { Broker } from "../../broker/broker.ts";
import { projectNamesOf } from "../../policy/approvals.ts";
import { lastEventSeq } from "../../store/events.ts";

const LOOK_EVERY_MS = 300;
/** The page takes a longer silence for a lost connection. */
const REPEAT_EVERY_MS = 3000;

/**
 * Server-sent events that each give the `seq` of the project's newest event. The page reads its view again when that has
 * grown. The stream ends with the server, and with the caller's token.
 */
export function eventStream(broker: Broker, tokenEnded: AbortSignal | undefined): ReadableStream<Uint8Array> {
  const left = new AbortController();
  const ended = AbortSignal.any([left.signal, broker.draining, ...tokenEnded ? [tokenEnded] : []]);
  let sent = { seq: -1, at: 0 };
  const next = async (): Promise<string | null> => {
    while (!ended.aborted) {
      const seq = await lastEventSeq(broker.db, await projectNamesOf(broker.db, await broker.policy.ref()));
      if (seq !== sent.seq || Date.now() - sent.at >= REPEAT_EVERY_MS) {
        sent = { seq, at: Date.now() };
        return `data: ${seq}\n\n`;
      }
      await sleep(LOOK_EVERY_MS, ended);
    }
    return null;
  };
  return new ReadableStream({
    async pull(controller): Promise<void> {
      // The page connects again, and is then told what is wrong with the store.
      const event = await next().catch(() => null);
      if (left.signal.aborted) return;
      if (event === null) controller.close();
      else controller.enqueue(utf8(event));
    },
    cancel: () => left.abort(),
  });
}
