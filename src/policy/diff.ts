import { keyOf } from "../base/hash.ts";
import { shorten } from "../base/text.ts";
import { type Policy, ROOT_KEYS } from "./parse.ts";
import { isUnder } from "./place.ts";

type Flat = Map<string, unknown>;

function keyName(key: string): string {
  return /^[\w-]+$/.test(key) ? key : JSON.stringify(key);
}

function flatten(value: object, prefix = "", into: Flat = new Map()): Flat {
  for (const [key, item] of Object.entries(value)) {
    const name = prefix + keyName(key);
    if (item && typeof item === "object" && !Array.isArray(item)) flatten(item, `${name}.`, into);
    else if (item !== undefined) into.set(name, item);
  }
  return into;
}

/** An address for notifications is a secret past its host. The hash shows a change to that part. */
export function maskedUrl(url: string): string {
  return `${URL.parse(url)?.origin}/… (${keyOf([url], 6)})`;
}

const ONLY_FOR_SERVERS = ["ready_path", "path", "gpu_count", "idle_sec", "max_replicas", "max_requests"];

function effective(policy: Policy): Flat {
  const flat = flatten({ ...policy.settings, project: policy.project });
  for (const [name, { script }] of Object.entries(policy.settings.workloads)) {
    if (script) { for (const key of ONLY_FOR_SERVERS) flat.delete(`workloads.${name}.${key}`); }
  }
  const url = policy.settings.notify?.url;
  if (url?.startsWith("http")) flat.set("notify.url", maskedUrl(url));
  const workloads = Object.keys(policy.settings.workloads);
  if (workloads.length > 1) flat.set("default workload", workloads[0]);
  return flat;
}

/** Escapes what a terminal would act on, so that a value cannot hide part of itself. */
function show(value: unknown): string {
  const text = Array.isArray(value) ? `[${value.map(show).join(", ")}]` : JSON.stringify(value);
  return text.replace(/[\p{Cc}\p{Cf}]/gu, (hidden) => `\\u{${hidden.codePointAt(0)!.toString(16)}}`);
}

const INSTALLS = "hosts download and install the third-party code that this file names, as it is at each launch. " +
  "The install runs with network access, outside the guard, and an agent that can edit the file chooses the packages";

const UPLOADS =
  "whoever has a token with the run scope can send code of their own, which runs under this broker's login";

const UNCONFINED = "without Landlock, a job's native code and other programs can write wherever the login can";

/** Every value that applies, defaults included. */
export function describePolicy(policy: Policy): string[] {
  const { max_gpus, max_job_sec, cloud, python, environment } = policy.settings;
  const values = [...effective(policy)];
  return [
    ...values.map(([key, value]) => `${key} = ${show(value)}`),
    ...(values.some(([key]) => isConfinement(key)) ? [`confinement: ${UNCONFINED}`] : []),
    ...(environment ? [`environment: ${INSTALLS}`] : []),
    ...(policy.settings.accept_uploads ? [`accept_uploads: ${UPLOADS}`] : []),
    ...(python || environment ? [] : ["python: GPU_MCP_PYTHON, else the project's .venv, else python3"]),
    ...(max_gpus ? [] : ["max_gpus: no limit"]),
    ...(max_job_sec ? [] : ["max_job_sec: no limit"]),
    ...(cloud ? [] : ["cloud: nothing can be rented"]),
  ];
}

const WIDER = "Newly allowed";
const WITHDRAWN = "No longer allowed";
const LIMITED = "Now limited";
const CHANGED = "Changed";
/** In the order in which they are shown. */
const KINDS = [WIDER, WITHDRAWN, LIMITED, CHANGED] as const;

type Change = [kind: typeof KINDS[number], text: string];

/** A table's name, as `flatten` writes it. */
const NAME = String.raw`(?:[\w-]+|"(?:[^"\\]|\\.)*")`;
/** Tables that allow something by being there. */
const GRANT = new RegExp(String.raw`^(?:cloud|notify|(?:slurm|workloads)\.${NAME})(?=\.)`);
const USER_TABLE = new RegExp(String.raw`^users\.${NAME}\.`);
const HOST = new RegExp(String.raw`^hosts\.(${NAME})\.`);

/** The key without the name that the user gave its table: `hosts.gpu01.python` is `hosts.python`. */
function schemaKey(key: string): string {
  return key.replace(new RegExp(String.raw`^(hosts|slurm|workloads|users)\.${NAME}`), "$1").replace(
    /^cloud\.runpod\./,
    "cloud.",
  );
}

function isConfinement(key: string): boolean {
  return /^(hosts|slurm)\.confinement$/.test(schemaKey(key));
}

/** Lists in which each item allows something. */
const ALLOW_LISTS = /^(nodes|\w+_roots|allowed_\w+|cloud\.(images|providers)|hosts\.gpu_indices)$/;
/** Numbers that allow more as they grow. */
const CEILINGS =
  /^((cloud\.|slurm\.|workloads\.|users\.)?max_\w+|busy_memory_mib|workloads\.(gpu_count|idle_sec)|cloud\.(disk_gb|idle_minutes|keep_stopped_hours))$/;
