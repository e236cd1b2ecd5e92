import { join } from "node:path";
import type { Notifier } from "../base/async.ts";
import { keyOf } from "../base/hash.ts";
import { Link } from "./channel/link.ts";
import { LoginRefusals } from "./channel/login_refusals.ts";
import type { Connection } from "./connection.ts";
import { EndReports } from "./end_reports.ts";
import { GpuReader } from "./gpus/reader.ts";
import type { Node } from "./node.ts";
import { DirectRunner } from "./runners/direct/runner.ts";
import type { Runner } from "./runners/runner.ts";
import { SlurmRunner } from "./runners/slurm/runner.ts";
import { connectionKey, type SshLogin, type Target } from "./target.ts";

const IDLE_MS = 15 * 60_000;

interface Entry {
  connection: Connection;
  usedAt: number;
  closing: AbortController;
}

function runnerFor(target: Target, connection: Connection): Runner {
  return target.slurm
    ? new SlurmRunner(target.id, target.slurm, connection.link)
    : new DirectRunner(target, connection);
}

function close({ connection, closing }: Entry): void {
  closing.abort();
  connection.link.close();
}

/** One connection for each address. It is made on first use, kept warm, and closed when it has long been idle. */
export class Fleet {
  readonly #entries = new Map<string, Entry>();
  readonly #evictor: ReturnType<typeof setInterval>;
  #askedAt = 0;

  /** `changes` is notified on every hint from any node. */
  constructor(
    private readonly changes: Notifier,
    private readonly stateFolder: string,
    private readonly loginTo: (target: Target) => Promise<SshLogin | null>,
  ) {
    this.#evictor = setInterval(() => this.evictIdleSince(Date.now() - IDLE_MS), 60_000);
    Deno.unrefTimer(this.#evictor);
  }

  node(target: Target): Node {
    const key = connectionKey(target);
    const entry = this.#entries.get(key) ?? this.#connect(target);
    entry.usedAt = Date.now();
    // A run that began before the policy set a time-out has none of its own.
    if (target.connectTimeoutSec) entry.connection.link.connectTimeoutSec = target.connectTimeoutSec;
    this.#entries.set(key, entry);
    return { ...entry.connection, id: target.id, target, runner: runnerFor(target, entry.connection) };
  }

  /** A person or an agent has made a new request, so each login that was refused may be tried once more. */
  allowLogins(): void {
    this.#askedAt = Date.now();
  }

  /** Closes the connections that nothing has used since `time`, such as those of destroyed rentals. */
  evictIdleSince(time: number): void {
    for (const [key, entry] of this.#entries) {
      if (entry.usedAt >= time || entry.connection.link.wasUsedSince(time)) continue;
      this.#entries.delete(key);
      close(entry);
    }
  }

  close(): void {
    clearInterval(this.#evictor);
    for (const entry of this.#entries.values()) close(entry);
  }

  #connect(target: Target): Entry {
    const refusalFile = join(this.stateFolder, "refused_logins", keyOf(connectionKey(target), 24));
    const link = new Link(target, () => this.loginTo(target), new LoginRefusals(refusalFile, () => this.#askedAt));
    const connection = {
      link,
      gpus: new GpuReader(target.id, link),
      ends: new EndReports(link.events),
      hints: { count: 0 },
    };
    const closing = new AbortController();
    (async (): Promise<void> => {
      for await (const _ of runnerFor(target, connection).changes(closing.signal)) {
        connection.hints.count++;
        this.changes.notify();
      }
    })();
    return { connection, usedAt: Date.now(), closing };
  }
}
