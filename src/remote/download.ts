import { basename, dirname, join } from "node:path";
import { sleep } from "../base/async.ts";
import { isFullId } from "../base/ids.ts";
import { LineReader } from "../base/lines.ts";
import { entriesOf, removeIfExists, statOf } from "../base/paths.ts";
import { quote } from "../base/text.ts";
import { BrokerError, type ErrorBody, errorBody } from "../errors/error.ts";
import type { FileHead, FileLine } from "../jobs/report/send_files.ts";
import { leftOutText } from "../jobs/track/collect.ts";
import type { LeftOut } from "../nodes/channel/replies/files.ts";
import { readJobFiles } from "../tools/remote/files.ts";
import { isPlainPath } from "../workspace/snapshot/check_upload.ts";
import type { Conflict } from "../workspace/sync/fetch.ts";
import {
  conflictName,
  contentOf,
  PARTIAL_FOLDER,
  safeLinkTarget,
  throughRealFolders,
} from "../workspace/sync/local_files.ts";
import { checkRoom } from "../workspace/sync/room.ts";
import type { Connection } from "./connection.ts";
import { Journal, type Placed } from "./journal.ts";
import { receiveFile } from "./receive_file.ts";

/** Brings one job's files from the server to the checkout. It never replaces or deletes what the user has changed. */

export interface Wish {
  jobId: string;
  /** If this attempt's files have all come before, the server is not asked. */
  attempt?: number;
  /** Also brings back what was deleted here. */
  again?: boolean;
  onProgress?(done: number, total: number): void;
}

export interface Brought {
  conflicts: Conflict[];
  warnings: string[];
  /** Why none of the job's files could come. */
  lost?: ErrorBody;
}

type Listing = Awaited<ReturnType<typeof readJobFiles.run>>;

/** What a conflicting file's name says that it came from. */
const SOURCE = "server";
/** Tries in a row that bring nothing new. */
const MAX_FRUITLESS_TRIES = 5;

/** Unlike a ctime, this survives a rename, a chmod and a backup program. */
function stampAt(path: string): string | null {
  const info = statOf(path, { follow: false });
  return info && `${info.size}:${info.mtime?.getTime()}`;
}

function notTheJobs(path: string): BrokerError {
  return new BrokerError("HOST_ERROR", `The server sent ${quote(path)}, which is not in the job's folder.`, {
    hint: "Nothing was written there. Tell the server's administrator.",
  });
}

/** The server says where a job's files go, but it can name only a folder with the job's id, and logs. */
function checkPlaces({ output_dir, logs }: Listing, jobId: string): void {
  const isAllowed = (path: string): boolean => isPlainPath(path) && !/(^|\/)\.git\//i.test(path);
  if (output_dir !== null && !(isAllowed(output_dir) && basename(output_dir) === jobId && isFullId(jobId, "job"))) {
    throw notTheJobs(output_dir);
  }
  const stray = logs.find((path) => !isAllowed(path) || !/\.(log|metrics\.jsonl)$/.test(path));
  if (stray !== undefined) throw notTheJobs(stray);
}

/** One request for the files, and the placing of what it brings. */
class Round {
  readonly seen = new Set<string>();
  readonly leftOut: LeftOut[] = [];
  /** Whether any byte has come that need not come again. */
  hasGained = false;
  hasWrongHash = false;
  #done = 0;

  constructor(
    private readonly root: string,
    private readonly journal: Journal,
    private readonly listing: Listing,
    private readonly onProgress: Wish["onProgress"],
  ) {}

