import { dirname } from "node:path";
import type { LineReader } from "../base/lines.ts";
import { removeIfExists } from "../base/paths.ts";
import type { FileHead, FileTail } from "../jobs/report/send_files.ts";
import { CHUNK_BYTES, hashOf } from "../workspace/sync/local_files.ts";

/** Gathers the network's small parts into blocks, and writes one block while the next is being filled. */
class BlockWriter {
  #filling: Uint8Array;
  #spare: Uint8Array | undefined;
  #filled = 0;
  #writing: Promise<void> = Promise.resolve();

  constructor(private readonly file: Deno.FsFile, expectedBytes: number) {
    this.#filling = new Uint8Array(Math.min(CHUNK_BYTES, expectedBytes));
  }

  async #writeOut(block: Uint8Array): Promise<void> {
    for (let written = 0; written < block.length;) written += await this.file.write(block.subarray(written));
  }

  async #passOn(): Promise<void> {
    await this.#writing;
    const full = this.#filling;
    this.#writing = this.#writeOut(full.subarray(0, this.#filled));
    // A failure is thrown by the next wait for this write.
    this.#writing.catch(() => {});
    [this.#filling, this.#spare, this.#filled] = [this.#spare ?? new Uint8Array(full.length), full, 0];
  }

  async write(part: Uint8Array): Promise<void> {
    while (part.length) {
      if (this.#filled === this.#filling.length) await this.#passOn();
      const taken = part.subarray(0, this.#filling.length - this.#filled);
      this.#filling.set(taken, this.#filled);
      this.#filled += taken.length;
      part = part.subarray(taken.length);
    }
  }

  async finish(): Promise<void> {
    await this.#writing;
    await this.#writeOut(this.#filling.subarray(0, this.#filled));
  }
}

/** "cut" keeps what has come, for the next try. "wrong" has thrown it away. */
export type Received = { hash: string } | "cut" | "wrong";

/** Completes `partial` from the stream, and checks all of it against the server's hash. */
export async function receiveFile(
  reader: LineReader,
  { size, offset, is_executable, changed_at }: FileHead,
  partial: string,
  onBytes: (count: number) => void,
): Promise<Received> {
  Deno.mkdirSync(dirname(partial), { recursive: true });
  using file = Deno.openSync(partial, { read: true, write: true, create: true, mode: is_executable ? 0o777 : 0o666 });
  file.truncateSync(offset);
  const hash = await hashOf(file, offset);
  onBytes(offset);
  const writer = new BlockWriter(file, size - offset);
  let received = offset;
  for await (const part of reader.bytes(size - offset)) {
    hash.update(part);
    await writer.write(part);
    received += part.length;
    onBytes(part.length);
  }
  await writer.finish();
  const tail = received === size ? await reader.line<FileTail>() : null;
  if (!tail) return "cut";
  if (tail.hash !== hash.digest("hex")) {
    removeIfExists(partial);
    return "wrong";
  }
  // The file is not flushed, which would double the time, because the server keeps its copy.
  file.utimeSync(new Date(), new Date(changed_at));
  return tail;
}
