import { basename, dirname, join, relative } from "node:path";
import { sum } from "../../base/collections.ts";
import { entriesOf, statOf } from "../../base/paths.ts";
import { joinBytes } from "../../base/text.ts";
import type { Channel } from "../../nodes/channel/channel.ts";
import type { Link } from "../../nodes/channel/link.ts";
import type { Policy } from "../../policy/parse.ts";
import { isInside, isUnder, outermost, pathOf, type Place } from "../../policy/place.ts";
import type { Db } from "../../store/db.ts";
import { isTrackerStore } from "./list.ts";
import { bySize, loadBlobs, type Manifest, type SnapshotFile } from "./store.ts";

/** More than this would hold up other requests on the warm channel. */
const SMALL_UPLOAD_BYTES = 256 * 1024;

export interface TreePlan {
  key: string;
  manifest: Manifest;
  /** Entries that are links to the same path below `base`. */
  linked: Place[];
  base: string;
}

export type OnBytes = (done: number, total: number) => void;

/** Sends the files that the host has never seen, and then makes the request that uses them. */
export async function sendFiles(
  { db, link, onBytes }: { db: Db; link: Link; onBytes: OnBytes },
  files: SnapshotFile[],
  finish: (channel: Channel) => Promise<unknown>,
): Promise<void> {
  const byHash = new Map(files.map((file) => [file[1], file]));
  const send = async <T>(bytes: number, work: (channel: Channel) => Promise<T>): Promise<T> =>
    bytes > SMALL_UPLOAD_BYTES ? await link.transfer("upload", work) : await work(await link.channel());

  const hashes = [...byHash.keys()];
  const missing = await send(hashes.length * 70, (channel) => channel.request("missing_blobs", { hashes }));
  const wanted = missing.map((hash) => byHash.get(hash)!);
  const total = sum(wanted.map(([, , , size]) => size));
  await send(total + files.length * 120, async (channel) => {
    let done = 0;
    for (const batch of bySize(wanted)) {
      const blobs = await loadBlobs(db, batch);
      const body = joinBytes(blobs);
      await channel.request("put_blobs", { sizes: blobs.map(({ length }) => length) }, { body });
      onBytes(done += body.length, total);
    }
    await finish(channel);
  });
}

/** Makes sure that the host has the read-only tree in which a reservation or a rental's setup runs. */
export async function installTree(db: Db, link: Link, plan: TreePlan, onBytes: OnBytes): Promise<void> {
  if (await link.request("has_tree", { key: plan.key })) return;
  const linked = outermost(plan.linked);
  const kept = new Set(
    outermost([...linked, ...[...plan.manifest.files, ...plan.manifest.symlinks].map(([path]) => path)]),
  );
  for (const path of linked) kept.delete(path);
  const files = plan.manifest.files.filter(([path]) => kept.has(path));
  const symlinks = plan.manifest.symlinks.filter(([path]) => kept.has(path));
  // A root below one of the project's own links is reached through that link.
  const links = new Map([...linked.map((path): [string, string] => [path, join(plan.base, path)]), ...symlinks]);
  // A workload's script is scanned from its blob, even where a data root covers it.
  await sendFiles({ db, link, onBytes }, plan.manifest.files, (channel) =>
    channel.request("build_tree", {
      key: plan.key,
      files: files.map((file) => file.slice(0, 3)),
      links: outermost([...links.keys()]).map((path) => [path, links.get(path)]),
    }));
}

export interface LayoutPlan {
  key: string;
  policy: Policy;
  manifest: Manifest;
  /** Where the host has the project's roots. */
  base: string;
  isShared: boolean;
  /** The paths in write roots that an uploaded job has named as inputs. */
  inputs: Place[];
}

/** Names of folders that scripts write into without making them first. */
const OUTPUT_FOLDER = /^(out|log|ckpt|checkpoint|model|weight|save|run|result|fig|plot|sample|tmp|exp)/i;

/** A host without the project cannot borrow ignored folders. It gets those that are for outputs, empty. */
export function emptyFolders(root: string, { others }: Manifest): string[] {
  return others.filter((path) => {
    const folder = join(root, path);
    if (!statOf(folder)?.isDirectory || isTrackerStore(basename(path))) return false;
    return OUTPUT_FOLDER.test(basename(path)) || entriesOf(folder).length === 0;
  });
}

/**
 * The folders that a job shares with all others. The first write root holds every user's results, so an uploaded job has
 * only its inputs from there, and what it writes in that place is its own.
 */
function sharedFolders({ policy, manifest, inputs }: LayoutPlan): { shared: Place[]; own: Place[] } {
  const { write_roots: [first, ...others], cache_roots, data_roots, output_roots } = policy.settings;
  const isOwn = manifest.upload && isInside(first) &&
    !isUnder(first, [...others, ...inputs, ...cache_roots, ...data_roots, ...output_roots]);
  const shared = outermost([...isOwn ? inputs : [first], ...others, ...cache_roots].filter(isInside));
  return { shared, own: isOwn ? [first] : [] };
}

/** The folders beside the project that the policy names, such as `../data`. All others are no neighbours of a checkout. */
function namedNeighbours({ root, settings }: Policy): string[] {
  const { write_roots, cache_roots, data_roots, output_roots } = settings;
  const outside = [...write_roots, ...cache_roots, ...data_roots, ...output_roots].filter((place) => !isInside(place));
  return outside.map((place) => relative(dirname(root), pathOf(place, root)).split("/")[0]);
}

async function sendLayout(db: Db, link: Link, plan: LayoutPlan, onBytes: OnBytes): Promise<void> {
  const { key, policy, manifest, base, isShared } = plan;
  const { data_roots, output_roots } = policy.settings;
  const files = [...manifest.files, ...manifest.repository?.files ?? []];
  const { shared, own } = sharedFolders(plan);
  const isBorrowed = (path: string): boolean =>
    !isTrackerStore(basename(path)) && !(path === ".git" && manifest.repository);
  const folders = manifest.upload?.folders ?? (isShared ? [] : emptyFolders(policy.root, manifest));
  const items = [
    ...files.map(([path, hash, executable], index) => [path, ["blob", hash, executable, manifest.times?.[index]]]),
    ...manifest.symlinks.map(([path, target]) => [path, ["link", target]]),
    ...shared.map((path) => [path, ["link", join(base, path)]]),
    ...[...own, ...folders].map((path) => [path, ["folder"]]),
  ];
  const head = {
    borrowed: [...manifest.large, ...(isShared ? manifest.others.filter(isBorrowed) : [])],
    borrowed_whole: outermost([...data_roots, ...output_roots].filter(isInside)),
    data: data_roots.filter(isInside),
    neighbours: isShared ? dirname(policy.root) : null,
    only_neighbours: manifest.upload && namedNeighbours(policy),
  };
  await sendFiles({ db, link, onBytes }, files, (channel) => channel.request("put_layout", { key, items, head }));
}

/** Makes sure that the host knows what this snapshot's working folders start with. */
export async function installLayout(db: Db, link: Link, plan: LayoutPlan, onBytes: OnBytes): Promise<void> {
  await link.inTurn(`layout ${plan.key}`, async () => {
    if (!await link.request("has_layout", { key: plan.key })) await sendLayout(db, link, plan, onBytes);
  });
}
