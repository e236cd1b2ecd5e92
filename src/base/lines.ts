import { fromUtf8, joinBytes, utf8 } from "./text.ts";

const NEWLINE = 10;

export function jsonLine(value: unknown): Uint8Array<ArrayBuffer> {
  return utf8(`${JSON.stringify(value)}\n`);
}

/** Reads a stream of JSON lines, between which raw bytes may stand. Empty lines only show that the sender is alive. */
export class LineReader {
  readonly #source: AsyncIterator<Uint8Array>;
  #unread: Uint8Array = new Uint8Array();

  constructor(source: AsyncIterable<Uint8Array>) {
    this.#source = source[Symbol.asyncIterator]();
  }

  /** False at the end of the stream. */
  async #fill(): Promise<boolean> {
    while (this.#unread.length === 0) {
      const next = await this.#source.next();
      if (next.done) return false;
      this.#unread = next.value;
    }
    return true;
  }

  #take(count: number): Uint8Array {
    const taken = this.#unread.subarray(0, count);
    this.#unread = this.#unread.subarray(taken.length);
    return taken;
  }

  /** Null if the stream ends before a whole line has come. */
  async line<Value>(): Promise<Value | null> {
    const parts: Uint8Array[] = [];
    while (await this.#fill()) {
      const end = this.#unread.indexOf(NEWLINE);
      const part = this.#take(end < 0 ? Infinity : end + 1);
      if (end !== 0 || parts.length) parts.push(part);
      if (end >= 0 && parts.length) return JSON.parse(fromUtf8(joinBytes(parts)));
    }
    return null;
  }

  /** Gives fewer than `count` only if the stream ends. */
  async *bytes(count: number): AsyncGenerator<Uint8Array> {
    while (count > 0 && await this.#fill()) {
      const part = this.#take(count);
      count -= part.length;
      yield part;
    }
  }

  /** All that is left. Leaving the loop over it lets go of the stream. */
  async *rest(): AsyncGenerator<Uint8Array> {
    await using _reader = this;
    yield* this.bytes(Infinity);
  }

  /** Lets go of the stream, whether or not it has ended. */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.#source.return?.();
  }
}
