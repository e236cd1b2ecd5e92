import { type Command, InvalidArgumentError, Option } from "commander";
import { round } from "../base/collections.ts";
import { shellNameOf } from "../errors/shell_words.ts";
import { inputSchemaOf, type PropertySchema } from "../tools/input_schema.ts";
import type { AnyTool } from "../tools/tool.ts";

export function parseNumber(text: string): number {
  if (!text.trim() || !Number.isFinite(Number(text))) throw new InvalidArgumentError("It must be a number.");
  return Number(text);
}

/** A number of seconds, or one with a unit, as in 90s, 20m or 2h. */
export function parseSeconds(text: string): number {
  const [, number, unit] = /^([\d.]+)([smhd])$/.exec(text.trim()) ?? [];
  if (!unit && !Number.isFinite(Number(text))) {
    throw new InvalidArgumentError("Write it as seconds, or as 90s, 20m, 2h or 30d.");
  }
  if (!unit) return parseNumber(text);
  return round(parseNumber(number) * { s: 1, m: 60, h: 3600, d: 86_400 }[unit]!, 3);
}

export function parseAssignment(text: string): [string, string] {
  const at = text.indexOf("=");
  if (at < 1) throw new InvalidArgumentError("Write it as NAME=VALUE.");
  return [text.slice(0, at), text.slice(at + 1)];
}

export function allowedHostFlag(): Option {
  return new Option("--allowed-host <name>", "another name that clients reach it by (repeatable)")
    .argParser((name, earlier: string[] = []) => [...earlier, name]);
}

function flagFor(name: string, { type, description = "", enum: choices }: PropertySchema): Option {
  const flag = `${name === "module" ? "-m, " : ""}--${name.replaceAll("_", "-")}`;
  if (name === "rent") return new Option(`${flag} [interruptible]`, description.replace(/^true: i/, "I"));
  if (type === "boolean") return new Option(flag, description);
  if (/_sec(onds)?$/.test(name)) return new Option(`${flag} <time>`, description).argParser(parseSeconds);
  if (type === "integer" || type === "number") return new Option(`${flag} <n>`, description).argParser(parseNumber);
  if (type === "array") {
    const split = (text: string): string[] => ["hosts", "names", "after"].includes(name) ? text.split(",") : [text];
    return new Option(`${flag} <value>`, `${description} (repeatable)`).argParser((text, values: string[] = []) => {
      for (const value of split(text)) values.push(value);
      return values;
    });
  }
  if (type === "object") {
    return new Option(`${flag} <name=value>`, `${description} (repeatable)`).argParser(
      (text, values: Record<string, string> = Object.create(null)) => {
        const [key, value] = parseAssignment(text);
        values[key] = value;
        return values;
      },
    );
  }
  const option = new Option(`${flag} <value>`, description);
  if (!choices) return option;
  // The tool checks a signal's name, which it takes in several spellings.
  return name === "checkpoint_signal" ? option.choices(choices).argParser((text) => text) : option.choices(choices);
}

/**
 * Makes a tool's parameters the command's flags. The function returned gives those that were set.
 * `descriptions` replace the tool's own.
 */
export function toolFlags(
  command: Command,
  tool: AnyTool,
  { omit = [], only, descriptions = {} }: { omit?: string[]; only?: string[]; descriptions?: Record<string, string> } =
    {},
): () => Record<string, unknown> {
  const { properties } = inputSchemaOf(tool);
  const flags = Object.entries(properties)
    .filter(([name]) => only ? only.includes(name) : !omit.includes(name))
    .map(([name, { description = "", ...schema }]): [string, Option] => {
      const help = (descriptions[name] ?? description).replace(
        /\b[a-z]+_\w+/g,
        (word) => word in properties ? shellNameOf(word) : word,
      );
      const isHidden = name === "cursor" || description.startsWith("For gpu-mcp");
      return [name, flagFor(name, { ...schema, description: help }).hideHelp(isHidden)];
    });
  for (const [, flag] of flags) command.addOption(flag);
  return () =>
    Object.fromEntries(
      flags.map(([name, flag]) => [name, command.getOptionValue(flag.attributeName())]).filter(([, value]) =>
        value !== undefined
      ),
    );
}
