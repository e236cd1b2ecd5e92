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

  /** The next bytes, at most `count` of them. Null at the end of the stream. */
  async upTo(count: number): Promise<Uint8Array | null> {
    return await this.#fill() ? this.#take(count) : null;
  }

  /** All that is left, for another reader. */
  rest(): AsyncIterable<Uint8Array> {
    const source = this.#source;
    const next = (): Promise<IteratorResult<Uint8Array>> =>
      this.#unread.length ? Promise.resolve({ value: this.#take(Infinity) }) : source.next();
    return { [Symbol.asyncIterator]: () => ({ next, return: source.return?.bind(source) }) };
  }

  /** Lets go of the stream, whether or not it has ended. */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.#source.return?.();
  }
}
