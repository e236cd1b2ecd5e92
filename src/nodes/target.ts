import { resolve } from "node:path";
import { keyOf } from "../base/hash.ts";
import { expandHome, homeFolder, statOf } from "../base/paths.ts";
import { splitProviderId } from "../base/providers.ts";
import { nearestWords, suggestion } from "../base/suggest.ts";
import { quote } from "../base/text.ts";
import { BrokerError, type ErrorBody, invalidArgument, policyDenied } from "../errors/error.ts";
import { cloudFor } from "../policy/cloud.ts";
import type { Policy } from "../policy/parse.ts";
import { DESTINATION, type SlurmSettings } from "../policy/schema.ts";
import { tomlLine } from "../policy/toml.ts";
import { inventories, localUser } from "./inventory.ts";

/** What the environment says about logins and interpreters. A job keeps what held when it was submitted. */
export interface Access {
  sshConfig?: string;
  sshKey?: string;
  /** The key is to be used alone, as gpu-mcp did, rather than ahead of the user's other keys. */
  sshKeyOnly?: boolean;
  sshAgent?: string;
  user?: string;
  python?: string;
  /** CUDA_VISIBLE_DEVICES, which limits the GPUs of this machine. Empty means none. */
  visibleDevices?: string;
}

export interface SshLogin extends Omit<Access, "python" | "visibleDevices"> {
  destination: string;
  /** `-o` settings. */
  options?: Record<string, string>;
}

/** All that is needed to reach a helper. Runs keep theirs, so that they stay reachable whatever the policy becomes. */
export interface Address {
  /** Null for this machine. */
  ssh: SshLogin | null;
  stateDir: string | null;
  /** The host's own folder below `stateDir`; `{host}` stands for its name. */
  folder: string;
  /** For a demo node: one "uuid|name|MiB" a line. */
  simulatedGpus?: string;
}

/** Local, SSH, rented and demo nodes differ only in this data. */
export interface Target {
  id: string;
  kind: "local" | "ssh" | "demo" | "rental" | "slurm";
  address: Address;
  python?: string;
  shared?: boolean;
  gpuIndices?: number[];
  /** For this machine: the submitter's CUDA_VISIBLE_DEVICES. Other hosts report their login's. */
  visibleDevices?: string;
  /** The policy does without Landlock here. */
  confinement?: "python";
  /** It is no part of the address, so that a change leaves runs and connections as they are. */
  connectTimeoutSec?: number;
  slurm?: SlurmSettings;
  /** For a rental: what one GPU costs, and the epoch ms past which nothing runs there. */
  billing?: { usdPerGpuHour: number; until: number | null };
  /** Why it cannot take work now. */
  notReady?: ErrorBody;
}

export const DEDICATED_KEYS = ["~/.ssh/gpu_mcp_key", "~/.ssh/gpubroker_key"];

export function accessFromEnvironment(): Access {
  const variable = (name: string): string | undefined => Deno.env.get(name) || undefined;
  const path = (name: string): string | undefined => variable(name) && resolve(expandHome(variable(name)!));
  const namedKey = path("GPU_MCP_SSH_KEY");
  return {
    sshConfig: path("GPU_BROKER_SSH_CONFIG"),
    sshKey: namedKey ??
      [...inventories().map(({ key_path }) => key_path), ...DEDICATED_KEYS].map((key) => expandHome(key)).find((key) =>
        statOf(key)
      ),
    sshKeyOnly: namedKey !== undefined,
    sshAgent: variable("SSH_AUTH_SOCK"),
    user: variable("GPU_MCP_USER"),
    python: variable("GPU_MCP_PYTHON"),
    visibleDevices: Deno.env.get("CUDA_VISIBLE_DEVICES"),
  };
}

function hostPart(destination: string): string {
  return destination.slice(destination.lastIndexOf("@") + 1).toLowerCase();
}

function firstLabel(host: string): string {
  return /^[\d.]+$/.test(host) ? host : host.split(".")[0];
}

export function isThisMachine(destination: string): boolean {
  const [host, own] = [hostPart(destination), Deno.hostname().toLowerCase()];
  const user = destination.includes("@") ? destination.slice(0, destination.lastIndexOf("@")) : null;
  if (user !== null && user !== localUser()) return false;
  return /^(localhost|::1|127(\.\d+){3})$/.test(host) || host === own || host === firstLabel(own);
}

/** Whether two nodes' ids name one machine, as `gpu01` and `me@gpu01.lab.org` do. Two aliases for it do not. */
export function isSameHost(one: string, other: string): boolean {
  const [a, b] = [one, other].map((id) => isThisMachine(hostPart(id)) ? "localhost" : hostPart(id));
  // A cluster's or a rental's id has a colon, and is no host name.
  return a === b || (!a.includes(":") && (firstLabel(a) === b || a === firstLabel(b)));
}

export function loginTo(destination: string, access: Access): SshLogin | null {
  const { python: _python, visibleDevices: _devices, ...login } = access;
  return isThisMachine(destination) ? null : { destination, ...login };
}

export const DEMO_NODES: Record<string, [model: string, memoryMib: number, count: number]> = {
  "demo-a100": ["NVIDIA A100-SXM4-80GB", 81_920, 2],
  "demo-h100": ["NVIDIA H100 80GB HBM3", 81_559, 4],
  "demo-rtx4090": ["NVIDIA GeForce RTX 4090", 24_564, 1],
};

