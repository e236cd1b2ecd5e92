import { dirname, join } from "node:path";
import { PROGRAMS } from "./needs.ts";
import { freePort, put, run } from "./util.ts";
import type { World } from "./world.ts";

export const PASSWORD = "p@ss/word-42";

/** A real PostgreSQL in a private folder, on loopback, with a password. */
export class Postgres {
  readonly port = freePort();
  readonly url = `postgres://broker:${encodeURIComponent(PASSWORD)}@127.0.0.1:${this.port}/postgres`;

  private constructor(private readonly folder: string) {}

  static async start(world: World): Promise<Postgres> {
    const postgres = new Postgres(join(world.dir, "postgres"));
    const passwordFile = put(join(postgres.folder, "password"), PASSWORD);
    if (Deno.uid() === 0) await run(["chown", "-R", "postgres", postgres.folder]);
    await postgres.#run("initdb", "--no-sync", "-U", "broker", "-A", "scram-sha-256", "--pwfile", passwordFile);
    await postgres.up();
    world.cleanups.push(() => postgres.down().catch(() => {}));
    return postgres;
  }

  #run(program: string, ...args: string[]): Promise<string> {
    const asOwner = Deno.uid() === 0 ? ["runuser", "-u", "postgres", "--"] : [];
    return run([...asOwner, join(dirname(PROGRAMS.postgres), program), "-D", join(this.folder, "data"), ...args], {
      cwd: this.folder,
    });
  }

  /** The rows as text. */
  query(sql: string): Promise<string> {
    return run([join(dirname(PROGRAMS.postgres), "psql"), "-XAtc", sql, this.url]);
  }

  /** Backs the store up as the manual says. Returns the file. */
  async dump(): Promise<string> {
    const file = join(this.folder, "store.dump");
    await run([join(dirname(PROGRAMS.postgres), "pg_dump"), "--format=custom", `--file=${file}`, this.url]);
    return file;
  }

  async restore(file: string): Promise<void> {
    const options = ["--clean", "--if-exists", "--single-transaction", `--dbname=${this.url}`];
    await run([join(dirname(PROGRAMS.postgres), "pg_restore"), ...options, file]);
  }

  async up(): Promise<void> {
    await this.#run(
      "pg_ctl",
      "-w",
      "-l",
      join(this.folder, "log"),
      "-o",
      `-c listen_addresses=127.0.0.1 -p ${this.port} -k ${this.folder}`,
      "start",
    );
  }

  /** As in a crash: connections are cut, and nothing is flushed. */
  async down(): Promise<void> {
    await this.#run("pg_ctl", "-w", "-m", "immediate", "stop");
  }
}
