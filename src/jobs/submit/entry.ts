import { basename, dirname, join, relative, resolve } from "node:path";
import { expandHome, isWithin, realPath } from "../../base/paths.ts";
import { didYouMean } from "../../base/suggest.ts";
import { fromUtf8, quote } from "../../base/text.ts";
import { BrokerError, invalidArgument, policyDenied } from "../../errors/error.ts";
import type { CodeRules } from "../../policy/code_rules.ts";
import { isUnder } from "../../policy/place.ts";
import { tomlLine } from "../../policy/toml.ts";
import { environmentFiles } from "../../workspace/environment/recipe.ts";
import type { CodeTree } from "../../workspace/snapshot/code_tree.ts";
import { writtenRoots } from "../../workspace/snapshot/take.ts";
import type { Entry } from "../request.ts";

const SCRIPT = /\.(py|sh)$/;
const MAX_PATH_LENGTH = 4096;

function checkEntryAllowed(policy: CodeRules, file: string, shown: string = file): void {
  const { root, settings } = policy;
  const folders = settings.script_roots.flatMap((place) => [join(root, place), realPath(join(root, place))]);
  if (!folders.some((folder) => isWithin(join(root, file), folder))) {
    const leadsTo = file === shown ? "" : ` (which is ${quote(join(root, file))})`;
    const message = `${quote(shown)}${leadsTo} is outside script_roots: ${settings.script_roots.join(", ")}.`;
    const roots = file.startsWith("../") ? settings.script_roots : [...settings.script_roots, dirname(file)];
    throw policyDenied(message, `${tomlLine("script_roots", roots)}  # with the script in one of these`);
  }
  if (isUnder(file, writtenRoots(policy))) {
    throw invalidArgument(
      `${quote(shown)} lies in a write, output or cache root.`,
      "Move it to where the code is.",
    );
  }
}

/** Checked at submission, and again at the start. */
export function checkEntry(policy: CodeRules, { file, isCommand, shell }: Entry): void {
  const { allowed_commands, allow_subprocesses } = policy.settings;
  if (!isCommand) checkEntryAllowed(policy, file);
  else if (!allowed_commands.includes(file)) {
    const message = `The command ${quote(file)} is not in allowed_commands.${didYouMean(file, allowed_commands)}`;
    throw policyDenied(message, tomlLine("allowed_commands", [...allowed_commands, file]));
  }
  if (shell && !allow_subprocesses) {
    throw policyDenied(
      `${quote(file)} is a shell script, which starts subprocesses.`,
      tomlLine("allow_subprocesses", true),
    );
  }
}

const MAX_SHELL_SCRIPT_BYTES = 10 * 1024 * 1024;

/** By the script's first line, else bash. It is looked for on the host's PATH, since it may lie elsewhere there. */
async function shellOf(tree: CodeTree, path: string, shown: string): Promise<string[]> {
  if (tree.sizeOf(path)! > MAX_SHELL_SCRIPT_BYTES) {
    throw new BrokerError("LIMIT_EXCEEDED", `${quote(shown)} is larger than 10 MiB.`, {
      hint: "Move its data to a file.",
    });
  }
  const text = fromUtf8(await tree.read(path));
  if (/^\ufeff|^[^\n]*\r|\0/.test(text.slice(0, 4096))) {
    const message = `${quote(shown)} has Windows line endings or a byte-order mark, which a shell cannot read.`;
    throw invalidArgument(message, "Save it as UTF-8 with LF line endings, for instance with dos2unix.");
  }
  const words = /^#!(.*)/.exec(text)?.[1].trim().split(/\s+/).filter(Boolean) ?? [];
  const [program = "bash", ...options] = basename(words[0] ?? "") === "env"
    ? words.slice(words[1] === "-S" ? 2 : 1)
    : words;
  return [basename(program), ...options];
}

function siblingsOf(tree: CodeTree, path: string, root: string): string[] {
  return tree.namesIn(dirname(path)).filter((name) => SCRIPT.test(name))
    .map((name) => relative(root, join(dirname(path), name)));
}

