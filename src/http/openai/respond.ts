import { utf8 } from "../../base/text.ts";
import { type BrokerError, toBrokerError } from "../../errors/error.ts";
import type { ModelAnswer } from "../../inference/models/answer.ts";
import { errorJson, refusalOf, serverRefusal } from "./errors.ts";

/** Deno prints the reason for a broken response to stderr as it is, and there every line must be JSON. */
function brokenOffLine(): string {
  return JSON.stringify({ time: new Date().toISOString(), event: "runtime", message: "A response was broken off." });
}

interface Passing {
  /** Is told why an answer that has begun is incomplete. */
  onCut(error: BrokerError): void;
  tokenEnded?: AbortSignal;
}

/** Reads the answer only as fast as the client does. */
function streamOf(answer: ModelAnswer, { onCut, tokenEnded }: Passing): ReadableStream<Uint8Array> {
  let isCancelled = false;
  return new ReadableStream({
    async pull(controller): Promise<void> {
      try {
        const part = await answer.read();
        if (isCancelled) return;
        tokenEnded?.throwIfAborted();
        if (part) controller.enqueue(part);
        else controller.close();
      } catch (cause) {
        const error = toBrokerError(tokenEnded?.aborted ? tokenEnded.reason : cause);
        answer.close();
        onCut(error);
        if (isCancelled) return;
        // Any other body has no room for an error, so its connection is broken off.
        if (!answer.isEventStream) return controller.error(brokenOffLine());
        controller.enqueue(utf8(`data: ${JSON.stringify(errorJson(refusalOf(error)))}\n\n`));
        controller.close();
      }
    },
    cancel(): void {
      isCancelled = true;
      answer.close();
    },
  }, { highWaterMark: 0 });
}

/** No header of the server's is passed on, and a browser is never told that the body is a page. */
export function respondWith(answer: ModelAnswer, passing: Passing): Response {
  const { head: { status }, whole, isEventStream } = answer;
  const refusal = status >= 300 && serverRefusal(status, whole ?? new Uint8Array());
  if (refusal) {
    answer.close();
    throw refusal;
  }
  const headers: Record<string, string> = isEventStream
    ? { "Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no" }
    : { "Content-Type": "application/json", "Cache-Control": "no-transform" };
  return new Response(whole as BodyInit ?? streamOf(answer, passing), { status: status < 300 ? 200 : status, headers });
}
