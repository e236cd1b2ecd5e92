import { eitherSignal, sleep } from "../base/async.ts";
import { jsonLine, LineReader } from "../base/lines.ts";
import { VERSION } from "../base/self.ts";
import { joinBytes } from "../base/text.ts";
import { BrokerError, messageOf } from "../errors/error.ts";
import { API_PATH, type ApiLine, type ApiRequest, SIGN_OF_LIFE_MS, VERSION_HEADER, versionMismatch } from "./wire.ts";

/** Requests to the server, which are tried again while a replica or the network is away. */

export interface Sending extends ApiRequest {
  payload?: Uint8Array;
  /** The server may have acted on a request whose answer was lost, so only a harmless one is repeated. Default: true. */
  mayRepeat?: boolean;
  signal?: AbortSignal;
  onProgress?(text: string): void;
}

/** How long a server is tried that has answered before, and one that has not. */
const PATIENCE_MS = { known: 30_000, unknown: 2000 };
const SILENCE_MS = 6 * SIGN_OF_LIFE_MS;
/** A request is given time to be sent at no more than this speed. */
const SLOWEST_BYTES_PER_MS = 20;

function tokenFromEnvironment(): string {
  const token = Deno.env.get("GPU_BROKER_TOKEN")?.trim() ?? "";
  if (/^[!-~]{0,200}$/.test(token)) return token;
  throw new BrokerError("UNAUTHENTICATED", "GPU_BROKER_TOKEN holds more than a token.", {
    hint: "Set it to the one word that `gpubroker token create` printed.",
  });
}

function noToken(): BrokerError {
  return new BrokerError("UNAUTHENTICATED", "GPU_BROKER_TOKEN is not set, and the server needs a token.", {
    hint: "Set it to the one that the server's administrator has made for you.",
  });
}

/** The innermost cause says most, as with "Connection refused". */
function reasonOf(error: unknown): string {
  const cause = error instanceof Error && error.cause ? error.cause : error;
  return messageOf(cause).replace(/^.*? for url \(.*?\): /, "").replace(/^client error \(\w+\): /, "");
}

/** A failure that may pass. `refusal` is what the caller gets if it does not. */
class TryAgain extends Error {
  constructor(readonly refusal: BrokerError) {
    super(refusal.message);
  }
}

/** Aborts a request from which nothing has come for too long. One timer serves all its reads, of which a download has many. */
class Silence {
  readonly #controller = new AbortController();
  readonly signal = this.#controller.signal;
  #limit = Infinity;
  readonly #timer = setInterval(() => {
    if (performance.now() > this.#limit) this.#controller.abort(new Error("it has gone silent"));
  }, 1000);

  /** Something must come within this time. With Infinity, the wait is ours and not the server's. */
  expectWithin(ms: number): void {
    this.#limit = performance.now() + ms;
  }

  end(): void {
    clearInterval(this.#timer);
  }
}

export class Connection {
  hasAnswered = false;

  constructor(readonly server: string) {}

  unreachable(why: string): BrokerError {
    const hint = /certificate|UnknownIssuer/i.test(why)
      ? "If the lab signs its own certificates, set DENO_CERT to the file with its authority's."
      : "Check that address, and your network or VPN. Jobs on the server go on.";
    return new BrokerError("SERVER_UNREACHABLE", `${this.server} did not answer: ${why}.`, {
      hint,
      retryAfterSeconds: 5,
    });
  }

  /** The tool's result. If that has a `body`, the caller must read it to its end or leave the loop over it. */
  async send<Result>(tool: string, sending: Sending): Promise<Result> {
    let failingSince: number | undefined;
    for (let pauseMs = 50;; pauseMs = Math.min(2000, 2 * pauseMs)) {
      try {
        return await this.#sendOnce(tool, sending) as Result;
      } catch (error) {
        if (!(error instanceof TryAgain)) throw error;
        failingSince ??= Date.now();
        const patienceMs = PATIENCE_MS[this.hasAnswered ? "known" : "unknown"];
        const mayHaveActed = error.refusal.code === "SERVER_UNREACHABLE";
        if (mayHaveActed && sending.mayRepeat === false) {
          const hint = "It may have been done all the same. Look at how it stands before you repeat it.";
          throw BrokerError.from({ ...error.refusal.body, hint });
        }
        if (sending.signal?.aborted || Date.now() - failingSince > patienceMs) throw error.refusal;
        await sleep(pauseMs, sending.signal);
      }
    }
  }

