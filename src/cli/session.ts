import type { Command } from "commander";
import { dirname } from "node:path";
import type { z } from "zod";
import { sleep } from "../base/async.ts";
import type { Broker } from "../broker/broker.ts";
import { handOver } from "../broker/keeper/reconcile.ts";
import { openBroker } from "../broker/open.ts";
import { BrokerError, orError } from "../errors/error.ts";
import { localCaller } from "../identity/caller.ts";
import { findLink } from "../remote/link.ts";
import type { RemoteBroker, RemoteCall } from "../remote/remote_broker.ts";
import { onlyOnServer } from "../remote/wire.ts";
import { call } from "../tools/call.ts";
import type { Tool } from "../tools/tool.ts";
import { type Line, print, printJson, progress } from "./render/output.ts";

export const LOCAL_CALLER = localCaller("cli");

/** Null unless the checkout works through a server. */
export async function openRemote(config: string | undefined): Promise<RemoteBroker | null> {
  const link = findLink(config, Deno.cwd());
  return link && new (await import("../remote/remote_broker.ts")).RemoteBroker(link);
}

/** One command's use of a broker, on this machine or another. */
export class Session {
  constructor(private readonly backend: Broker | RemoteBroker, readonly json: boolean) {}

  get remote(): RemoteBroker | null {
    return "server" in this.backend ? this.backend : null;
  }

  /** For what works only on the broker's own machine. Through a server, asking for it is refused. */
  get broker(): Broker {
    if ("server" in this.backend) throw onlyOnServer(this.backend.server);
    return this.backend;
  }

  /** The project's top folder on this machine, if there is one. */
  get root(): string | null {
    if (this.remote) return this.remote.root;
    return this.broker.policy.path && dirname(this.broker.policy.path);
  }

  call<Schema extends z.ZodObject, Output extends object>(
    tool: Tool<Schema, Output>,
    input: object = {},
    options: Pick<RemoteCall, "signal" | "isRepeated"> = {},
  ): Promise<Output> {
    const context = { ...options, onProgress: progress };
    if (this.remote) return this.remote.call(tool, input, context);
    return call(tool, input, { ...context, broker: this.broker, caller: LOCAL_CALLER });
  }

  /** For a command that goes on waiting while its server restarts. Null while the server is away, or once `signal` has aborted. */
  async unlessAway<Output>(calling: Promise<Output>, signal?: AbortSignal): Promise<Output | null> {
    const result = await orError(calling);
    if (!(result instanceof BrokerError)) return result;
    const isPassing = ["SERVER_UNREACHABLE", "STORE_UNAVAILABLE"].includes(result.code) && this.remote?.hasAnswered;
    if (!isPassing) throw result;
    if (!signal?.aborted) progress(`${result.code}: ${result.message}`);
    await sleep(1000, signal);
    return null;
  }

  /** For a person there is no limit on a result, so the pages of the list under `key` are joined. */
  async callForAll<Schema extends z.ZodObject, Output extends { next_cursor?: string }>(
    tool: Tool<Schema, Output>,
    input: object,
    key: keyof Output,
    limit = Infinity,
  ): Promise<Output> {
    let result = await this.call(tool, input);
    while (result.next_cursor && (result[key] as unknown[]).length < limit) {
      const left = limit - (result[key] as unknown[]).length;
      const next = await this.call(tool, {
        ...input,
        ...(Number.isFinite(limit) ? { limit: left } : {}),
        cursor: result.next_cursor,
      });
      const lists = Object.entries(result).filter(([name, list]) => Array.isArray(list) && name !== "errors");
      result = {
        ...next,
        ...Object.fromEntries(
          lists.map(([name, list]) => [name, [...list, ...next[name as keyof Output] as unknown[]]]),
        ),
      };
    }
    return result;
  }

  /** The result as JSON if that was asked for, and as `lines` otherwise. */
  report<T>(result: T, lines: (result: T) => Line[]): void {
    if (this.json) printJson(result);
    else print(...lines(result));
  }
}

/** Adds --config and --json, and runs `action` with an open broker. `withoutStore` runs if the store cannot be opened. */
export function withSession(
  command: Command,
  action: (session: Session) => Promise<void>,
  withoutStore?: (error: BrokerError) => Promise<void>,
): void {
  command.option("--config <file>", "the policy; default: found upward from here").option(
    "--json",
    "print one JSON value",
  );
  command.action(async () => {
    const { config, json = false } = command.optsWithGlobals();
    const remote = await openRemote(config);
    if (remote) return await action(new Session(remote, json)).finally(() => remote.close());
    const broker = await orError(openBroker({ config }));
    if (broker instanceof BrokerError) {
      if (!withoutStore) throw broker;
      return await withoutStore(broker);
    }
    try {
      await action(new Session(broker, json));
    } finally {
      await handOver(broker);
      await broker.close();
    }
  });
}
