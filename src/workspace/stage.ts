import { basename, dirname, join } from "node:path";
import { keyOf } from "../base/hash.ts";
import { randomToken } from "../base/ids.ts";
import { isWithin, removeIfExists } from "../base/paths.ts";
import { formatBytes } from "../base/text.ts";
import type { Node } from "../nodes/node.ts";
import type { RunSpec } from "../nodes/runners/run.ts";
import type { Policy } from "../policy/parse.ts";
import { isInside, outermost, pathOf, type Place } from "../policy/place.ts";
import { notifyVariable } from "../policy/variables.ts";
import type { Db } from "../store/db.ts";
import { storeId } from "../store/migrations.ts";
import { findPython } from "./interpreter.ts";
import { installTree } from "./snapshot/install.ts";
import { installLayout } from "./snapshot/layout.ts";
import { PROBE_PREFIX } from "./snapshot/list.ts";
import type { Manifest } from "./snapshot/store.ts";
import { projectRoots, type Snapshots } from "./snapshot/take.ts";
import { updateWorkspace } from "./sync/update.ts";

/** A project made ready on a node. Paths are the host's. */
export interface StagedProject {
  /** The host's own state folder. */
  state: string;
  home: string;
  /** Names the snapshot on the host. */
  key: string;
  /** The working directory. */
  tree: string;
  /** Where the project's roots are: the live project, or the workspace. */
  base: string;
  /** Null where the host shares the project folder. */
  workspace: string | null;
  python: string;
  /** The folder of the built environment that `python` belongs to. */
  environment?: string;
  leftBehind: string[];
  /** What the policy has chosen for the node. */
  confinement?: "python";
}

export interface StageServices {
  db: Db;
  snapshots: Snapshots;
  stateFolder: string;
}

type BuiltPython = { folder: string; python: string };

export interface StageRequest {
  policy: Policy;
  snapshotId: string;
  jobId?: string;
  inputs?: Place[];
  /** Those of `inputs` that the job has named by their paths. */
  pathInputs?: Place[];
  /** Output folders among `inputs` in which a run went on writing after it was given up, each with that run's id. */
  outdated?: { path: Place; id: string }[];
  environment?: BuiltPython | null | Promise<BuiltPython | null>;
  /** For a node that has yet to be chosen. Until this resolves, nothing large is sent to it, and no data. */
  goAhead?: Promise<void>;
  /** The same for runs of one sweep, which need not each ask the host about unchanged data. */
  sweepKey?: string | null;
  onProgress?(what: string, done: number, total: number): void;
}

/** Proved with a fresh marker file, so that another clone at the same path does not count. */
export async function isShared(node: Node, root: string): Promise<boolean> {
  if (node.target.shared !== undefined) return node.target.shared;
  if (!node.target.address.ssh) return true;
  const channel = await node.link.channel();
  return await channel.memo.get(`shares ${root}`, async () => {
    const marker = { path: join(root, PROBE_PREFIX + randomToken(12)), content: randomToken(24) };
    try {
      Deno.writeTextFileSync(marker.path, marker.content);
      return await node.link.request("sees", marker);
    } finally {
      removeIfExists(marker.path);
    }
  }) as boolean;
}

export async function workspaceKey(db: Db, root: string): Promise<string> {
  return keyOf([await storeId(db), root], 16);
}

export function fetchedRoots({ settings }: Policy): Place[] {
  return outermost(settings.write_roots.filter(isInside));
}

/** What a copy of the project is called on a host. It lies as deep as the project does in its repository. */
export function folderNameOf({ root }: Policy, { repository, upload }: Manifest): string {
  return repository?.prefix.slice(0, -1) || upload?.folderName || basename(root);
}

export function uploadText({ id }: Node, what: string, done: number, total: number): string {
  return `upload of ${what} to ${id}: ${formatBytes(done)} of ${formatBytes(total)}`;
}

async function placeOnHost(
  services: StageServices,
  node: Node,
  policy: Policy,
): Promise<Omit<StagedProject, "key" | "tree" | "python" | "leftBehind">> {
  const { state, home } = await node.link.facts();
  const workspace = await isShared(node, policy.root) ? null : await workspaceKey(services.db, policy.root);
  return { state, home, workspace, base: workspace ? join(state, "workspaces", workspace, "files") : policy.root };
}