  /** A body that breaks off just ends. Each kind has a mark by which its reader knows that it is whole. */
  async *#partsOf(body: ReadableStream<Uint8Array>, silence: Silence): AsyncGenerator<Uint8Array> {
    const reader = body.getReader();
    try {
      while (true) {
        silence.expectWithin(SILENCE_MS);
        const { value } = await reader.read();
        if (!value) return;
        silence.expectWithin(Infinity);
        yield value;
      }
    } catch {
      return;
    } finally {
      silence.end();
      reader.cancel().catch(() => {});
    }
  }

  /** For an answer that is not from a gpubroker that serves remote clients. */
  #strangerError({ status, headers }: Response): Error {
    if (status >= 500 || status === 429) return new TryAgain(this.unreachable(`a proxy there says HTTP ${status}`));
    if (status === 413) {
      return new BrokerError("LIMIT_EXCEEDED", `A proxy at ${this.server} has refused the size of a request.`, {
        hint: "Its administrator must allow 40 MB under /api/. In nginx, that is client_max_body_size.",
      });
    }
    const moved = headers.get("location");
    if (moved) {
      return new BrokerError(
        "INVALID_ARGUMENT",
        `${this.server} redirects to ${URL.parse(moved, this.server)?.origin}.`,
        {
          hint: "A token is never sent on. If you trust that address, name it in GPU_BROKER_SERVER.",
        },
      );
    }
    const message =
      `${this.server} answers HTTP ${status} under /api/, so it is no gpubroker that serves remote clients.`;
    return new BrokerError("VERSION_MISMATCH", message, {
      hint:
        `Check the address. If it is right, the server must be upgraded to ${VERSION}, and a proxy must pass /api/ on.`,
    });
  }

  async #sendOnce(
    tool: string,
    { input, upload_id, is_repeated, payload, signal, onProgress }: Sending,
  ): Promise<object> {
    const line = jsonLine({ input, upload_id, is_repeated } satisfies ApiRequest);
    const body = payload ? joinBytes([line, payload]) : line;
    const [token, silence] = [tokenFromEnvironment(), new Silence()];
    const headers = { [VERSION_HEADER]: VERSION, ...token ? { Authorization: `Bearer ${token}` } : {} };
    const request = {
      method: "POST",
      headers,
      body,
      redirect: "manual",
      signal: eitherSignal(signal, silence.signal),
    } as const;
    silence.expectWithin(SILENCE_MS + body.length / SLOWEST_BYTES_PER_MS);
    const response = await fetch(this.server + API_PATH + tool, request).catch((error) => {
      silence.end();
      throw new TryAgain(this.unreachable(reasonOf(error)));
    });
    const version = response.headers.get(VERSION_HEADER);
    if (version !== VERSION) {
      silence.end();
      await response.body?.cancel().catch(() => {});
      throw version === null ? this.#strangerError(response) : versionMismatch(version, VERSION);
    }
    this.hasAnswered = true;
    const reader = new LineReader(this.#partsOf(response.body!, silence));
    let last = await reader.line<ApiLine>();
    for (; last && "progress" in last; last = await reader.line<ApiLine>()) onProgress?.(last.progress);
    if (!last) throw new TryAgain(this.unreachable("its answer was cut off"));
    if ("result" in last && last.has_body) return { ...last.result, body: reader.rest() };
    // Reading to the end lets the connection serve the next request.
    await reader.line();
    if ("result" in last) return last.result;
    const refusal = response.status === 401 && !token ? noToken() : BrokerError.from(last.error);
    throw response.status === 429 ? new TryAgain(refusal) : refusal;
  }
}
