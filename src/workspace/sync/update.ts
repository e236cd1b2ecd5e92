import { dirname, join } from "node:path";
import { sha256 } from "../../base/hash.ts";
import { entriesOf, isWithin, stampOf, statOf } from "../../base/paths.ts";
import type { Synced } from "../../nodes/channel/replies/files.ts";
import { isUnder, outermost } from "../../policy/place.ts";
import { canChangeUnseen } from "./home_watch.ts";
import { escapedName, isAtOrBelow, rootOf } from "./local_files.ts";
import { JOB_FOLDER, type SyncPair } from "./pair.ts";
import { type Suspects, suspectsOf } from "./suspects.ts";
import { listFiles, type Listing, uploadFiles } from "./upload.ts";

/** Before a run starts on a workspace, nothing there may be older than it is at home. */

export interface Wants {
  /** Data roots, and files too large to be code. */
  data: string[];
  /** Paths under write roots. */
  inputs: string[];
  sweepKey?: string | null;
  /** Until this resolves, the host is only asked what it has. */
  mayChange: Promise<unknown>;
}

/** What the last renewal of the write roots had seen. */
const renewals = new WeakMap<Suspects, Pick<Synced, "position" | "input_folders">>();
/** The data that stays at home, since a pass that looks at only some of it does not find the rest again. */
const dataLeftBehind = new WeakMap<Suspects, string[]>();

/** The copies at or below `paths` that no job has changed. None if the host has just `expected` copies there. */
async function heldFiles({ node, workspace }: SyncPair, paths: string[], expected = 0): Promise<string[]> {
  return paths.length ? await node.link.request("held_files", { workspace, paths, expected }) : [];
}

async function dropFiles({ node, workspace, roots }: SyncPair, paths: string[]): Promise<void> {
  if (paths.length) await node.link.request("drop_files", { workspace, paths, roots });
}

/** Makes the host's copy of `paths` the same as the one at home, deletions included. Returns what stays at home. */
async function mirror(pair: SyncPair, paths: string[], listing: Listing): Promise<string[]> {
  await uploadFiles(pair, paths, { listing });
  const { files, leftBehind } = listing;
  const tops = new Set(paths);
  const sent = files.filter(({ path }) => !leftBehind.has(path) && isAtOrBelow(path, tops));
  const held = await heldFiles(pair, paths, sent.length);
  const isGone = (path: string): boolean =>
    leftBehind.has(path) || !statOf(join(pair.project, escapedName(path)), { follow: false });
  await dropFiles(pair, held.filter(isGone));
  return [...leftBehind];
}

/** Sorts the host's copies by what has become of them at home. */
function compareWithHome(
  { project, roots }: SyncPair,
  { home }: Suspects,
  files: Synced["files"],
): Record<"outdated" | "gone" | "unwatched", string[]> {
  const [outdated, gone, unwatched]: string[][] = [[], [], []];
  for (const [path, source] of files.filter(([path]) => rootOf(path, roots))) {
    const isCovered = home.covers(path.slice(0, path.lastIndexOf("/")));
    const own = statOf(`${project}/${path}`, { follow: false });
    if (!isCovered || (own && canChangeUnseen(own))) unwatched.push(path);
    const info = own?.isSymlink && stampOf(own) !== source ? statOf(`${project}/${path}`) : own;
    if (info && stampOf(info) === source) continue;
    const isOtherJobs = JOB_FOLDER.test(path);
    // A job's outputs that were deleted at home stay on the host, from which `fetch` can restore them.
    if (isOtherJobs ? info : !info || info.isDirectory) gone.push(path);
    else if (!isOtherJobs) outdated.push(path);
  }
  return { outdated, gone, unwatched };
}