/** Each new value is one more program that may run, or one more machine that is logged in to or told of jobs. */
const PERMISSIONS = /^(workloads\.(script|serve)|cloud\.setup|slurm\.login|notify\.url)$/;

/** Whether a list's value means that nothing is left out. */
function allowsAll(key: string, list: unknown): boolean {
  return key === "allowed_gpu_names" ? show(list) === "[]" : key === "hosts.gpu_indices" && list === undefined;
}

/** Whether the list allows the item, by itself or through a root or a glob that covers it. */
function covers(key: string, list: unknown[], item: unknown): boolean {
  if ((ROOT_KEYS as readonly string[]).includes(key)) return isUnder(item as string, list as string[]);
  const isCoveringGlob = (glob: unknown): boolean =>
    /^\w*\*$/.test(glob as string) && (item as string).startsWith((glob as string).slice(0, -1));
  return list.includes(item) || (key === "allowed_env" && list.some(isCoveringGlob));
}

function listChanges(key: string, before: unknown[], after: unknown[]): Change[] {
  return [
    ...after.filter((item) => !covers(key, before, item)).map((item): Change => [WIDER, `${key} ${show(item)}`]),
    ...before.filter((item) => !covers(key, after, item)).map((item): Change => [WITHDRAWN, `${key} ${show(item)}`]),
  ];
}

function changesOf(key: string, before: unknown, after: unknown): Change[] {
  const meaning = schemaKey(key);
  const shown = (value: unknown): string => value === undefined ? "unset" : show(value);
  const text = `${key} = ${after === undefined ? "(unset)" : show(after)} (was ${shown(before)})`;
  const unlimited: Change = [WIDER, `${key} without limit (was ${shown(before)})`];
  if (key === "environment.file") {
    return [after === undefined ? [WITHDRAWN, `installing from ${show(before)}`] : [WIDER, `${text}: ${INSTALLS}`]];
  }
  if (isConfinement(key)) return [after === undefined ? [LIMITED, text] : [WIDER, `${text}: ${UNCONFINED}`]];
  if (ALLOW_LISTS.test(meaning)) {
    if (allowsAll(meaning, after)) return [unlimited];
    if (allowsAll(meaning, before)) return [[LIMITED, text]];
    const changes = listChanges(key, before as unknown[], after as unknown[]);
    return changes.length ? changes : [[CHANGED, text]];
  }
  if (CEILINGS.test(meaning)) {
    if (after === undefined) return [unlimited];
    return [[Number(after) > Number(before ?? Infinity) ? WIDER : LIMITED, text]];
  }
  if (key === "min_free_memory_mib") return [[Number(after) < Number(before) ? WIDER : LIMITED, text]];
  if (key.startsWith("allow_")) return [after ? [WIDER, text] : [WITHDRAWN, `${key} (now false)`]];
  if (key === "accept_uploads") return [after ? [WIDER, `${text}: ${UPLOADS}`] : [WITHDRAWN, `${key} (now false)`]];
  if (key === "project") return [[WIDER, `${text}, which starts a new budget and a new count for max_gpus`]];
  return [[PERMISSIONS.test(meaning) && after !== undefined ? WIDER : CHANGED, text]];
}

function grantsIn(flat: Flat): Set<string> {
  return new Set([...flat.keys()].flatMap((key) => GRANT.exec(key)?.[0] ?? []));
}

/** What an edit means. Empty exactly when the parsed policy is the same. */
export function diffPolicies(before: Policy, after: Policy): string[] {
  const [old, next] = [effective(before), effective(after)];
  const [oldGrants, nextGrants] = [grantsIn(old), grantsIn(next)];
  const nodes = new Set(after.settings.nodes.map(keyName));
  const changed = [...new Set([...next.keys(), ...old.keys()])]
    .filter((key) => JSON.stringify(old.get(key)) !== JSON.stringify(next.get(key)));
  const changes = changed.flatMap((key): Change[] => {
    // A limit that goes together with the table or the host that it was for has not been lifted.
    const [grant, host] = [GRANT.exec(key)?.[0], HOST.exec(key)?.[1]];
    if (grant && !nextGrants.has(grant)) return [[WITHDRAWN, `all of [${grant}]`]];
    if (grant && !oldGrants.has(grant) && !isConfinement(key)) {
      return [[WIDER, `${key} = ${show(next.get(key))} (was unset)`]];
    }
    if (host && !nodes.has(host)) return [[CHANGED, `[hosts.${host}] is removed`]];
    // Where a provider's or a user's own table has no value, that of [cloud] or of [users."*"] holds.
    const general = key.replace(/^cloud\.runpod\./, "cloud.").replace(USER_TABLE, 'users."*".');
    return changesOf(key, old.get(key) ?? old.get(general), next.get(key) ?? next.get(general));
  });
  const lines = KINDS.flatMap((kind) => changes.filter(([of]) => of === kind).map(([, text]) => `${kind}: ${text}`));
  return [...new Set(lines)];
}

/** As many lines as fit in a result. A human is always shown all of them. */
export function abridged(lines: string[], budget = 12_000): string[] {
  const kept = lines.map((line) => shorten(line, 500)).filter((line) => (budget -= line.length * 2) > 0);
  return kept.length === lines.length ? kept : [...kept, `… and ${lines.length - kept.length} more`];
}
