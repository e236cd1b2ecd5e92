import { basename, dirname, join, relative } from "node:path";
import { sum } from "../../base/collections.ts";
import { entriesOf, statOf } from "../../base/paths.ts";
import { joinBytes } from "../../base/text.ts";
import type { Channel } from "../../nodes/channel/channel.ts";
import type { Link } from "../../nodes/channel/link.ts";
import type { Policy } from "../../policy/parse.ts";
import { isInside, isUnder, outermost, pathOf, type Place } from "../../policy/place.ts";
import type { Db } from "../../store/db.ts";
import { type OnBytes, sendFiles, SMALL_UPLOAD_BYTES } from "./install.ts";
import { isTrackerStore } from "./list.ts";
import { loadBlobs, type Manifest, type SnapshotFile } from "./store.ts";

/** A layout tells a host what the working folders of a snapshot start with. */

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

function filesOf({ files, repository }: Manifest): SnapshotFile[] {
  return [...files, ...repository?.files ?? []];
}

type BlobItem = [kind: "blob", hash: string, executable: boolean, time: number | undefined];

function blobItems(manifest: Manifest): Map<string, BlobItem> {
  return new Map(
    filesOf(manifest).map((
      [path, hash, executable],
      index,
    ) => [path, ["blob", hash, executable, manifest.times?.[index]]]),
  );
}

/** All of a layout but the snapshot's files. */
function restOf(plan: LayoutPlan): { others: unknown[][]; head: object } {
  const { policy, manifest, base, isShared } = plan;
  const { data_roots, output_roots } = policy.settings;
  const { shared, own } = sharedFolders(plan);
  const isBorrowed = (path: string): boolean =>
    !isTrackerStore(basename(path)) && !(path === ".git" && manifest.repository);
  const folders = manifest.upload?.folders ?? (isShared ? [] : emptyFolders(policy.root, manifest));
  const others = [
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
  return { others, head };
}

async function sendLayout(db: Db, link: Link, plan: LayoutPlan, onBytes: OnBytes): Promise<void> {
  const { key, manifest } = plan;
  const { others, head } = restOf(plan);
  const items = [...blobItems(manifest), ...others];
  await sendFiles(
    { db, link, onBytes },
    filesOf(manifest),
    (channel) => channel.request("put_layout", { key, items, head }),
  );
}

/** More changed files than this go the usual way, which asks first what the host has. */
const MAX_AMENDED_FILES = 200;

/** Sends only what differs from a layout that the host has, in one request. False if that would not be small. */
async function amendLayout(db: Db, link: Link, plan: LayoutPlan, earlier: Installed): Promise<boolean> {
  const [before, after] = [blobItems(earlier.manifest), blobItems(plan.manifest)];
  const changed = [...after].filter(([path, item]) => item.some((part, index) => part !== before.get(path)?.[index]));
  const gone = [...before.keys()].filter((path) => !after.has(path)).map((path) => [path, null]);
  if (changed.length + gone.length > MAX_AMENDED_FILES) return false;
  const rewritten = new Set(changed.filter(([path, [, hash]]) => hash !== before.get(path)?.[1]).map(([path]) => path));
  const files = filesOf(plan.manifest).filter(([path]) => rewritten.has(path));
  if (sum(files.map(([, , , size]) => size)) > SMALL_UPLOAD_BYTES) return false;
  const blobs = files.length ? await loadBlobs(db, files) : [];
  return await link.request("amend_layout", {
    key: plan.key,
    earlier: earlier.key,
    blobs: [...changed, ...gone],
    blob_count: after.size,
    sizes: blobs.map(({ length }) => length),
    ...restOf(plan),
  }, { body: joinBytes(blobs) });
}

type Installed = Pick<LayoutPlan, "key" | "manifest">;

/** The layout that was last installed over each connection. */
const lastInstalled = new WeakMap<Channel, Installed>();

/** Whether the next layout can probably be sent to the host as a small difference. */
export async function hasRecentLayout(link: Link): Promise<boolean> {
  return link.isConnected && lastInstalled.has(await link.channel());
}

/** Makes sure that the host has the layout. A whole snapshot is not sent before `goAhead` resolves. */
export async function installLayout(
  db: Db,
  link: Link,
  plan: LayoutPlan,
  { onBytes, goAhead }: { onBytes: OnBytes; goAhead?: Promise<void> },
): Promise<void> {
  const { key, manifest } = plan;
  const channel = await link.channel();
  const hasLayout = (): Promise<boolean> => link.request("has_layout", { key });
  const earlier = lastInstalled.get(channel);
  const isThere = (earlier && earlier.key !== key && await amendLayout(db, link, plan, earlier)) || await hasLayout();
  if (!isThere) {
    await goAhead;
    const turn = `layout ${key}`;
    const hasWaited = link.isInTurn(turn);
    await link.inTurn(turn, async () => {
      if (!hasWaited || !await hasLayout()) await sendLayout(db, link, plan, onBytes);
    });
  }
  lastInstalled.set(channel, { key, manifest });
}
