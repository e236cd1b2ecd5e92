import { keyOf } from "../base/hash.ts";
import { PROVIDER_KEY_VARIABLES } from "../base/providers.ts";
import { quote } from "../base/text.ts";
import { invalidArgument, policyDenied } from "../errors/error.ts";
import type { Settings } from "./schema.ts";
import { tomlLine } from "./toml.ts";

const SET_BY_THE_BROKER = /^(GPU_BROKER_\w*|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|TMPDIR|GPU_MCP_WRITE_ROOTS)$/;
const BROKER_SECRET = new RegExp(`^(GPU_BROKER_(SECRET\\w*|STORE|TOKEN)|${PROVIDER_KEY_VARIABLES.join("|")})$`);

function matchesGlob(name: string, glob: string): boolean {
  return new RegExp(`^${[...glob].map((c) => c === "*" ? ".*" : c === "?" ? "." : RegExp.escape(c)).join("")}$`).test(
    name,
  );
}

export function checkEnvAllowed({ allowed_env }: Settings, env: Record<string, string>): void {
  for (const name of Object.keys(env)) {
    if (SET_BY_THE_BROKER.test(name)) {
      throw invalidArgument(
        `${name} is set by gpubroker.`,
        "Remove it from env. GPUs are chosen with gpu_index or gpu_count.",
      );
    }
    if (!allowed_env.some((glob) => matchesGlob(name, glob))) {
      throw policyDenied(`A launch may not set ${quote(name)}.`, tomlLine("allowed_env", [...allowed_env, name]));
    }
  }
}

export interface PolicyVariables {
  plain: Record<string, string>;
  /** Forwarded from this process. They are never stored. */
  secrets: Record<string, string>;
  /** The broker's variables that the policy forwards, by whether this process has them. */
  present: string[];
  absent: string[];
  /** The variables that a run goes without, each with the broker's variable that it would be set from. */
  unset: [name: string, source: string][];
}

/** The `env` tables of the policy's hosts and clusters, by node id. */
function nodeTables({ hosts, slurm }: Settings): Map<string, Settings["env"]> {
  return new Map([
    ...Object.entries(hosts).map(([id, { env = {} }]) => [id, env] as const),
    ...Object.entries(slurm).map(([name, { env = {} }]) => [`slurm:${name}`, env] as const),
  ]);
}

function sourceOf(value: string): string | undefined {
  return /^\$\{?([A-Za-z_]\w*)\}?$/.exec(value)?.[1];
}

/**
 * A node's own `env` wins over `[env]`. Without a node, `present` and `absent` cover all nodes. With `only`, this
 * process's other variables count as not set.
 */
export function policyVariables(settings: Settings, nodeId?: string, only?: string[]): PolicyVariables {
  const tables = nodeTables(settings);
  const env = { ...settings.env, ...(nodeId === undefined ? {} : tables.get(nodeId)) };
  const valueOf = (source: string): string | undefined =>
    BROKER_SECRET.test(source) || (only && !only.includes(source)) ? undefined : Deno.env.get(source);
  const result: PolicyVariables = { plain: {}, secrets: {}, present: [], absent: [], unset: [] };
  for (const [name, value] of Object.entries(env)) {
    const source = sourceOf(value);
    const forwarded = source && valueOf(source);
    if (!source) result.plain[name] = value;
    else if (forwarded !== undefined) result.secrets[name] = forwarded;
    else result.unset.push([name, source]);
  }
  const values = [env, ...(nodeId === undefined ? tables.values() : [])].flatMap(Object.values);
  for (const source of new Set(values.flatMap((value) => sourceOf(value) ?? []))) {
    result[valueOf(source) === undefined ? "absent" : "present"].push(source);
  }
  return result;
}

/** The variable that holds the URL for notifications, if the policy names one. No job gets it. */
export function notifyVariable({ notify }: Pick<Settings, "notify">): string | undefined {
  return notify && sourceOf(notify.url);
}

/** Undefined without `[notify]`, and in a process that lacks its variable. */
export function notifyUrl(settings: Pick<Settings, "notify">): string | undefined {
  const name = notifyVariable(settings);
  if (!name) return settings.notify?.url;
  return BROKER_SECRET.test(name) ? undefined : Deno.env.get(name)?.trim() || undefined;
}

/** All the variables that the policy asks of the broker, by whether this process has them. */
export function brokerVariables(settings: Settings): Pick<PolicyVariables, "present" | "absent"> {
  const { present, absent } = policyVariables(settings);
  const name = notifyVariable(settings);
  if (name && ![...present, ...absent].includes(name)) (notifyUrl(settings) ? present : absent).push(name);
  return { present, absent };
}

/**
 * A variable's name with a short hash of its value in this process, or null if it is not set. The hash is long enough to
 * tell two values apart, and too short to stand for one.
 */
export function markOf(name: string): string | null {
  const value = Deno.env.get(name);
  return value === undefined ? null : `${name} ${keyOf([name, value], 6)}`;
}

/** The marks of the variables that the policy forwards and this process has. */
export function variableMarks(settings: Settings): string[] {
  return policyVariables(settings).present.map((name) => markOf(name)!);
}

/** The marks of the rental providers' keys that this process has in variables. */
export function providerKeyMarks(): string[] {
  return PROVIDER_KEY_VARIABLES.flatMap((name) => markOf(name) ?? []);
}

export function nameIn(mark: string): string {
  return mark.split(" ")[0];
}

/** Whether this process has the variable. A mark asks for its own value, and a bare name for any. */
export function hasVariable(markOrName: string): boolean {
  const name = nameIn(markOrName);
  return name === markOrName ? Deno.env.has(name) : markOf(name) === markOrName;
}
