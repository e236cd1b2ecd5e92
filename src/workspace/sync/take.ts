import { cp } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { forEachLimited } from "../../base/async.ts";
import { sum } from "../../base/collections.ts";
import { keyOf } from "../../base/hash.ts";
import { isWithin, removeIfExists, stampOf, statOf, upwardFrom } from "../../base/paths.ts";
import { controlHostName } from "../../base/state_folder.ts";
import { quote, shorten } from "../../base/text.ts";
import { BrokerError, messageOf, toBrokerError } from "../../errors/error.ts";
import type { Channel } from "../../nodes/channel/channel.ts";
import type { RemoteFile, SyncedEntry } from "../../nodes/channel/replies/files.ts";
import { contentIn, type EndReport, hasAllFiles } from "../../nodes/end_reports.ts";
import { download, saveWhole } from "./download.ts";
import {
  CHUNK_BYTES,
  conflictName,
  contentOf,
  escapedName,
  PARTIAL_FOLDER,
  rootOf,
  safeLinkTarget,
  throughRealFolders,
} from "./local_files.ts";
import type { SyncPair } from "./pair.ts";
import { checkRoom, noRoom } from "./room.ts";

/** Downloads the files that a host has listed, and puts each in its place at home. */

/** `folder` is where the host keeps the project. */
export interface Origin {
  folder: string;
  job?: { runId: string; outputDir: string };
  /** It may have brought the files along. */
  report?: EndReport;
}

/** What became of a file. "changed" is for one that changed or vanished on the host meanwhile. */
export type Taken = SyncedEntry | BrokerError | "changed" | "name too long";

export function isEntry(taken: Taken): taken is SyncedEntry {
  return typeof taken === "object" && !(taken instanceof BrokerError);
}

const FILES_IN_FLIGHT = 8;
const NOTE_AFTER_FILES = 200;
const NOTE_AFTER_BYTES = 16 * 1024 * 1024;

/** In the root itself, so that the last step is a rename within one file system. */
export function partialFolder(pair: SyncPair, root: string): string {
  return join(pair.project, root, PARTIAL_FOLDER, keyOf([controlHostName(), pair.node.id, pair.workspace], 12));
}

function failureOf({ path, size }: RemoteFile, cause: unknown): Taken {
  if (cause instanceof BrokerError) return cause;
  const { code } = cause as { code?: string };
  if (code === "ENAMETOOLONG") return "name too long";
  const error = toBrokerError(cause);
  if (error.code === "DISK_FULL") return noRoom(path, size, "this machine's disk or your quota is full");
  if (!code) return error;
  return new BrokerError("HOST_ERROR", `${quote(path)} cannot be written here: ${shorten(messageOf(cause), 200)}`, {
    hint:
      "Make that path writable. The file waits on the host, and then comes home by itself or with `gpubroker fetch`.",
  });
}

function checkWritable(folder: string): void {
  const dir = upwardFrom(folder).find((above) => statOf(above))!;
  Deno.removeSync(Deno.makeTempFileSync({ dir, prefix: PARTIAL_FOLDER }));
}

/** A folder in a write root may be another file system, to which the file has to be copied. */
async function putInPlace(partial: string, local: string, { path, size }: RemoteFile): Promise<void> {
  try {
    return Deno.renameSync(partial, local);
  } catch (error) {
    if ((error as { code?: string }).code !== "EXDEV") throw error;
  }
  checkRoom(local, { name: path, size }, size);
  const draft = join(dirname(local), `${PARTIAL_FOLDER}-${basename(partial)}`);
  try {
    await cp(partial, draft, { preserveTimestamps: true, verbatimSymlinks: true });
    Deno.renameSync(draft, local);
  } finally {
    if (statOf(draft, { follow: false })) Deno.removeSync(draft);
  }
  Deno.removeSync(partial);
}

class Taking {
  readonly results = new Map<RemoteFile, Taken>();
  #unnoted: SyncedEntry[] = [];
  #doneBytes = 0;
  /** What the downloads in flight have yet to write. */
  #promisedBytes = 0;

  constructor(private readonly pair: SyncPair, private readonly origin: Origin, private readonly totalBytes: number) {}

