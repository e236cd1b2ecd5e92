import type { Command } from "commander";
import { relative, resolve } from "node:path";
import { isWithin, statOf } from "../../../base/paths.ts";
import { note, styled } from "../../render/output.ts";
import type { Session } from "../../session.ts";

/** People name files from where they stand; tools name them from the project's folder. */
function fromHere(path: string): string {
  return statOf(path) ? resolve(path) : path;
}

export function inputsFromHere(flags: Record<string, unknown>): Record<string, unknown> {
  return { ...flags, inputs: (flags.inputs as string[] | undefined)?.map(fromHere) };
}

/** In a subfolder, `python train.py` would start its relative paths there, and a job does not. */
export function mentionWorkingFolder({ root: top }: Session): void {
  if (!top || top === Deno.cwd() || !isWithin(Deno.cwd(), top)) return;
  const here = relative(top, Deno.cwd());
  note(styled("yellow", `A job starts in the project's top folder, so its relative paths do not start at ${here}.`));
}

/** What the words run, as a person would type them: `train.py`, `python -m pkg.train`, `bash go.sh` or `pytest -q`. */
function entryOf(words: string[]): Record<string, unknown> {
  const isPython = /^python[\d.]*$/.test(words[0]);
  const rest = isPython ? words.slice(words[1] === "-u" ? 2 : 1) : words.slice(/^(ba)?sh$/.test(words[0]) ? 1 : 0);
  const [first = ""] = rest;
  if (isPython && first === "-m" && rest.length > 1) return { module: rest[1], args: rest.slice(2) };
  const isScript = /\.(py|sh)$/.test(first) || (rest.length === words.length && statOf(`${first}.py`)?.isFile);
  return isScript ? { script_path: fromHere(first), args: rest.slice(1) } : { command: words };
}

/** A launch's input, from the command's words and flags. */
export function launchInput(command: Command, flags: Record<string, unknown>): Record<string, unknown> {
  const words = command.args;
  const common = inputsFromHere(flags);
  // In `gpubroker run python -m pkg.train`, the -m is read as this command's own flag.
  if (flags.module) {
    const isInterpreter = /^python[\d.]*$/.test(words[0]) && Deno.args[Deno.args.indexOf(words[0]) + 1] === "-m";
    return { ...common, args: words.slice(isInterpreter ? 1 : 0) };
  }
  if (flags.command) return { ...common, args: words };
  if (words.length === 0) command.error("error: name a script, a command, or a module with -m");
  return { ...common, ...entryOf(words) };
}
