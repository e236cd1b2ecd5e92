import { dirname } from "node:path";
import type { LineReader } from "../base/lines.ts";
import { removeIfExists } from "../base/paths.ts";
import type { FileHead, FileTail } from "../jobs/report/send_files.ts";
import { writeAll } from "../workspace/sync/download.ts";
import { hashOf } from "../workspace/sync/local_files.ts";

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
  let received = offset;
  while (received < size) {
    const part = await reader.upTo(size - received);
    if (!part) return "cut";
    hash.update(part);
    writeAll(file, part);
    received += part.length;
    onBytes(part.length);
  }
  const tail = await reader.line<FileTail>();
  if (!tail) return "cut";
  if (tail.hash !== hash.digest("hex")) {
    removeIfExists(partial);
    return "wrong";
  }
  // The file is not flushed, which would double the time, because the server keeps its copy.
  file.utimeSync(new Date(), new Date(changed_at));
  return tail;
}
