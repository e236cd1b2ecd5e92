import { createHash } from "node:crypto";
import { dirname, join } from "node:path";
import { sum } from "../../base/collections.ts";
import { keyOf } from "../../base/hash.ts";
import { jsonLine } from "../../base/lines.ts";
import { entriesOf, stampOf, statOf } from "../../base/paths.ts";
import { utf8 } from "../../base/text.ts";
import { isInside, type Place } from "../../policy/place.ts";
import { CHUNK_BYTES, PARTIAL_FOLDER, readChunks, safeLinkTarget } from "../../workspace/sync/local_files.ts";
import type { Attempt } from "../attempt.ts";
import { metricsFileOf } from "../submit/request.ts";

/** Sends a job's logs and output folder from home to a client on another machine. No link is ever followed. */

export interface FileHead {
  kind: "file";
  path: Place;
  /** Names this version of the file. */
  key: string;
  size: number;
  /** The bytes from here on follow, and then a `FileTail`. */
  offset: number;
  is_executable: boolean;
  changed_at: number;
}

export interface FileTail {
  /** Of the whole file, whatever the offset. */
  hash: string;
}

export type FileLine =
  | FileHead
  /** The client has this version. */
  | { kind: "had"; path: Place }
  | { kind: "link"; path: Place; target: string }
  | { kind: "folder"; path: Place }
  | { kind: "left_out"; path: Place; reason: string }
  /** Without this, the stream was cut. */
  | { kind: "end" };

/** By key: how many bytes the client has of a file, or `true` for all of them. */
export type Had = Map<string, number | true>;

export interface SentFiles {
  /** Null if the output folder is on a host, outside the project. */
  output_dir: Place | null;
  logs: Place[];
  /** The bytes that the client does not have whole. */
  total_bytes: number;
  body: AsyncIterable<Uint8Array>;
}

type Entry = [path: Place, info: Deno.FileInfo];

/** While the start of a resumed file is hashed, the client hears from us after this many chunks. */
const CHUNKS_BETWEEN_SIGNS = 64;

function keyOfFile([path, info]: Entry): string {
  return keyOf([path, stampOf(info)], 16);
}

/** A name that is not UTF-8 cannot be opened from here. Such paths are added to `misnamed`. */
function* entriesAt(project: string, path: Place, misnamed: Place[] = []): Generator<Entry> {
  const info = statOf(join(project, path), { follow: false });
  if (!info && path.includes("\uFFFD")) misnamed.push(path);
  if (!info) return;
  yield [path, info];
  for (const { name } of info.isDirectory ? entriesOf(join(project, path)) : []) {
    if (name !== PARTIAL_FOLDER) yield* entriesAt(project, `${path}/${name}`, misnamed);
  }
}

/** Returns false if the file has gone or shrunk since it was listed. The stream must then end, and the client asks anew. */
async function* sendFile(project: string, entry: Entry, offset: number): AsyncGenerator<Uint8Array, boolean> {
  const [path, { size, mode, mtime, ino }] = entry;
  const opened = await Deno.open(join(project, path)).catch((error: Error) => error);
  if (opened instanceof Deno.errors.PermissionDenied) {
    yield jsonLine({ kind: "left_out", path, reason: "unreadable" } satisfies FileLine);
    return true;
  }
  if (opened instanceof Error) return false;
  using file = opened;
  if (file.statSync().ino !== ino) return false;
  const hash = createHash("sha256");
  let chunks = 0;
  for await (const chunk of readChunks(file, offset)) {
    hash.update(chunk);
    if (++chunks % CHUNKS_BETWEEN_SIGNS === 0) yield utf8("\n");
  }
  const facts = { is_executable: (mode! & 0o100) !== 0, changed_at: mtime?.getTime() ?? 0 };
  yield jsonLine({ kind: "file", path, key: keyOfFile(entry), size, offset, ...facts } satisfies FileLine);
  for (let left = size - offset; left > 0;) {
    // Each chunk has its own memory, because the server may still be sending the one before it.
    const chunk = new Uint8Array(Math.min(left, CHUNK_BYTES));
    const count = await file.read(chunk);
    if (count === null) return false;
    hash.update(chunk.subarray(0, count));
    yield chunk.subarray(0, count);
    left -= count;
  }
  yield jsonLine({ hash: hash.digest("hex") } satisfies FileTail);
  return true;
}

function lineOfOther(project: string, outputDir: Place, [path, info]: Entry): FileLine {
  if (info.isDirectory) return { kind: "folder", path };
  if (!info.isSymlink) return { kind: "left_out", path, reason: "no regular file" };
  const target = path !== outputDir && safeLinkTarget(path, Deno.readLinkSync(join(project, path)), outputDir, project);
  return target
    ? { kind: "link", path, target }
    : { kind: "left_out", path, reason: "a link to outside the job's folder" };
}

async function* sendAll(
  project: string,
  outputDir: Place,
  { entries, misnamed }: { entries: Entry[]; misnamed: Place[] },
  had: Had,
): AsyncGenerator<Uint8Array> {
  for (const path of misnamed) {
    yield jsonLine({ kind: "left_out", path, reason: "a name that is not UTF-8" } satisfies FileLine);
  }
  for (const entry of entries) {
    const [path, info] = entry;
    const known = info.isFile ? had.get(keyOfFile(entry)) : undefined;
    if (!info.isFile) yield jsonLine(lineOfOther(project, outputDir, entry));
    else if (known === true) yield jsonLine({ kind: "had", path } satisfies FileLine);
    else if (!(yield* sendFile(project, entry, Math.min(known ?? 0, info.size)))) return;
  }
  yield jsonLine({ kind: "end" } satisfies FileLine);
}

/** `attempts` are those of one job. */
export function sendFiles(attempts: Attempt[], had: Had): SentFiles {
  const [{ policyPath, request: { outputDir } }] = attempts;
  const project = dirname(policyPath);
  const logs = attempts.flatMap(({ request: { log } }) => [log, metricsFileOf(log)]).filter(isInside);
  const output_dir = isInside(outputDir) ? outputDir : null;
  const misnamed: Place[] = [];
  const entries = [
    ...logs.flatMap((log) => [...entriesAt(project, log).take(1)]).filter(([, { isFile }]) => isFile),
    ...output_dir ? entriesAt(project, output_dir, misnamed) : [],
  ];
  const lacking = entries.filter((entry) => entry[1].isFile && had.get(keyOfFile(entry)) !== true);
  const total_bytes = sum(lacking.map(([, { size }]) => size));
  return { output_dir, logs, total_bytes, body: sendAll(project, outputDir, { entries, misnamed }, had) };
}
