import { join } from "node:path";
import { expandHome, readTextIfExists, statOf } from "../base/paths.ts";
import { PROVIDERS } from "../base/providers.ts";
import { selfCommand } from "../base/self.ts";
import type { Policy } from "../policy/parse.ts";
import { brokerVariables } from "../policy/variables.ts";
import { TOOLS } from "../tools/all.ts";
import { addToList, type ConfigFile, JsonFile, removeFromList, TomlFile } from "./config_files.ts";
import { FORBIDDEN, HUMAN_ONLY, ONLY_A_HUMAN, RAW_REMOTE, USE_THE_TOOLS } from "./forbidden.ts";
import { addHook } from "./hook_entries.ts";
import { addOpencodePermissions } from "./opencode.ts";

export const SERVER = "gpubroker";
export const OLD_SERVER = "gpu-cluster-mcp";

/** Where each client keeps a project's servers, and its time-out for a call, if it has one. */
export const CLIENTS = {
  codex: { file: ".codex/config.toml", table: "mcp_servers", timeout: { key: "tool_timeout_sec", perSecond: 1 } },
  claude: { file: ".mcp.json", table: "mcpServers", timeout: { key: "timeout", perSecond: 1000 } },
  cursor: { file: ".cursor/mcp.json", table: "mcpServers", timeout: null },
  vscode: { file: ".vscode/mcp.json", table: "servers", timeout: null },
  gemini: { file: ".gemini/settings.json", table: "mcpServers", timeout: { key: "timeout", perSecond: 1000 } },
  opencode: { file: "opencode.json", table: "mcp", timeout: { key: "timeout", perSecond: 1000 } },
};
export type ClientName = keyof typeof CLIENTS;

// deno-fmt-ignore
const FORWARDED = [
  "SSH_AUTH_SOCK", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "GPU_BROKER_HOME", "GPU_BROKER_STORE", "GPU_BROKER_SECRET",
  "GPU_BROKER_SECRET_PREVIOUS", "GPU_BROKER_SSH_CONFIG", "GPU_MCP_PYTHON", "GPU_MCP_USER", "GPU_MCP_SSH_KEY",
  ...Object.values(PROVIDERS).flatMap(({ keyVariables, urlVariable }) => [...keyVariables, urlVariable]),
  "HTTPS_PROXY", "NO_PROXY", "DENO_DIR",
];
const WEEK_SEC = 604_800;
/** A human may take minutes to answer an approval question. */
const TIMEOUT_MARGIN_SEC = 600;

/** The file with a client's servers. opencode also reads a file with comments, which wins over the plain one. */
export function serversFile(client: ClientName, root: string): string {
  return client === "opencode" && statOf(join(root, "opencode.jsonc")) ? "opencode.jsonc" : CLIENTS[client].file;
}

export function openConfig(root: string, name: string): ConfigFile {
  return name.endsWith(".toml") ? new TomlFile(join(root, name)) : new JsonFile(join(root, name));
}

/** What an agent's client is set up for: a policy on this machine, or a checkout that works through a server. */
export interface Setup {
  root: string;
  /** What `serve --stdio` is given as --config. */
  config: string;
  syncTimeoutSec: number;
  /** The variables that the client must pass on, by whether a reference to them can be written now. */
  variables: { present: string[]; absent: string[] };
  server?: string;
}

export function setupOfPolicy({ root, path, settings }: Policy): Setup {
  return { root, config: path, syncTimeoutSec: settings.sync_timeout_sec, variables: brokerVariables(settings) };
}

export function setupOfServer(root: string, server: string, syncTimeoutSec: number): Setup {
  const trust = ["DENO_CERT", "DENO_TLS_CA_STORE"].filter((name) => Deno.env.has(name));
  return {
    root,
    config: root,
    syncTimeoutSec,
    server,
    variables: { present: ["GPU_BROKER_TOKEN", ...trust], absent: [] },
  };
}

function registerServer(client: ClientName, setup: Setup): ConfigFile {
  const { table, timeout } = CLIENTS[client];
  const file = openConfig(setup.root, serversFile(client, setup.root));
  const at = (...keys: string[]): string[] => [table, SERVER, ...keys];
  const variables = client === "opencode" ? "environment" : "env";
  const old = file.get([table, OLD_SERVER]) as { env?: object; environment?: object; env_vars?: string[] } | undefined;
  const commandLine = [...selfCommand(), "serve", "--stdio", "--config", setup.config];
  if (client === "vscode" || client === "claude") file.set(at("type"), "stdio");
  if (client === "opencode") {
    file.set(at("type"), "local");
    file.set(at("command"), commandLine);
  } else {
    file.set(at("command"), commandLine[0]);
    file.set(at("args"), commandLine.slice(1));
  }
  if (timeout) {
    const needed = (setup.syncTimeoutSec + TIMEOUT_MARGIN_SEC) * timeout.perSecond;
    file.set(at(timeout.key), Math.max(needed, Number(file.get(at(timeout.key)) ?? 0)));
  }
  const fillIn = (keys: string[], value: unknown): void =>
    file.get(keys) === undefined ? file.set(keys, value) : undefined;
  for (const [variable, value] of Object.entries(old?.[variables] ?? {})) fillIn(at(variables, variable), value);
  const serverAt = at(variables, "GPU_BROKER_SERVER");
  if (setup.server || file.get(serverAt) !== undefined) file.set(serverAt, setup.server);
  const { present, absent } = setup.variables;
  if (client === "codex") {
    fillIn(at("startup_timeout_sec"), 30);
    // Only Codex drops CUDA_VISIBLE_DEVICES. A reference to it would turn an unset one into an empty one, which means no GPU.
    addToList(file, at("env_vars"), [
      ...old?.env_vars ?? [],
      ...FORWARDED,
      "CUDA_VISIBLE_DEVICES",
      ...present,
      ...absent,
    ]);
    for (const tool of TOOLS) fillIn(at("tools", tool.name, "approval_mode"), tool.destructive ? "prompt" : "approve");
  } else if (client !== "claude" && client !== "opencode") {
    // Those two pass on their whole environment. For the others only references are written, never values, and only to
    // variables that are set: an unset one stays literal.
    const reference = (variable: string): string => client === "gemini" ? `\${${variable}}` : `\${env:${variable}}`;
    const needed = [...FORWARDED.filter((variable) => Deno.env.has(variable)), ...present];
    for (const variable of needed) fillIn(at("env", variable), reference(variable));
  }
  file.set([table, OLD_SERVER], undefined);
  return file;
}