  /** Where the host's version goes: its own name, unless that holds something that the host did not start with. */
  async #destination(file: RemoteFile, usual: string, hash: string): Promise<{ path: string; isThere: boolean }> {
    const { pair, origin: { job } } = this;
    for (let copy = 0;; copy++) {
      const path = copy ? conflictName(usual, pair.node.id, copy) : usual;
      const known = (file.synced?.kept_as ?? file.path) === path ? file.synced : null;
      const local = await contentOf(join(pair.project, path), known);
      // A job's folder has one writer, so the host's version is the right one.
      // But a name that had to be escaped may be another file's too.
      const isOwn = job !== undefined && isWithin(file.path, job.outputDir) && local !== "not a file" &&
        escapedName(file.path) === file.path;
      if (isOwn || local === null || local === hash || local === known?.hash) return { path, isThere: local === hash };
    }
  }

  async #download(channel: Channel, file: RemoteFile, partial: string): Promise<string | null> {
    const { path, stamp, size } = file;
    const remote = { workspace: this.pair.workspace, run: this.origin.job?.runId ?? null, path, stamp, size };
    let lacking = Math.max(0, size - (statOf(partial)?.size ?? 0));
    checkRoom(partial, { name: path, size }, lacking, this.#promisedBytes);
    const content = contentIn(this.origin.report, file);
    if (content) return await saveWhole(content, partial);
    this.#promisedBytes += lacking;
    let arrived = 0;
    try {
      return await download(channel, remote, partial, (count) => {
        arrived += count;
        const stillLacking = Math.min(lacking, size - arrived);
        this.#promisedBytes -= lacking - stillLacking;
        lacking = stillLacking;
        this.pair.onProgress?.(this.#doneBytes += count, this.totalBytes);
      });
    } finally {
      this.#promisedBytes -= lacking;
    }
  }

  async #bringHome(channel: Channel, file: RemoteFile, partial: string): Promise<Taken> {
    const { project, roots, node } = this.pair;
    const { path, stamp, changed_at, synced } = file;
    const root = rootOf(path, roots)!;
    const isUnchanged = synced?.stamp === stamp;
    if (isUnchanged && !synced.kept_as && statOf(join(project, path), { follow: false })) return synced;
    const usualPath = (): string => throughRealFolders(project, root, escapedName(path), node.id);
    // Tried first, so that a large file with nowhere to go is not downloaded again and again.
    if (file.size > CHUNK_BYTES) checkWritable(join(project, dirname(usualPath())));
    let hash: string | null;
    if (file.link === null) {
      hash = await this.#download(channel, file, partial);
      if (hash === null) return "changed";
      Deno.utimeSync(partial, new Date(), new Date(file.written_at * 1000));
      if (file.executable) Deno.chmodSync(partial, Deno.statSync(partial).mode! | 0o100);
    } else {
      const target = safeLinkTarget(path, file.link, root, this.origin.folder);
      if (target === null) return { path, stamp, hash: "link:", source: null };
      hash = `link:${escapedName(target)}`;
      Deno.mkdirSync(dirname(partial), { recursive: true });
      removeIfExists(partial);
      Deno.symlinkSync(escapedName(target), partial);
    }
    const to = await this.#destination(file, usualPath(), hash);
    const local = join(project, to.path);
    Deno.mkdirSync(dirname(local), { recursive: true });
    if (to.isThere) Deno.removeSync(partial);
    else await putInPlace(partial, local, file);
    const source = stampOf(Deno.lstatSync(local));
    return { path, stamp, hash, source, changed_at, ...(to.path === path ? {} : { kept_as: to.path }) };
  }

  /** Throws only when the channel has closed. */
  async take(channel: Channel, file: RemoteFile): Promise<void> {
    const folder = partialFolder(this.pair, rootOf(file.path, this.pair.roots)!);
    const partial = join(folder, keyOf([file.path, file.stamp]));
    let taken: Taken;
    try {
      taken = await this.#bringHome(channel, file, partial);
    } catch (error) {
      if (error === channel.closedBy) throw error;
      taken = failureOf(file, error);
      if (statOf(partial, { follow: false })) removeIfExists(partial);
    }
    this.results.set(file, taken);
    if (isEntry(taken)) this.#unnoted.push(taken);
    if (this.#unnoted.length >= NOTE_AFTER_FILES || file.size > NOTE_AFTER_BYTES) await this.note();
  }

  async note(): Promise<void> {
    const entries = this.#unnoted.splice(0);
    if (entries.length === 0) return;
    try {
      await this.pair.node.link.request("note_synced", { workspace: this.pair.workspace, entries });
    } catch (error) {
      // The files are home even if a full host cannot record it. They are then just compared again next time.
      if (toBrokerError(error).code !== "DISK_FULL") throw error;
    }
  }
}

/** Smallest first. A file that cannot be read or written holds up no other. Throws when the connection is lost. */
export async function takeAll(pair: SyncPair, files: RemoteFile[], origin: Origin): Promise<Map<RemoteFile, Taken>> {
  const taking = new Taking(pair, origin, sum(files.map(({ size }) => size)));
  if (files.length <= NOTE_AFTER_FILES && origin.report && hasAllFiles(files, origin.report)) {
    const channel = await pair.node.link.channel();
    await forEachLimited(files, FILES_IN_FLIGHT, (file) => taking.take(channel, file));
    // Nobody waits for this. If the connection is cut now, the next fetch takes these files for new ones.
    taking.note().catch(() => {});
    return taking.results;
  }
  const failureCount = (): number =>
    [...taking.results.values()].filter((taken) => taken instanceof BrokerError).length;
  while (taking.results.size < files.length) {
    const rest = files.filter((file) => !taking.results.has(file)).sort((a, b) => a.size - b.size);
    const failuresBefore = failureCount();
    try {
      await pair.node.link.transfer(
        "download",
        (channel) => forEachLimited(rest, FILES_IN_FLIGHT, (file) => taking.take(channel, file)),
      );
    } catch (error) {
      // A write that fails halfway closes the channel, and the other files then need a new one.
      if (failureCount() > failuresBefore) continue;
      await taking.note().catch(() => {}); // The first error says more.
      throw error;
    }
  }
  await taking.note();
  return taking.results;
}
