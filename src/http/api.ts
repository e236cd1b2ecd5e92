import { Notifier, TIMED_OUT, within } from "../base/async.ts";
import { jsonLine } from "../base/lines.ts";
import { VERSION } from "../base/self.ts";
import { readUpTo } from "../base/streams.ts";
import { fromUtf8, printable, shorten, utf8 } from "../base/text.ts";
import type { Broker } from "../broker/broker.ts";
import { BrokerError, invalidArgument, orError } from "../errors/error.ts";
import type { Caller } from "../identity/caller.ts";
import {
  API_PATH,
  type ApiLine,
  type ApiRequest,
  SIGN_OF_LIFE_MS,
  VERSION_HEADER,
  versionMismatch,
} from "../remote/wire.ts";
import { call } from "../tools/call.ts";
import { REMOTE_TOOLS } from "../tools/remote/all.ts";
import { uploadCode } from "../tools/remote/upload_code.ts";
import type { Streamed } from "../tools/tool.ts";
import { MAX_UPLOAD_BYTES } from "../workspace/snapshot/uploads.ts";
import { HttpRefusal, parseJson, readJson } from "./gate.ts";

/** The routes under /api, which a gpubroker on another machine calls. `remote/wire.ts` has their format. */

export interface ApiCall {
  request: Request;
  path: string;
  broker: Broker;
  caller: Caller;
  onCall(tool: string, result: string): void;
}

/** A call that ends within this time is answered in one piece. */
const QUICK_MS = 1000;
/** Room for the line of JSON before a file of the largest size. */
const MAX_UPLOAD_REQUEST_BYTES = MAX_UPLOAD_BYTES + 64 * 1024;

type Outcome = Partial<Streamed> | BrokerError;

function respond(body: BodyInit, status = 200, more: Record<string, string> = {}): Response {
  const headers = {
    ...more,
    [VERSION_HEADER]: VERSION,
    "Content-Type": "application/octet-stream",
    "Cache-Control": "no-store, no-transform",
    "X-Accel-Buffering": "no",
  };
  return new Response(body, { status, headers });
}

export function apiRefusal({ error, status, headers }: HttpRefusal): Response {
  return respond(jsonLine({ error: error.body }), status, headers);
}

async function readUpload(request: Request, signal: AbortSignal | undefined): Promise<ApiRequest> {
  const isTooLong = Number(request.headers.get("content-length")) > MAX_UPLOAD_REQUEST_BYTES;
  const body = (request.body ?? new Blob().stream()).pipeThrough(new TransformStream(), { signal });
  const bytes = isTooLong ? null : await readUpTo(body, MAX_UPLOAD_REQUEST_BYTES);
  if (!bytes) {
    const hint = "Add what is not code to .gitignore.";
    throw new HttpRefusal(
      413,
      new BrokerError("LIMIT_EXCEEDED", "The upload is larger than 32 MiB, the limit.", { hint }),
    );
  }
  const lineEnd = bytes.indexOf(10) + 1 || bytes.length;
  const { input } = Object(parseJson(fromUtf8(bytes.subarray(0, lineEnd))));
  return { input: { ...input, payload: bytes.subarray(lineEnd) } };
}

function lastLineOf(outcome: Outcome): Uint8Array<ArrayBuffer> {
  if (outcome instanceof BrokerError) return jsonLine({ error: outcome.body } satisfies ApiLine);
  const { body, ...result } = outcome;
  return jsonLine({ result, has_body: body && true } satisfies ApiLine);
}

/** Passes on a call's progress, and shows that the server is alive while there is none. */
class Progress {
  readonly #changes = new Notifier();
  #text: string | null = null;

  show(text: string): void {
    this.#text = text;
    this.#changes.notify();
  }

  async *until(work: Promise<unknown>): AsyncGenerator<Uint8Array> {
    let isOver = false;
    work.then(() => {
      isOver = true;
      this.#changes.notify();
    });
    while (!isOver) {
      const [seen, text] = [this.#changes.count, this.#text];
      this.#text = null;
      yield text === null ? utf8("\n") : jsonLine({ progress: text } satisfies ApiLine);
      await this.#changes.waitSince(seen, SIGN_OF_LIFE_MS);
    }
  }
}

/** A body that is cut short has no mark of its end, so the client asks again, and is then told why. */
async function* answerOf(
  calling: Promise<Outcome>,
  progress: Progress,
  { broker, caller }: ApiCall,
): AsyncGenerator<Uint8Array> {
  yield* progress.until(calling);
  const outcome = await calling;
  yield lastLineOf(outcome);
  if (outcome instanceof BrokerError) return;
  try {
    for await (const part of outcome.body ?? []) {
      if (caller.tokenEnded?.aborted) return;
      yield part;
    }
  } catch (error) {
    broker.report("send", error);
  }
}

/** Throws an `HttpRefusal` for a request that reaches no tool. */
export async function answerApi(asked: ApiCall): Promise<Response> {
  const { request, path, broker, caller } = asked;
  const version = request.headers.get(VERSION_HEADER);
  if (version !== VERSION) {
    throw new HttpRefusal(400, versionMismatch(VERSION, shorten(printable(version ?? "not one that says"), 40)));
  }
  const tool = request.method === "POST" && REMOTE_TOOLS.get(path.slice(API_PATH.length));
  if (!tool) {
    throw new HttpRefusal(404, invalidArgument("There is nothing at this path.", "Other programs use MCP, at /mcp."));
  }
  const sent: ApiRequest = tool === uploadCode
    ? await readUpload(request, caller.tokenEnded)
    : Object(await readJson(request));
  const progress = new Progress();
  const calling: Promise<Outcome> = orError(call(tool, sent.input, {
    broker,
    caller,
    signal: request.signal,
    uploadId: sent.upload_id === undefined ? undefined : printable(String(sent.upload_id).slice(0, 64)),
    isRepeated: sent.is_repeated === true,
    onProgress: (text) => progress.show(text),
  }));
  calling.then((outcome) => asked.onCall(tool.name, outcome instanceof BrokerError ? outcome.code : "ok"));
  const outcome = await within(calling, Date.now() + QUICK_MS);
  const isWhole = outcome instanceof BrokerError || (outcome !== TIMED_OUT && !outcome.body);
  return respond(isWhole ? lastLineOf(outcome) : ReadableStream.from(answerOf(calling, progress, asked)));
}