  /** Where a path from the server goes. It can only be the job's own, and leads through no link in the job's folder. */
  #placeOf(path: string): string {
    const { output_dir, logs } = this.listing;
    const isOutput = output_dir !== null && (path === output_dir || path.startsWith(`${output_dir}/`));
    const isPlain = path.split("/").every((name) => !["", ".", ".."].includes(name));
    if (!isPlain || !(isOutput || logs.includes(path))) throw notTheJobs(path);
    return isOutput && path !== output_dir ? throughRealFolders(this.root, output_dir, path, SOURCE) : path;
  }

  /** The first of the path's own place and the names beside it that is free, ours, or holds the same. */
  async #freePlace(path: string, content: string): Promise<string> {
    const [wanted, known] = [this.#placeOf(path), this.journal.placed.get(path)];
    for (let copy = 0;; copy++) {
      const place = copy ? conflictName(wanted, SOURCE, copy) : wanted;
      const stamp = stampAt(join(this.root, place));
      const isOurs = place === (known?.keptAs ?? path) && stamp === known?.stamp;
      if (stamp === null || isOurs || await contentOf(join(this.root, place)) === content) return place;
    }
  }

  #notePlaced(path: string, place: string, key?: string): void {
    const placed: Placed = { key, stamp: stampAt(join(this.root, place))!, keptAs: place === path ? undefined : place };
    if (JSON.stringify(placed) !== JSON.stringify(this.journal.placed.get(path))) {
      this.journal.add({ placed: path, as: placed });
    }
  }

  async #takeFile(reader: LineReader, head: FileHead): Promise<boolean> {
    const { path, key, size, offset } = head;
    const partial = this.journal.begun.get(key) ??
      join(dirname(this.#placeOf(path)), `${PARTIAL_FOLDER}-${basename(key)}`);
    const at = join(this.root, partial);
    checkRoom(at, { name: path, size }, size - offset);
    if (!this.journal.begun.has(key)) this.journal.add({ begun: key, at: partial });
    const before = this.#done;
    const received = await receiveFile(
      reader,
      head,
      at,
      (count) => this.onProgress?.(this.#done += count, this.listing.total_bytes),
    );
    this.hasWrongHash ||= received === "wrong";
    this.hasGained ||= typeof received === "object" || (received === "cut" && this.#done - before > offset);
    if (typeof received === "string") return false;
    const place = await this.#freePlace(path, received.hash);
    Deno.renameSync(at, join(this.root, place));
    this.#notePlaced(path, place, key);
    return true;
  }

  async #takeLink(path: string, sentTarget: string): Promise<void> {
    const target = safeLinkTarget(path, sentTarget, this.listing.output_dir ?? "", this.root);
    if (target === null || this.#placeOf(path) !== path) {
      this.leftOut.push({ path, reason: "a link that cannot be made here" });
      return;
    }
    const place = await this.#freePlace(path, `link:${target}`);
    const at = join(this.root, place);
    if (await contentOf(at) !== `link:${target}`) {
      Deno.mkdirSync(dirname(at), { recursive: true });
      removeIfExists(at);
      Deno.symlinkSync(target, at);
    }
    this.#notePlaced(path, place);
  }

  /** False if the stream has ended before all files have come. */
  async takeAll(): Promise<boolean> {
    await using reader = new LineReader(this.listing.body);
    for (let line; (line = await reader.line<FileLine>());) {
      if (line.kind === "end") return await reader.line() === null;
      this.seen.add(line.path);
      if (line.kind === "file" && !await this.#takeFile(reader, line)) return false;
      if (line.kind === "link") await this.#takeLink(line.path, line.target);
      if (line.kind === "left_out") this.leftOut.push(line);
      if (line.kind === "folder") {
        const folder = join(this.root, this.#placeOf(line.path));
        if (!statOf(folder, { follow: false })) Deno.mkdirSync(folder, { recursive: true });
      }
    }
    return false;
  }
}

/** Removes the folders above a deleted file that are empty, and that the server no longer has. */
function removeEmptied(root: string, path: string, seen: Set<string>): void {
  for (let folder = dirname(path); !seen.has(folder); folder = dirname(folder)) {
    const at = join(root, folder);
    if (!statOf(at, { follow: false })?.isDirectory || entriesOf(at).length) return;
    Deno.removeSync(at);
  }
}

/** Deletes what the job has deleted, such as a rotated checkpoint. Call it only once all that replaced it has come. */
function removeGone(root: string, journal: Journal, { seen }: Round, { output_dir }: Listing): void {
  for (const partial of journal.begun.values()) removeIfExists(join(root, partial));
  const isOutput = (path: string): boolean => path.startsWith(`${output_dir}/`);
  // What goes all at once, or after an attempt's end, may have been cleared away on the server. Then ours is the only copy.
  if (![...seen].some(isOutput)) return;
  for (const [path, { stamp, keptAs = path }] of journal.placed) {
    if (seen.has(path) || !isOutput(path) || journal.results.has(path)) continue;
    if (stampAt(join(root, keptAs)) === stamp) removeIfExists(join(root, keptAs));
    journal.add({ removed: path });
    removeEmptied(root, path, seen);
  }
}

function requestOf(root: string, journal: Journal, { jobId, again }: Wish): object {
  const isHere = ([path, { stamp, keptAs = path }]: [string, Placed]): boolean => stampAt(join(root, keptAs)) === stamp;
  const had = [...journal.placed].filter((entry) => (journal.completed && !again) || isHere(entry));
  return {
    job_id: jobId,
    had: had.flatMap(([, { key }]) => key ?? []),
    begun: [...journal.begun].map(([key, partial]) => [key, statOf(join(root, partial))?.size ?? 0]),
  };
}

function broughtOf({ placed }: Journal, warnings: string[]): Brought {
  return { conflicts: [...placed].flatMap(([path, { keptAs }]) => keptAs ? { path, kept_as: keptAs } : []), warnings };
}

function removedOnServer({ jobId }: Wish): ErrorBody {
  return errorBody("HOST_ERROR", `The files of ${jobId} were removed on the server before they had come here.`, {
    hint: `\`gpubroker fetch ${jobId}\` brings them if the host still has them. Otherwise, retry the job.`,
  });
}

export async function download(connection: Connection, root: string, wish: Wish): Promise<Brought> {
  using journal = await Journal.open(root, wish.jobId);
  if (journal.completed && journal.completed.attempt === wish.attempt && !wish.again) {
    return broughtOf(journal, journal.completed.warnings);
  }
  for (let fruitless = 0;;) {
    const listing = await connection.send<Listing>(readJobFiles.name, { input: requestOf(root, journal, wish) });
    checkPlaces(listing, wish.jobId);
    if (journal.completed && journal.completed.attempt !== listing.attempt) journal.add({ completed: null });
    const round = new Round(root, journal, listing, wish.onProgress);
    if (await round.takeAll()) {
      removeGone(root, journal, round, listing);
      const warnings = round.leftOut.length ? [`${leftOutText(round.leftOut)} It stays on the server.`] : [];
      const hasAny = [...journal.placed.keys()].some((path) => path.startsWith(`${listing.output_dir}/`));
      if (listing.is_removed && !hasAny) return { ...broughtOf(journal, warnings), lost: removedOnServer(wish) };
      if (listing.is_final) journal.add({ completed: { attempt: listing.attempt, warnings } });
      return broughtOf(journal, warnings);
    }
    fruitless = round.hasGained ? 0 : fruitless + 1;
    if (fruitless >= MAX_FRUITLESS_TRIES) {
      throw connection.unreachable(
        round.hasWrongHash ? "a file keeps arriving damaged" : "the download keeps breaking off",
      );
    }
    await sleep(100 * fruitless);
  }
}
