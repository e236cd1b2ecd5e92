import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { join } from "node:path";
import { Agent } from "./agent.ts";
import { type Any, isAlive, read, until } from "./util.ts";
import type { World } from "./world.ts";

export const SECRET = "a secret of at least thirty-two bytes";

export async function agentOverHttp(
  world: World,
  url: string,
  { token, modern = false }: { token?: string; modern?: boolean } = {},
): Promise<Agent> {
  const client = new Client(
    { name: "test", version: "1" },
    modern ? { versionNegotiation: { mode: { pin: "2026-07-28" } } } : {},
  );
  const headers: Record<string, string> = token ? { Authorization: `Bearer ${token}` } : {};
  await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } }));
  world.cleanups.push(() => client.close());
  return new Agent(client);
}

/** A real `gpubroker serve --http`, on a port of its own unless `args` names one. */
export class HttpServer {
  url = "";

  private constructor(
    private readonly world: World,
    readonly child: Deno.ChildProcess,
    private readonly logFile: string,
  ) {}

  static async start(world: World, args: string[] = [], env: Record<string, string> = {}): Promise<HttpServer> {
    const logFile = join(world.dir, `server-${crypto.randomUUID()}.log`);
    const child = new Deno.Command("sh", {
      args: [
        "-c",
        `exec "$@" 2>'${logFile}'`,
        "sh",
        ...world.command,
        "serve",
        "--http",
        "--listen",
        "127.0.0.1:0",
        ...args,
      ],
      cwd: world.project,
      clearEnv: true,
      env: { ...world.env, GPU_BROKER_SECRET: SECRET, ...env },
    }).spawn();
    const server = new HttpServer(world, child, logFile);
    await until("the server listens", () => read(logFile).includes('"listening"') || !isAlive(child.pid));
    server.url = server.log().find(({ event }) => event === "listening").url;
    return server;
  }

  log(): Any[] {
    return read(this.logFile).split("\n").slice(0, -1).map((line) => JSON.parse(line));
  }

  agent(options?: { token?: string; modern?: boolean }): Promise<Agent> {
    return agentOverHttp(this.world, this.url, options);
  }

  async post(
    body: unknown,
    headers: Record<string, string> = {},
  ): Promise<{ status: number; headers: Headers; json: Any }> {
    const response = await fetch(this.url, {
      method: "POST",
      headers: { "Content-Type": "application/json", Accept: "application/json, text/event-stream", ...headers },
      body: typeof body === "string" ? body : JSON.stringify(body),
    });
    return { status: response.status, headers: response.headers, json: await response.json() };
  }

  async kill(signal: Deno.Signal = "SIGKILL"): Promise<number> {
    this.child.kill(signal);
    return (await this.child.status).code;
  }
}

export function toolCall(name: string, input: object = {}, { modern = false } = {}): object {
  const _meta = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
  };
  return {
    jsonrpc: "2.0",
    id: 1,
    method: "tools/call",
    params: { name, arguments: input, ...(modern ? { _meta } : {}) },
  };
}

export function modernHeaders(name: string): Record<string, string> {
  return { "MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": name };
}
