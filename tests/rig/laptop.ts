import assert from "node:assert/strict";
import { join } from "node:path";
import { VERSION } from "../../src/base/self.ts";
import { Agent } from "./agent.ts";
import { type Any, put, type Ran } from "./util.ts";
import type { CliOptions, World } from "./world.ts";

/** A user's own machine: a home, a checkout and a token, and no policy, store, GPU or ssh config. */
export class Laptop {
  readonly checkout: string;
  readonly env: Record<string, string>;

  constructor(private readonly world: World, readonly name: string, readonly server: string, readonly token: string) {
    const home = join(world.dir, "laptops", name);
    this.checkout = join(home, "work");
    Deno.mkdirSync(this.checkout, { recursive: true });
    this.env = {
      HOME: home,
      PATH: "/usr/bin:/bin",
      GPU_BROKER_HOME: join(home, "state"),
      GPU_BROKER_STORE: "",
      GPU_BROKER_SSH_CONFIG: "",
      GPU_BROKER_SERVER: server,
      GPU_BROKER_TOKEN: token,
    };
  }

  /** With a new token of the user's name. `url` may be the server's MCP address. */
  static async of(world: World, user: string, url: string, tokenFlags: string[] = []): Promise<Laptop> {
    const { token } = await world.json(["token", "create", user, "--user", user, ...tokenFlags]);
    return new Laptop(world, user, url.replace(/\/mcp$/, ""), token);
  }

  path(...parts: string[]): string {
    return join(this.checkout, ...parts);
  }

  write(path: string, content: string | Uint8Array): string {
    put(this.path(path), content);
    return path;
  }

  /** As `World.script`, but the file is in this checkout alone. */
  script(code: string, path = "jobs/train.py"): string {
    const made = this.world.path(this.world.script(code));
    this.write(path, Deno.readFileSync(made));
    Deno.removeSync(made);
    return path;
  }

  options<More extends CliOptions>(more = {} as More): More {
    return { cwd: this.checkout, ...more, env: { ...this.env, ...more.env } };
  }

  cli(args: string[], options?: CliOptions): Promise<Ran> {
    return this.world.cli(args, this.options(options));
  }

  json(args: string[], options?: CliOptions & { code?: number }): Promise<Any> {
    return this.world.json(args, this.options(options));
  }

  async refused(code: string, args: string[], options?: CliOptions): Promise<Any> {
    const error = await this.json(args, { ...options, code: 1 });
    assert.equal(error.code, code, JSON.stringify(error));
    return error;
  }

  async agent(): Promise<Agent> {
    const command = [...this.world.command, "serve", "--stdio"];
    const agent = await Agent.overStdio(command, { ...this.world.env, ...this.env }, this.checkout);
    this.world.cleanups.push(() => agent.client.close());
    return agent;
  }

  /** A request as the client makes it, for what the client would never send. */
  post(
    tool: string,
    sent: object,
    payload: Uint8Array<ArrayBuffer> | string = "",
    version = VERSION,
  ): Promise<Response> {
    const headers = { Authorization: `Bearer ${this.token}`, "Gpubroker-Version": version };
    const body = new Blob([`${JSON.stringify(sent)}\n`, payload]);
    return fetch(`${this.server}/api/${tool}`, { method: "POST", headers, body });
  }

  /** The result or the error of such a request. */
  async api(tool: string, input: object, { payload = "", ...more }: Any = {}): Promise<Any> {
    const text = await (await this.post(tool, { input, ...more }, payload)).text();
    const last = text.split("\n").find((line) => /^\{"(result|error)"/.test(line));
    return JSON.parse(last!);
  }
}

/** A TCP proxy on loopback that counts what passes, and can hold a transfer at a chosen byte or damage it. */
export class Tap {
  readonly #listener = Deno.listen({ hostname: "127.0.0.1", port: 0 });
  readonly port = this.#listener.addr.port;
  readonly bytes = { up: 0, down: 0 };
  /** It is given each piece before that goes on, and may change it or wait. */
  onPiece?: (direction: "up" | "down", piece: Uint8Array) => unknown;

  constructor(world: World, private readonly toPort: number) {
    world.cleanups.push(() => this.#listener.close());
    this.#accept();
  }

  async #accept(): Promise<void> {
    for await (const near of this.#listener) {
      Deno.connect({ hostname: "127.0.0.1", port: this.toPort }).then(async (far) => {
        for (const end of [near, far]) end.setNoDelay(true);
        await Promise.race([this.#pass(near, far, "up"), this.#pass(far, near, "down")]).catch(() => {});
        for (const end of [near, far]) end.close();
      }, () => near.close());
    }
  }

  async #pass(from: Deno.Conn, to: Deno.Conn, direction: "up" | "down"): Promise<void> {
    const buffer = new Uint8Array(256 * 1024);
    for (let count; (count = await from.read(buffer)) !== null;) {
      this.bytes[direction] += count;
      await this.onPiece?.(direction, buffer.subarray(0, count));
      for (let sent = 0; sent < count;) sent += await to.write(buffer.subarray(sent, count));
    }
  }
}