/** The script's file, relative to the project. */
export function findScript(policy: CodeRules, tree: CodeTree, scriptPath: string): string {
  // A command's first word comes here too, and no schema has measured that.
  if (scriptPath.length > MAX_PATH_LENGTH) {
    throw invalidArgument(`${quote(scriptPath)} is too long for a path.`, "Name a script. Arguments go in args.");
  }
  const real = tree.realPath(resolve(policy.root, expandHome(scriptPath)));
  const file = relative(policy.root, real);
  // A mistyped path in the project is no reason to widen the policy.
  if (!isWithin(real, policy.root) || tree.exists(real)) checkEntryAllowed(policy, file, scriptPath);
  if (tree.sizeOf(real) === null || !SCRIPT.test(file)) {
    const inRoot = policy.settings.script_roots.map((place) => join(place, basename(real)))
      .find((path) => SCRIPT.test(path) && tree.sizeOf(join(policy.root, path)) !== null);
    const guess = inRoot ? ` Did you mean ${inRoot}?` : didYouMean(file, siblingsOf(tree, real, policy.root));
    const message = `${quote(scriptPath)} is not an existing .py or .sh file.${guess}`;
    throw invalidArgument(message, `Give a path relative to ${tree.label}. Arguments go in args.`);
  }
  return file;
}

async function resolveScript(policy: CodeRules, tree: CodeTree, scriptPath: string): Promise<Entry> {
  const file = findScript(policy, tree, scriptPath);
  return file.endsWith(".sh") ? { file, shell: await shellOf(tree, join(policy.root, file), scriptPath) } : { file };
}

function resolveModule(policy: CodeRules, tree: CodeTree, name: string): Entry {
  const parts = name.split(".");
  if (!parts.every((part) => /^[\p{L}_][\p{L}\p{N}_]*$/u.test(part))) {
    throw invalidArgument(`${quote(name)} is not a module name.`, "Write it as for `python -m`, such as jobs.train.");
  }
  const roots = policy.settings.script_roots;
  // In the order in which Python will look: the working directory comes first.
  for (const base of new Set([".", ...roots, ...roots.map(dirname), "src", ".."])) {
    if (base === ".." && parts[0] !== tree.folderName) continue;
    const stem = base === ".." ? join(policy.root, ...parts.slice(1)) : join(policy.root, base, ...parts);
    const found = [join(stem, "__main__.py"), `${stem}.py`].find((path) => tree.sizeOf(path) !== null);
    if (!found) continue;
    const file = relative(policy.root, tree.realPath(found));
    checkEntryAllowed(policy, file, name);
    return { file, module: { name, base } };
  }
  const { allowed_commands } = policy.settings;
  if (allowed_commands.includes(name)) return { file: name, isCommand: true, module: { name, base: "." } };
  throw policyDenied(
    `The module ${quote(name)} does not resolve to a file under script_roots: ${roots.join(", ")}.`,
    `${tomlLine("script_roots", roots)}  # with ${parts.join("/")}.py in one of these\n` +
      `${tomlLine("allowed_commands", [...allowed_commands, name])}  # or this, for an installed module`,
  );
}

export interface EntryInput {
  script_path?: string;
  module?: string;
  command?: string[];
  torchrun?: boolean;
}

export async function resolveEntry(policy: CodeRules, tree: CodeTree, input: EntryInput): Promise<Entry> {
  const { script_path, module, command, torchrun } = input;
  if ([script_path, module, command].filter((given) => given !== undefined).length !== 1) {
    throw invalidArgument("Give one of script_path, module and command.", 'For example: script_path "jobs/train.py".');
  }
  if (module !== undefined) return resolveModule(policy, tree, module);
  const first = script_path ?? command![0];
  if (first.endsWith(".ipynb")) {
    throw invalidArgument(
      `${quote(first)} is a notebook, which needs a program to run it.`,
      "With papermill in allowed_commands, run the command: papermill --log-output NOTEBOOK.ipynb OUT.ipynb",
    );
  }
  // A relative path is a script, perhaps a mistyped one, unless the policy allows it as a command.
  const isCommand = command && (!/^[^/].*\//.test(first) || policy.settings.allowed_commands.includes(first));
  const entry = isCommand ? { file: first, isCommand } : await resolveScript(policy, tree, first);
  if (torchrun && !entry.file.endsWith(".py")) {
    throw invalidArgument(
      "torchrun starts a Python script or module.",
      "Leave it out, and let the script or command start its ranks.",
    );
  }
  return entry;
}

/** The files that are code even if git ignores them. */
export function entryFiles({ settings }: CodeRules, entry: Entry | undefined): string[] {
  return [...(!entry || entry.isCommand ? [] : [entry.file]), ...environmentFiles(settings.environment)];
}
