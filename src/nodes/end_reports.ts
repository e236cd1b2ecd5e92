import type { Notifier } from "../base/async.ts";
import type { Channel } from "./channel/channel.ts";
import type { EndQuery, EndReply } from "./channel/replies/end.ts";
import type { RemoteFile } from "./channel/replies/files.ts";

/** What a host has said of a run that has just ended. Whoever uses `collected` or `changes` takes it out. */
export interface EndReport extends Omit<EndReply, "sizes"> {
  files: Map<string, Uint8Array>;
  /** Epoch ms. All of it was found out later than this. */
  askedAt: number;
}

/** The content of a file in the report's `changes`, if it came along. */
export function contentIn(report: EndReport | undefined, { path }: RemoteFile): Uint8Array | undefined {
  return report?.files.get(`workspace/${path}`);
}

export function hasAllFiles(files: RemoteFile[], report: EndReport | undefined): boolean {
  return files.every((file) => file.link !== null || contentIn(report, file));
}

/** A run that is younger than this has no metrics worth asking for. */
const QUIET_MS = 2500;
const KEPT_MS = 5000;

/** Saves a waiting caller the round trips that follow a job's end. Without a report, the host is asked as usual. */
export class EndReports {
  /** By run id: when its report was asked for. */
  readonly #awaited = new Map<string, number>();
  readonly #arrived = new Map<string, EndReport>();

  constructor(private readonly events: Notifier) {}

  /** Call it just before the run is started on the same channel. */
  ask(channel: Channel, id: string, query: EndQuery): void {
    const askedAt = Date.now();
    this.#awaited.set(id, askedAt);
    channel.exchange("report_end", { id, ...query }).then(({ result, body }) => {
      if (!result) return;
      let offset = 0;
      const files = new Map(result.sizes.map(([name, size]) => [name, body.subarray(offset, offset += size)]));
      this.#arrived.set(id, { ...result, files, askedAt });
      Deno.unrefTimer(setTimeout(() => this.#arrived.delete(id), KEPT_MS));
    }, () => {}).finally(() => {
      this.#awaited.delete(id);
      this.events.notify();
    });
  }

  /** Whether asking about the run now would tell nothing that its report will not. */
  isDueSoon(id: string): boolean {
    return Date.now() - (this.#awaited.get(id) ?? 0) < QUIET_MS;
  }

  get(id: string): EndReport | undefined {
    return this.#arrived.get(id);
  }

  /** A part that is true only until it has been acted on. */
  take<Part extends "collected" | "changes">(id: string, part: Part): EndReport[Part] {
    const report = this.#arrived.get(id);
    const value = report?.[part];
    delete report?.[part];
    return value;
  }
}
