import { join } from "node:path";
import { keyOf } from "../base/hash.ts";
import { jsonLine } from "../base/lines.ts";
import { entriesOf, removeIfExists, statOf } from "../base/paths.ts";
import { utf8 } from "../base/text.ts";
import { writeAll } from "../workspace/sync/download.ts";
import { remoteFolder } from "./link.ts";

/** What has come to one checkout of one job's files. It is only appended to, so a download may be killed at any moment. */

export interface Placed {
  /** The server's name for this version. Links have none. */
  key?: string;
  /** Of the file that we wrote, which shows whether the user has changed it since. */
  stamp: string;
  /** Where it is, if a file of the user's stood at its own path. */
  keptAs?: string;
}

/** The job's files are all here. */
export interface Completion {
  attempt: number;
  warnings: string[];
}

type Entry =
  | { placed: string; as: Placed }
  | { removed: string }
  | { begun: string; at: string }
  | { completed: Completion | null };

function journalsFolder(): string {
  return join(remoteFolder(), "files");
}

export class Journal {
  /** By the path that the server has. */
  readonly placed = new Map<string, Placed>();
  /** By key, where each unfinished file is. */
  readonly begun = new Map<string, string>();
  completed: Completion | null = null;
  /** The paths that were here when an attempt's files had all come. */
  readonly results = new Set<string>();

  private constructor(private readonly file: Deno.FsFile) {}

  /** Waits for any other process that is bringing the same files. */
  static async open(root: string, jobId: string): Promise<Journal> {
    Deno.mkdirSync(journalsFolder(), { recursive: true, mode: 0o700 });
    const path = join(journalsFolder(), keyOf([root, jobId]));
    const journal = new Journal(Deno.openSync(path, { append: true, create: true, mode: 0o600 }));
    if (!journal.file.tryLockSync(true)) await journal.file.lock(true);
    const text = Deno.readTextFileSync(path);
    // A kill may have cut the last line short.
    if (text && !text.endsWith("\n")) writeAll(journal.file, utf8("\n"));
    for (const line of text.split("\n")) journal.#apply(parsed(line));
    return journal;
  }

  #apply(entry: Entry | null): void {
    if (!entry) return;
    if ("completed" in entry) {
      this.completed = entry.completed;
      if (entry.completed) { for (const path of this.placed.keys()) this.results.add(path); }
    } else if ("begun" in entry) this.begun.set(entry.begun, entry.at);
    else if ("removed" in entry) this.placed.delete(entry.removed);
    else {
      this.placed.set(entry.placed, entry.as);
      this.begun.delete(entry.as.key ?? "");
    }
  }

  add(entry: Entry): void {
    writeAll(this.file, jsonLine(entry));
    this.#apply(entry);
  }

  [Symbol.dispose](): void {
    this.file.close();
  }
}

function parsed(line: string): Entry | null {
  try {
    return JSON.parse(line);
  } catch {
    return null;
  }
}

export function pruneJournals(before: number): void {
  for (const { name } of entriesOf(journalsFolder())) {
    const path = join(journalsFolder(), name);
    if ((statOf(path)?.mtime?.getTime() ?? Infinity) < before) removeIfExists(path);
  }
}
