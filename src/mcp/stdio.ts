import { type JSONRPCMessage, parseJSONRPCMessage, type Transport } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { TIMED_OUT, within } from "../base/async.ts";
import { fromUtf8, joinBytes, utf8 } from "../base/text.ts";
import type { Broker } from "../broker/broker.ts";
import { type BrokerError, invalidArgument } from "../errors/error.ts";
import { localCaller } from "../identity/caller.ts";
import { guessRequestId, MAX_REQUEST_BYTES, rpcRefusal, tooDeep, tooLarge } from "./limits.ts";
import { callsAs, type CallTool, createServer, errorResult } from "./server.ts";

const NEWLINE = 10;
const EDGE_BYTES = 512;
/** A script that pipes its requests in closes stdin at once, and still wants the answers. */
const LAST_ANSWERS_MS = 5000;

/** Unlike the SDK's, this transport answers an oversized or malformed line and carries on. */
class LineTransport implements Transport {
  onmessage?: (message: JSONRPCMessage) => void;
  onclose?: () => void;
  onerror?: (error: Error) => void;
  readonly ended = Promise.withResolvers<void>();
  readonly #writer = Deno.stdout.writable.getWriter();
  readonly #unanswered = new Map<unknown, PromiseWithResolvers<void>>();

  start(): Promise<void> {
    this.#read().catch((error) => this.onerror?.(error)).then(async () => {
      const answers = Promise.all([...this.#unanswered.values()].map(({ promise }) => promise));
      if (await within(answers, Date.now() + LAST_ANSWERS_MS) === TIMED_OUT) this.#unanswered.clear();
      await this.close();
    });
    return Promise.resolve();
  }

  async send(message: object): Promise<void> {
    await this.#writer.write(utf8(`${JSON.stringify(message)}\n`)).catch(() => this.close());
    if ("id" in message && !("method" in message)) this.#answered(message.id);
  }

  close(): Promise<void> {
    this.onclose?.();
    this.ended.resolve();
    return Promise.resolve();
  }

  #answered(id: unknown): void {
    this.#unanswered.get(id)?.resolve();
    this.#unanswered.delete(id);
  }

  async #read(): Promise<void> {
    let parts: Uint8Array[] = [];
    let size = 0;
    for await (let chunk of Deno.stdin.readable) {
      while (chunk.length) {
        const end = chunk.indexOf(NEWLINE);
        const part = end < 0 ? chunk : chunk.subarray(0, end);
        size += part.length;
        // Of a line that is too long only the two ends are kept, to find its id.
        parts = size > MAX_REQUEST_BYTES
          ? [parts[0] ?? part, joinBytes([parts.at(-1) ?? part, part]).slice(-EDGE_BYTES)]
          : [...parts, part];
        if (end < 0) break;
        this.#onLine(fromUtf8(joinBytes(parts)), size > MAX_REQUEST_BYTES);
        [parts, size, chunk] = [[], 0, chunk.subarray(end + 1)];
      }
    }
    this.#onLine(fromUtf8(joinBytes(parts)), size > MAX_REQUEST_BYTES);
  }

  #onLine(line: string, isTooLong: boolean): void {
    if (!line.trim()) return;
    const refusal = isTooLong ? tooLarge() : tooDeep(line);
    if (refusal) return this.#refuse(line, refusal);
    let message: JSONRPCMessage;
    try {
      message = parseJSONRPCMessage(JSON.parse(line));
    } catch {
      return this.#refuse(line, invalidArgument("The line is not a JSON-RPC message.", "Send one JSON object a line."));
    }
    if ("method" in message && "id" in message) this.#unanswered.set(message.id, Promise.withResolvers());
    if ("method" in message && message.method === "notifications/cancelled") this.#answered(message.params?.requestId);
    this.onmessage?.(message);
  }

  #refuse(line: string, error: BrokerError): void {
    const [head, tail] = [line.slice(0, EDGE_BYTES), line.slice(-EDGE_BYTES)];
    const id = guessRequestId(head, tail);
    const isToolCall = id !== null && error.code === "LIMIT_EXCEEDED" &&
      /"method"\s*:\s*"tools\/call"/.test(head + tail);
    this.send(
      isToolCall
        ? { jsonrpc: "2.0", id, result: { ...errorResult(error), resultType: "complete" } }
        : rpcRefusal(id, error),
    );
  }
}

/** Serves both protocol eras until stdin ends. Nothing but protocol is written to stdout. */
export function serveOverStdio(callTool: CallTool): Promise<void> {
  console.log = console.info = console.debug = console.error;
  const transport = new LineTransport();
  serveStdio(() => createServer({ callTool, isStdio: true }), { transport });
  return transport.ended.promise;
}

export function serveOwnBroker(broker: () => Promise<Broker>): Promise<void> {
  return serveOverStdio(callsAs(localCaller("stdio"), broker));
}