function demoTarget(id: string): Target {
  const [model, memory, count] = DEMO_NODES[id];
  // Leases are host-wide, so each user's demo gets GPUs of its own.
  const rows = Array.from(
    { length: count },
    (_, i) => `GPU-demo-${keyOf([homeFolder(), id, i], 16)}|${model}|${memory}`,
  );
  return {
    id,
    kind: "demo",
    address: { ssh: null, stateDir: null, folder: `{host}-${id}`, simulatedGpus: rows.join("\n") },
  };
}

export function targetsOf({ settings }: Policy, access: Access, { demo }: { demo: boolean }): Target[] {
  const python = settings.python ?? access.python;
  const hosts = settings.nodes.map((id): Target => {
    if (demo && Object.hasOwn(DEMO_NODES, id)) return { ...demoTarget(id), python };
    const own = Object.hasOwn(settings.hosts, id) ? settings.hosts[id] : {};
    const ssh = loginTo(id, access);
    return {
      id,
      kind: ssh ? "ssh" : "local",
      address: { ssh, stateDir: own.state_dir ?? null, folder: "{host}" },
      python: own.python ?? python,
      shared: own.shared,
      gpuIndices: own.gpu_indices,
      visibleDevices: ssh ? undefined : access.visibleDevices,
      confinement: own.confinement,
      connectTimeoutSec: own.connect_timeout_sec,
    };
  });
  const clusters = Object.entries(settings.slurm).map(([name, slurm]): Target => ({
    id: `slurm:${name}`,
    kind: "slurm",
    // Named for the cluster: a login name often stands for several machines, which share this folder.
    address: { ssh: loginTo(slurm.login, access), stateDir: slurm.state_dir ?? null, folder: `slurm-${name}` },
    python: slurm.python ?? (slurm.modules.length ? undefined : python),
    slurm,
    confinement: slurm.confinement,
    connectTimeoutSec: slurm.connect_timeout_sec,
  }));
  return [...hosts, ...clusters];
}

/** The nodes that `name` may be a slip for. Another number is another machine: gpu1 may mean gpu01, but never gpu02. */
function likelyNodes(name: string, ids: string[]): string[] {
  const shortName = (id: string): string => firstLabel(hostPart(id));
  const numbersIn = (id: string): string => (shortName(id).match(/\d+/g) ?? []).map(Number).join();
  const candidates = ids.filter((id) => numbersIn(name) === "" || numbersIn(id) === numbersIn(name));
  const nearest = nearestWords(shortName(name), candidates.map(shortName));
  return candidates.filter((id) => nearest.includes(shortName(id))).slice(0, nearest.length);
}

/** Accepts a node's id, or its full or short host name in any case. */
export function findTarget(targets: Target[], name: string): Target {
  const wanted = hostPart(name.trim());
  const ids = targets.map(({ id }) => id);
  const tests: ((target: Target) => boolean)[] = [
    ({ id }) => id === name,
    ({ id }) => hostPart(id) === wanted,
    ({ id, kind }) => firstLabel(hostPart(id)) === wanted || (kind === "rental" && id.endsWith(`:${wanted}`)),
  ];
  for (const test of name.startsWith("-") ? [] : tests) {
    const found = targets.filter(test);
    if (found.length === 1) return found[0];
    if (found.length > 1) {
      throw invalidArgument(`${quote(name)} is ambiguous.`, `Use one of: ${found.map(({ id }) => id).join(", ")}.`);
    }
  }
  const known = `The nodes are: ${ids.slice(0, 30).join(", ") || "none yet"}.`;
  if (!DESTINATION.test(name)) throw invalidArgument(`${quote(name)} is not the name of a usable node.`, known);
  const listed = targets.filter(({ kind }) => kind !== "slurm" && kind !== "rental").map(({ id }) => id);
  const likely = likelyNodes(name, ids);
  const denied = policyDenied(
    `The host ${quote(name)} is not in the policy.${suggestion(likely)} ${known}`,
    tomlLine("nodes", [...listed, name]),
  );
  if (likely.length === 0) throw denied;
  // A slip is no reason to widen the policy.
  const hint = `Use ${likely.join(" or ")}, unless ${quote(name)} is another host. ${denied.body.hint}`;
  throw BrokerError.from({ ...denied.body, hint });
}

/** Targets with the same key share a connection. */
export function connectionKey({ id, address }: Target): string {
  return JSON.stringify([id, address]);
}

/** In the order in which they are tried for a job: plain hosts, rentals, clusters. */
export function tiersOf<T extends { target: Target }>(nodes: T[]): T[][] {
  const tiers = [["local", "ssh", "demo"], ["rental"], ["slurm"]];
  return tiers.map((kinds) => nodes.filter(({ target }) => kinds.includes(target.kind)));
}

/** Whether the policy names a Python for this very node, which then needs no built environment. */
export function hasOwnPython({ settings }: Policy, { id, kind, slurm }: Target): boolean {
  if (kind === "rental") {
    return Boolean(settings.cloud && cloudFor(settings.cloud, splitProviderId(id).provider).python);
  }
  return (slurm ?? (Object.hasOwn(settings.hosts, id) ? settings.hosts[id] : {})).python !== undefined;
}
