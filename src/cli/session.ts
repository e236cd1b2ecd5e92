import { type Command, InvalidArgumentError, Option } from "commander";
import type { z } from "zod";
import { type Broker, openBroker } from "../broker/open.ts";
import { handOver } from "../broker/reconcile.ts";
import type { Caller } from "../jobs/context.ts";
import { call } from "../tools/call.ts";
import { inputSchemaOf, type PropertySchema } from "../tools/input_schema.ts";
import type { AnyTool, Tool } from "../tools/tool.ts";
import { type Line, print, printJson } from "./output.ts";

export const LOCAL_CALLER: Caller = { name: "local", via: "cli", scope: "rent" };

/** One command's use of the broker. */
export class Session {
  constructor(readonly broker: Broker, readonly json: boolean) {}

  call<Schema extends z.ZodObject, Output extends object>(
    tool: Tool<Schema, Output>,
    input: object = {},
  ): Promise<Output> {
    return call(tool, input, { broker: this.broker, caller: LOCAL_CALLER });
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

/** Adds --config and --json, and runs `action` with an open broker. */
export function withSession(command: Command, action: (session: Session) => Promise<void>): void {
  command.option("--config <file>", "the policy; default: found upward from here").option(
    "--json",
    "print one JSON value",
  );
  command.action(async () => {
    const { config, json = false } = command.optsWithGlobals();
    const broker = await openBroker({ config });
    try {
      await action(new Session(broker, json));
    } finally {
      await handOver(broker);
      await broker.close();
    }
  });
}

export function parseNumber(text: string): number {
  if (!text.trim() || !Number.isFinite(Number(text))) throw new InvalidArgumentError("It must be a number.");
  return Number(text);
}

export function parseAssignment(text: string): [string, string] {
  const at = text.indexOf("=");
  if (at < 1) throw new InvalidArgumentError("Write it as NAME=VALUE.");
  return [text.slice(0, at), text.slice(at + 1)];
}

function flagFor(name: string, { type, description = "", enum: choices }: PropertySchema): Option {
  const flag = `${name === "module" ? "-m, " : ""}--${name.replaceAll("_", "-")}`;
  if (type === "boolean") return new Option(flag, description);
  if (type === "integer" || type === "number") return new Option(`${flag} <n>`, description).argParser(parseNumber);
  if (type === "array") {
    const split = (text: string): string[] => name === "hosts" ? text.split(",") : [text];
    return new Option(`${flag} <value>`, `${description} (repeatable)`).argParser((
      text,
      earlier: string[] = [],
    ) => [...earlier, ...split(text)]);
  }
  if (type === "object") {
    return new Option(`${flag} <name=value>`, `${description} (repeatable)`)
      .argParser((text, earlier: object = {}) => ({ ...earlier, ...Object.fromEntries([parseAssignment(text)]) }));
  }
  const option = new Option(`${flag} <value>`, description);
  return choices ? option.choices(choices) : option;
}

/** Makes a tool's parameters the command's flags. The function returned gives those that were set. */
export function toolFlags(
  command: Command,
  tool: AnyTool,
  { omit = [], only }: { omit?: string[]; only?: string[] } = {},
): () => Record<string, unknown> {
  const flags = Object.entries(inputSchemaOf(tool).properties)
    .filter(([name]) => only ? only.includes(name) : !omit.includes(name))
    .map(([name, schema]) =>
      [
        name,
        flagFor(name, schema).hideHelp(name === "cursor" || /^For gpu-mcp/.test(schema.description ?? "")),
      ] as const
    );
  for (const [, flag] of flags) command.addOption(flag);
  return () =>
    Object.fromEntries(
      flags.map(([name, flag]) => [name, command.getOptionValue(flag.attributeName())]).filter(([, value]) =>
        value !== undefined
      ),
    );
}
