import { join, relative } from "node:path";
import { isHomeOrTop, readTextIfExists, writeAtomic } from "../../../base/paths.ts";
import type { ClientName } from "../../../clients/configure.ts";
import { invalidArgument } from "../../../errors/error.ts";
import type { CodeRules } from "../../../policy/code_rules.ts";
import { isInside } from "../../../policy/place.ts";

/** What `init` does alike for a policy of this machine's and for a server. */

export type Initialized = Record<"written" | "notes" | "next", string[]>;

const AFTERWARDS: Record<ClientName, string> = {
  codex: "Start Codex here, trust the project, and trust the hooks with /hooks.",
  claude: "Start Claude Code here, and trust the folder.",
  cursor: "Switch the gpubroker server on in Cursor's MCP settings.",
  vscode: "Start the gpubroker server from VS Code's list of MCP servers.",
  gemini: "Start Gemini CLI here, and trust the folder.",
  opencode: "Start opencode here.",
};

export function withIgnored(policy: Pick<CodeRules, "root" | "settings">): { path: string; text: string } {
  const path = join(policy.root, ".gitignore");
  const text = readTextIfExists(path) ?? "";
  const listed = text.split(/\r?\n/).map((line) => line.trim().replace(/^\/|\/$/g, ""));
  const { write_roots, output_roots } = policy.settings;
  const patterns = [...write_roots, ...output_roots].filter(isInside).map((root) => root.replace(/[\\*?[]/g, "\\$&"));
  const lines = [...new Set(patterns)].filter((root) => !listed.includes(root)).map((root) => `/${root}/\n`);
  return { path, text: lines.length ? `${text.replace(/(?<=[^\n])$/, "\n")}${lines.join("")}` : text };
}

export function checkIsProject(root: string): void {
  if (!isHomeOrTop(root)) return;
  throw invalidArgument(`${root} is not a project.`, "Run `gpubroker init` in the project's own folder.");
}

/** Returns the paths of those that were not as they should be. */
export function writeChanged(root: string, files: { path: string; text: string }[]): string[] {
  const changed = files.filter(({ path, text }) => text !== (readTextIfExists(path) ?? ""));
  for (const { path, text } of changed) writeAtomic(path, text);
  return changed.map(({ path }) => relative(root, path));
}

export function agentSteps(clients: ClientName[]): string[] {
  return clients.length
    ? clients.map((client) => AFTERWARDS[client])
    : ["To connect an agent, run `gpubroker init --client NAME`."];
}