/** Renews the copies that earlier jobs left in the write roots. Those of other jobs' outputs are only taken away. */
async function renewWriteRoots(
  pair: SyncPair,
  inputs: string[],
  { isLaterRun, mayChange }: { isLaterRun: boolean; mayChange: Promise<unknown> },
): Promise<void> {
  const { node, workspace, project, roots } = pair;
  const suspects = await suspectsOf(pair, "renew", roots);
  const [pass, last] = [suspects.begin(), renewals.get(suspects)];
  // Without a watch, a sweep's own finished runs would make each launch slower than the last.
  const withJobFolders = !(isLaterRun && pass.isComplete);
  const synced = await node.link.request("synced_files", {
    workspace,
    roots,
    paths: pass.paths,
    since: last?.position ?? null,
    with_job_folders: withJobFolders,
    input_folders: inputs.filter((path) => !JOB_FOLDER.test(path) && statOf(join(project, path))?.isDirectory),
  });
  await mayChange;
  const found = compareWithHome(pair, suspects, synced.files);
  const differing = [...found.outdated, ...found.gone];
  const held = new Set(await heldFiles(pair, differing));
  const [outdated, gone] = [found.outdated, found.gone].map((paths) => paths.filter((path) => held.has(path)));
  await dropFiles(pair, gone);
  // Whoever remade a file may have added others beside it.
  const remade = new Set(
    [...outdated, ...gone].map(dirname).filter((path) => rootOf(path, roots) && !JOB_FOLDER.test(path)),
  );
  const beside = [...remade].flatMap((folder) =>
    entriesOf(join(project, folder)).filter(({ isDirectory }) => !isDirectory).map(({ name }) => `${folder}/${name}`)
  );
  const folders = synced.input_folders.filter((path) => rootOf(path, roots) && !inputs.includes(path));
  const inFolders = folders.flatMap((folder) => {
    const isAllSuspect = !last?.input_folders.includes(folder) || isUnder(folder, pass.paths);
    return isAllSuspect ? [folder] : pass.paths.filter((path) => isWithin(path, folder));
  });
  const paths = [...new Set([...outdated, ...beside, ...inFolders])];
  const listing = listFiles(pair, paths, suspects.home);
  await uploadFiles(pair, paths, { listing, skipsNewer: true });
  await dropFiles(pair, outdated.filter((path) => listing.leftBehind.has(path)));
  if (!withJobFolders) return;
  renewals.set(suspects, { position: synced.position, input_folders: folders });
  pass.finish([...differing, ...found.unwatched, ...listing.unwatched]);
}

/** Returns the secrets and the unreadable entries among the files, which stay at home. */
export async function updateWorkspace(pair: SyncPair, { data, inputs, sweepKey, mayChange }: Wants): Promise<string[]> {
  const { memo } = await pair.node.link.channel();
  let isLaterRun = Boolean(sweepKey);
  if (sweepKey) await memo.get(`first of ${sweepKey}`, () => Promise.resolve(isLaterRun = false));
  // All the data is offered again each day, which keeps the host from pruning it.
  const suspects = await suspectsOf(pair, "data", data, new Date().toDateString());
  await Promise.all([
    renewWriteRoots(pair, inputs, { isLaterRun, mayChange }),
    data.length > 0 && suspects.askHost(pair),
  ]);
  const pass = suspects.begin();
  const paths = outermost([...pass.paths, ...inputs]);
  const listing = listFiles(pair, paths, suspects.home);
  const send = (): Promise<string[]> => mirror(pair, paths, listing);
  // Without a watch, the runs of a sweep share one comparison of unchanged data.
  const isShared = sweepKey && inputs.length === 0 && pass.isComplete;
  const found = isShared ? await memo.get(`${sweepKey} ${sha256(JSON.stringify(listing.files))}`, send) : await send();
  const unvisited = (dataLeftBehind.get(suspects) ?? []).filter((path) => !isUnder(path, paths));
  const leftBehind = [...unvisited, ...found as string[]];
  dataLeftBehind.set(suspects, leftBehind.filter((path) => isUnder(path, data)));
  pass.finish(listing.unwatched);
  return leftBehind;
}
