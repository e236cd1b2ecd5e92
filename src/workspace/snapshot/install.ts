import { join } from "node:path";
import { sum } from "../../base/collections.ts";
import { joinBytes } from "../../base/text.ts";
import type { Channel } from "../../nodes/channel/channel.ts";
import type { Link } from "../../nodes/channel/link.ts";
import { outermost, type Place } from "../../policy/place.ts";
import type { Db } from "../../store/db.ts";
import { bySize, loadBlobs, type Manifest, type SnapshotFile } from "./store.ts";

/** More than this would hold up other requests on the warm channel. */
export const SMALL_UPLOAD_BYTES = 256 * 1024;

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
