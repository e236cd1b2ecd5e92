import { join, relative } from "node:path";
import { isHomeOrTop, realPath, statOf } from "../base/paths.ts";
import { quote } from "../base/text.ts";
import { BrokerError, invalidArgument, orError } from "../errors/error.ts";
import type { Entry } from "../jobs/request.ts";
import { type EntryInput, resolveEntry } from "../jobs/submit/entry.ts";
import { ranFromElsewhere } from "../jobs/submit/retry.ts";
import type { CodeRules } from "../policy/code_rules.ts";
import { isInside, isUnder, toPlace } from "../policy/place.ts";
import { treeOnDisk } from "../workspace/snapshot/code_tree.ts";

/** Turns a launch's input, which names this machine's files, into one that means the same on the server. */

export interface LaunchInput extends EntryInput {
  inputs?: string[];
  output_file?: string;
}

const IN_A_JOBS_FOLDER = /(^|\/)job-\d{8}T\d{6}Z-[a-z2-9]{10}(\/|$)/;

export function checkIsCheckout(root: string): void {
  if (!isHomeOrTop(root) && statOf(root)?.isDirectory) return;
  throw invalidArgument(`${root} is not a project, so it is not sent.`, "Launch from the project's own folder.");
}

/** A retry runs this checkout's code under the job's id. Refuses while the job's own checkout is on this machine. */
export function retryWarnings(root: string, id: string, { uploadedFrom }: { uploadedFrom?: string }): string[] {
  if (uploadedFrom !== undefined && realPath(uploadedFrom) === root) return [];
  if (uploadedFrom !== undefined && statOf(uploadedFrom)) throw ranFromElsewhere(id, uploadedFrom);
  return [`It ran the code of ${uploadedFrom ?? "the server's own folder"} before, and now runs that of ${root}.`];
}

function fromTop({ root }: CodeRules, written: string): string {
  return /^[/~]/.test(written) && isInside(toPlace(written, root)) ? toPlace(written, root) : written;
}

/** The server has only its own copy of a write root, which may hold another file of the same name. */
function checkedInput(rules: CodeRules, written: string): string {
  const place = toPlace(written, rules.root);
  const isHere = isInside(place) && isUnder(place, rules.settings.write_roots) && statOf(join(rules.root, place));
  if (!isHere || IN_A_JOBS_FOLDER.test(place)) return fromTop(rules, written);
  throw invalidArgument(
    `The input ${quote(place)} is on this machine, and only code is sent to the server.`,
    "Name the job that made it, or have it put in one of the server's data_roots.",
  );
}

export function inputForServer<Input extends LaunchInput>(rules: CodeRules, input: Input): Input {
  const { script_path, output_file, inputs } = input;
  const script = script_path && fromTop(rules, script_path);
  // A link to the script may be one that git ignores.
  const real = script && isInside(script) ? relative(rules.root, realPath(join(rules.root, script))) : script;
  return {
    ...input,
    script_path: real?.startsWith("../") ? script : real,
    output_file: output_file && fromTop(rules, output_file),
    inputs: inputs?.map((written) => checkedInput(rules, written)),
  };
}

/** What the launch starts from, so that it is sent even if git ignores it. Only the server refuses a launch. */
export async function likelyEntry(rules: CodeRules, input: EntryInput): Promise<Entry | undefined> {
  const entry = await orError(resolveEntry(rules, treeOnDisk(rules.root), input));
  return entry instanceof BrokerError ? undefined : entry;
}