function addHooks(file: JsonFile, onStop: object): JsonFile {
  addHook(file, "PreToolUse", { timeout: 10 });
  addHook(file, "PostToolUse", { timeout: 10 });
  addHook(file, "Stop", { timeout: WEEK_SEC, ...onStop });
  return file;
}

function codexRules(root: string): Pick<ConfigFile, "path" | "text"> {
  const path = join(root, ".codex/rules/gpubroker.rules");
  const rule = (pattern: unknown[], why: string): string =>
    `prefix_rule(pattern = ${JSON.stringify(pattern)}, decision = "forbidden", justification = "${why}")\n`;
  const rules = rule([RAW_REMOTE], USE_THE_TOOLS) +
    rule(["gpubroker", HUMAN_ONLY], ONLY_A_HUMAN);
  return { path, text: readTextIfExists(path) ?? rules };
}

function claudeSettings(root: string): JsonFile {
  const file = addHooks(new JsonFile(join(root, ".claude/settings.json")), { asyncRewake: true });
  const named = (destructive: boolean): string[] =>
    TOOLS.filter((tool) => Boolean(tool.destructive) === destructive).map(({ name }) => `mcp__${SERVER}__${name}`);
  const humanOnly = HUMAN_ONLY.map((name) => `Bash(gpubroker ${name}${name === "destroy" ? " *--force" : ""}*)`);
  addToList(file, ["permissions", "allow"], named(false));
  addToList(file, ["permissions", "ask"], named(true));
  addToList(file, ["permissions", "deny"], [...RAW_REMOTE.map((name) => `Bash(${name} *)`), ...humanOnly]);
  addToList(file, ["enabledMcpjsonServers"], [SERVER]);
  return file;
}

/** The files as they should be. Nothing is written here, so that a fault in one file leaves all as they were. */
export function clientFiles(client: ClientName, setup: Setup): Pick<ConfigFile, "path" | "text">[] {
  const { root } = setup;
  const servers = registerServer(client, setup);
  switch (client) {
    case "codex":
      return [servers, addHooks(new JsonFile(join(root, ".codex/hooks.json")), {}), codexRules(root)];
    case "claude":
      return [servers, claudeSettings(root)];
    case "gemini": {
      const settings = servers as JsonFile;
      addHook(settings, "BeforeTool", { name: SERVER }, "run_shell_command");
      // An earlier init wrote these. Gemini CLI reads them as names of tools, so they forbid nothing.
      removeFromList(settings, ["tools", "exclude"], FORBIDDEN.map((command) => `run_shell_command(${command})`));
      return [settings];
    }
    case "opencode":
      addOpencodePermissions(servers, TOOLS.filter((tool) => tool.destructive).map(({ name }) => `${SERVER}_${name}`));
      return [servers];
    case "cursor": {
      const rules = new JsonFile(join(root, ".cursor/cli.json"));
      rules.set(["permissions", "allow"], rules.get(["permissions", "allow"]) ?? []);
      addToList(
        rules,
        ["permissions", "deny"],
        FORBIDDEN.map((command) => `Shell(${command.replace(/ (.*)/, ":$1*")})`),
      );
      return [servers, rules];
    }
    case "vscode": {
      // VS Code cannot forbid a command. It can be made to ask every time.
      const settings = new JsonFile(join(root, ".vscode/settings.json"));
      for (const command of FORBIDDEN) settings.set(["chat.tools.terminal.autoApprove", command], false);
      return [servers, settings];
    }
  }
}

/** gpu-mcp's hook blocks every tool once it no longer knows the policy, and it may be in files that are not ours to edit. */
export function oldHookFiles(root: string): string[] {
  const names = [".codex/hooks.json", ".codex/config.toml", ".claude/settings.json", ".claude/settings.local.json"];
  return [...new Set([root, expandHome("~")])].flatMap((folder) => names.map((name) => join(folder, name)))
    .filter((path) => readTextIfExists(path)?.includes("gpu_mcp_policy_hook"));
}
