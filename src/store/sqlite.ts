import { DatabaseSync, type StatementSync } from "node:sqlite";
import { Semaphore, sleep } from "../base/async.ts";
import { BrokerError, messageOf, toBrokerError } from "../errors/error.ts";
import type { Db, Queries, TransactionOptions, Value } from "./db.ts";
import { schemaVersion } from "./migrations.ts";

const LOCK_WAIT_MS = 15_000;

export interface SqliteOptions {
  /** WAL needs shared memory, which network file systems do not give. */
  wal: boolean;
  otherHosts: string[];
}

export class SqliteDb implements Db {
  readonly dialect = "sqlite";
  readonly otherHosts: string[];
  readonly #connection: DatabaseSync;
  readonly #statements = new Map<string, StatementSync>();
  /** There is one connection, so a query from elsewhere must not land inside an open transaction. */
  readonly #turn = new Semaphore();
  readonly #direct: Queries = { query: (sql, params) => this.#execute(sql, params) };

  private constructor(readonly location: string, otherHosts: string[]) {
    this.otherHosts = otherHosts;
    this.#connection = new DatabaseSync(location);
  }

  static async open(path: string, { wal, otherHosts }: SqliteOptions): Promise<SqliteDb> {
    let db: SqliteDb | undefined;
    try {
      db = new SqliteDb(path, otherHosts);
      await schemaVersion(db, db.dialect);
      await db.query(`PRAGMA journal_mode = ${wal ? "WAL" : "TRUNCATE"}`);
      await db.query("PRAGMA synchronous = NORMAL");
      return db;
    } catch (error) {
      await db?.close();
      throw error instanceof BrokerError ? error : unavailable(path, error);
    }
  }

  query<Row>(sql: string, params?: Value[]): Promise<Row[]> {
    return this.#turn.run(() => this.#execute<Row>(sql, params));
  }

  transaction<T>(work: (tx: Queries) => Promise<T>, { durable = false }: TransactionOptions = {}): Promise<T> {
    return this.#turn.run(async () => {
      if (durable) this.#connection.exec("PRAGMA synchronous = FULL");
      try {
        await this.#execute("BEGIN IMMEDIATE");
        const result = await work(this.#direct);
        await this.#execute("COMMIT");
        return result;
      } finally {
        if (this.#connection.isTransaction) this.#connection.exec("ROLLBACK");
        if (durable) this.#connection.exec("PRAGMA synchronous = NORMAL");
      }
    });
  }

  close(): Promise<void> {
    return this.#turn.run(() => this.#connection.close());
  }

  /** Waits for a lock without blocking the event loop, as SQLite's own busy handler would. */
  async #execute<Row>(sql: string, params: Value[] = []): Promise<Row[]> {
    const giveUp = Date.now() + LOCK_WAIT_MS;
    for (let pause = 1;; pause = Math.min(pause * 1.5, 25)) {
      try {
        return this.#prepare(sql).all(...params) as Row[];
      } catch (error) {
        const message = messageOf(error);
        if (!/database is locked|locking protocol/.test(message) || Date.now() > giveUp) {
          const isAboutTheFile = /locked|locking|disk I\/O|malformed|not a database|readonly|unable to open|not open/;
          throw isAboutTheFile.test(message) ? unavailable(this.location, error) : toBrokerError(error);
        }
      }
      await sleep(pause);
    }
  }

  #prepare(sql: string): StatementSync {
    let statement = this.#statements.get(sql);
    if (!statement) {
      if (this.#statements.size > 500) this.#statements.clear();
      statement = this.#connection.prepare(sql);
      this.#statements.set(sql, statement);
    }
    return statement;
  }
}

function unavailable(path: string, cause: unknown): BrokerError {
  const hint = "Check that the folder is writable and has space, and that no suspended gpubroker holds the file. " +
    "GPU_BROKER_HOME chooses another folder, best on a local disk. Running jobs are untouched.";
  return new BrokerError("STORE_UNAVAILABLE", `Cannot use ${path}: ${messageOf(cause)}`, { hint, cause });
}