/** Brings a workspace up to date. Returns what stays at home. */
async function sendData(
  services: StageServices,
  node: Node,
  { policy, inputs = [], outdated = [], sweepKey, onProgress }: StageRequest,
  { workspace, manifest, mayChange }: { workspace: string; manifest: Manifest; mayChange: Promise<unknown> },
): Promise<string[]> {
  const pair = {
    node,
    workspace,
    project: policy.root,
    roots: fetchedRoots(policy),
    stateFolder: services.stateFolder,
    onProgress: (done: number, total: number) => onProgress?.("data", done, total),
  };
  const data = [...policy.settings.data_roots.filter(isInside), ...manifest.large];
  if (outdated.length) await mayChange;
  for (const folder of outdated) await node.link.request("drop_outdated", { workspace, ...folder });
  const secrets = await node.link.inTurn(
    sweepKey ?? randomToken(12),
    () => updateWorkspace(pair, { data, inputs, sweepKey, mayChange }),
  );
  const roots = projectRoots(policy);
  const isWorthNaming = (path: string): boolean => path !== ".git" && !roots.some((root) => isWithin(root, path));
  return [...manifest.others.filter(isWorthNaming), ...secrets];
}

async function pythonFor(node: Node, request: StageRequest, { isShared }: { isShared: boolean }): Promise<string> {
  return (await request.environment)?.python ?? await findPython(node, request.policy, { isShared });
}

/** With `jobId`, the run gets a working folder of its own. Without it, the run works in the read-only snapshot. */
export async function stageProject(services: StageServices, node: Node, request: StageRequest): Promise<StagedProject> {
  const { policy, snapshotId, jobId, onProgress } = request;
  const place = await placeOnHost(services, node, policy);
  const { state, workspace, base } = place;
  const manifest = await services.snapshots.manifest(snapshotId);
  const { write_roots, output_roots, data_roots, cache_roots } = policy.settings;
  const inputs = manifest.upload ? request.pathInputs ?? [] : [];
  const key = keyOf([snapshotId, base, write_roots, output_roots, data_roots, cache_roots, ...inputs]);
  const onBytes = (done: number, total: number): void => onProgress?.("code", done, total);
  const linked = (): string[] => [...projectRoots(policy), ...manifest.large, ...(workspace ? [] : manifest.others)];
  const { goAhead } = request;
  const installing = Promise.all([
    pythonFor(node, request, { isShared: !workspace }),
    jobId
      ? installLayout(services.db, node.link, { key, policy, manifest, base, isShared: !workspace, inputs }, {
        onBytes,
        goAhead,
      })
      : installTree(services.db, node.link, { key, manifest, linked: linked(), base }, onBytes),
    goAhead,
  ]);
  const [[python], leftAtHome] = await Promise.all([
    installing,
    workspace ? sendData(services, node, request, { workspace, manifest, mayChange: installing }) : [],
  ]);
  const tree = jobId ? join(state, "work", jobId, "root", folderNameOf(policy, manifest)) : join(state, "trees", key);
  const leftBehind = [...manifest.upload?.leftBehind ?? [], ...leftAtHome];
  const { confinement } = node.target;
  const environment = (await request.environment)?.folder;
  return { ...place, key, tree, python, environment, leftBehind, confinement };
}

/** The part of a run's spec that confines it to what the policy allows. */
export function confinedSpec(
  { settings, root, mainPath }: Policy,
  staged: StagedProject,
): Pick<
  RunSpec,
  | "python"
  | "environments"
  | "cwd"
  | "write_roots"
  | "cache_roots"
  | "workspace"
  | "guard"
  | "confinement"
  | "withheld_variable"
> {
  const onHost = (place: Place): string => pathOf(place, staged.base, staged.home);
  const { allow_network, allow_subprocesses } = settings;
  return {
    python: staged.python,
    environments: staged.environment ? [staged.environment] : undefined,
    cwd: staged.tree,
    write_roots: settings.write_roots.map(onHost),
    cache_roots: settings.cache_roots.map(onHost),
    workspace: staged.workspace,
    confinement: staged.confinement,
    withheld_variable: notifyVariable(settings),
    guard: {
      live_project: root,
      main_checkout: mainPath ? dirname(mainPath) : undefined,
      allow_network,
      allow_subprocesses,
    },
  };
}
