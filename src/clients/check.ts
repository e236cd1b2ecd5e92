import { join, resolve } from "node:path";
import { realPath, statOf } from "../base/paths.ts";
import { toBrokerError } from "../errors/error.ts";
import { inWorktreeOf } from "../policy/worktree.ts";
import {
  type ClientName,
  CLIENTS,
  OLD_SERVER,
  oldHookFiles,
  openConfig,
  SERVER,
  serversFile,
  type Setup,
} from "./configure.ts";
import { findHook } from "./hook_entries.ts";

export interface ClientFinding {
  name: string;
  fault: string | null;
  fine: string;
}

interface ServerEntry {
  /** opencode has the arguments in here too. */
  command?: string | string[];
  args?: string[];
  env?: object;
  env_vars?: string[];
  [key: string]: unknown;
}

/** The default of the two clients in which it is short. */
const SHORT_DEFAULT_SEC: Partial<Record<ClientName, number>> = { codex: 60, opencode: 60 };

function faultOf(client: ClientName, entry: ServerEntry, setup: Setup): string | null {
  const { env = {}, env_vars = [] } = entry;
  const [command = "", ...args] = [entry.command ?? "", entry.args ?? []].flat();
  if (entry.enabled === false) return "It is switched off. Remove `enabled` from its entry.";
  if (command.startsWith("/") && !statOf(command)) return `Its command ${command} does not exist.`;
  const config = args.lastIndexOf("--config") > args.indexOf("serve")
    ? args[args.lastIndexOf("--config") + 1]
    : setup.config;
  const served = inWorktreeOf(setup.root, realPath(resolve(setup.root, config ?? "")));
  if (served !== setup.config) return `It serves another policy, ${config}.`;
  const { present, absent } = setup.variables;
  const dropped = [...present, ...absent].filter((name) => !env_vars.includes(name) && !(name in env));
  return client === "codex" && dropped.length ? `It does not pass on ${dropped.join(", ")}.` : null;
}

function checkClient(client: ClientName, setup: Setup): ClientFinding[] {
  const { table, timeout } = CLIENTS[client];
  const file = serversFile(client, setup.root);
  if (!statOf(join(setup.root, file))) return [];
  const name = `repo_local_${client}_config`;
  const fix = `Run \`gpubroker init --client ${client}\`.`;
  try {
    const config = openConfig(setup.root, file);
    if (config.get([table, OLD_SERVER])) return [{ name, fault: `${file} still has ${OLD_SERVER}. ${fix}`, fine: "" }];
    const entry = config.get([table, SERVER]) as ServerEntry | undefined;
    if (!entry) return [];
    const isUnguarded = client === "gemini" && !findHook(config, "BeforeTool");
    const fault = faultOf(client, entry, setup) ?? (isUnguarded ? "It lacks the hook that forbids ssh." : null);
    const findings = [{ name, fault: fault && `${file}: ${fault} ${fix}`, fine: `${file} starts this server` }];
    const given = timeout && entry[timeout.key];
    const seconds = timeout && given !== undefined ? Number(given) / timeout.perSecond : SHORT_DEFAULT_SEC[client];
    if (seconds === undefined) return findings;
    const says = `${file} lets a call take ${seconds} s, and sync_timeout_sec is ${setup.syncTimeoutSec}`;
    return [...findings, {
      name: "timeout",
      fault: seconds > setup.syncTimeoutSec ? null : `${says}. ${fix}`,
      fine: says,
    }];
  } catch (error) {
    return [{ name, fault: `${toBrokerError(error).message}. Correct the file.`, fine: "" }];
  }
}

export function checkClients(setup: Setup): ClientFinding[] {
  return [
    ...(Object.keys(CLIENTS) as ClientName[]).flatMap((client) => checkClient(client, setup)),
    ...oldHookFiles(setup.root).filter((path) => path.startsWith(setup.root))
      .map((path) => ({ name: "old_hook", fault: `Remove the gpu_mcp_policy_hook entries from ${path}.`, fine: "" })),
  ];
}
