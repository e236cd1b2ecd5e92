import { dirname } from "node:path";
import { sha256 } from "../../base/hash.ts";
import { removeIfExists } from "../../base/paths.ts";
import type { Channel } from "../../nodes/channel/channel.ts";
import { hashOf } from "./local_files.ts";

const FLUSH_BYTES = 64 * 1024 * 1024;

export function writeAll(file: Deno.FsFile, bytes: Uint8Array): void {
  for (let written = 0; written < bytes.length;) written += file.writeSync(bytes.subarray(written));
}

/** Like `download`, for a file that has arrived already. */
export async function saveWhole(content: Uint8Array, partial: string): Promise<string> {
  Deno.mkdirSync(dirname(partial), { recursive: true });
  const file = Deno.createSync(partial);
  try {
    writeAll(file, content);
    await file.syncData();
  } finally {
    file.close();
  }
  return sha256(content);
}

/**
 * Completes `partial` from wherever an earlier try stopped, and returns its verified hash once it is on the disk.
 * Null if the file changed on the host meanwhile.
 */
export async function download(
  channel: Channel,
  remote: { workspace: string; run: string | null; path: string; stamp: string; size: number },
  partial: string,
  onBytes: (count: number) => void,
): Promise<string | null> {
  Deno.mkdirSync(dirname(partial), { recursive: true });
  using file = await Deno.open(partial, { read: true, write: true, create: true });
  const offset = Math.min((await file.stat()).size, remote.size);
  const hash = await hashOf(file, offset);
  let size = offset;
  // Flushed along the way through a second handle, so that little is left to wait for at the end.
  using flusher = await Deno.open(partial);
  let flushing: Promise<void> | null = null;
  onBytes(offset);
  const sent = await channel.request("send_file", { ...remote, offset }, {
    onChunk(chunk) {
      if (size + chunk.length > remote.size) return;
      writeAll(file, chunk);
      hash.update(chunk);
      size += chunk.length;
      if (size % FLUSH_BYTES < chunk.length) {
        flushing ??= flusher.syncData().catch(() => {}).finally(() => flushing = null);
      }
      onBytes(chunk.length);
    },
  }).finally(() => flushing);
  if (sent.hash !== hash.digest("hex")) {
    removeIfExists(partial);
    return null;
  }
  await file.syncData();
  return sent.hash;
}
