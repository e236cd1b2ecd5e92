import { chunks } from "../../base/collections.ts";
import { sha256 } from "../../base/hash.ts";
import { BrokerError } from "../../errors/error.ts";
import { type Db, insert, placeholders } from "../../store/db.ts";

export type SnapshotFile = [path: string, hash: string, executable: boolean, size: number];

export interface Manifest {
  files: SnapshotFile[];
  /** When each of `files` was last changed, in epoch ms. Scripts pick the newest checkpoint by this. */
  times?: number[];
  symlinks: [path: string, target: string][];
  /** Too large to count as code, so treated as data. */
  large: string[];
  /** Ignored entries and secrets, which never leave this machine. */
  others: string[];
  /** What makes git answer for the submitted commit. `prefix` is the project's place in the repository. */
  repository?: { files: SnapshotFile[]; prefix: string };
  /** Set if a client has sent the code. `large` and `others` are then empty, since they would name the server's files. */
  upload?: Upload;
}

/** What is known of a checkout on another machine. */
export interface Upload extends Pick<Snapshot, "codeHash" | "commit" | "dirty"> {
  project: string;
  owner: string;
  /** Its path there, which is only shown and compared. */
  checkout: string;
  folderName: string;
  /** Ignored folders that a job starts with, empty. */
  folders: string[];
  /** What has stayed on that machine. */
  leftBehind: string[];
}

export interface Snapshot {
  id: string;
  /** Depends on the code alone. */
  codeHash: string;
  commit: string | null;
  /** The code differs from the commit. */
  dirty: boolean;
  manifest: Manifest;
}

const KEEP_MS = 30 * 86_400_000;

export function codeHashOf({ files, symlinks }: Pick<Manifest, "files" | "symlinks">): string {
  return sha256(JSON.stringify([files, symlinks]));
}

/** Marks the snapshot as in use. False if the store does not have it. */
export async function touchSnapshot(db: Db, id: string): Promise<boolean> {
  return (await db.query("UPDATE snapshots SET used_at = ? WHERE id = ? RETURNING id", [Date.now(), id])).length > 0;
}

/** By hash, the sizes of those that the store has. A blob that is old enough to be pruned at any moment counts as missing. */
export async function blobSizes(db: Db, hashes: string[]): Promise<Map<string, number>> {
  const sizes = new Map<string, number>();
  for (const batch of chunks(hashes, 500)) {
    const sql = `SELECT hash, LENGTH(data) AS size FROM blobs WHERE used_at > ? AND hash IN (${placeholders(batch)})`;
    const present = await db.query<{ hash: string; size: number }>(sql, [Date.now() - KEEP_MS / 2, ...batch]);
    for (const { hash, size } of present) sizes.set(hash, size);
  }
  return sizes;
}

export function saveBlobs(db: Db, blobs: [hash: string, data: Uint8Array][]): Promise<void> {
  const rows = [...new Map(blobs)].map(([hash, data]) => ({ hash, used_at: Date.now(), data }));
  return db.transaction((tx) =>
    insert(tx, "blobs", rows, "ON CONFLICT (hash) DO UPDATE SET used_at = excluded.used_at")
  );
}

/** Its files must be in the store already. */
export async function saveManifest(db: Db, id: string, manifest: Manifest): Promise<void> {
  const row = { id, used_at: Date.now(), manifest: JSON.stringify(manifest) };
  await insert(db, "snapshots", [row], "ON CONFLICT (id) DO UPDATE SET used_at = excluded.used_at");
}

export async function saveSnapshot(
  db: Db,
  { id, manifest }: Pick<Snapshot, "id" | "manifest">,
  read: (file: SnapshotFile) => Uint8Array,
): Promise<void> {
  const byHash = new Map(manifest.files.map((file) => [file[1], file]));
  for (const hash of (await blobSizes(db, [...byHash.keys()])).keys()) byHash.delete(hash);
  for (const files of bySize([...byHash.values()])) await saveBlobs(db, files.map((file) => [file[1], read(file)]));
  await saveManifest(db, id, manifest);
}

/** Batches of a few megabytes, so that neither memory nor a transaction grows with the project. */
export function bySize(files: SnapshotFile[]): SnapshotFile[][] {
  const batches: SnapshotFile[][] = [];
  let bytes = Infinity;
  for (const file of files) {
    if (bytes + file[3] > 4 * 1024 * 1024 || batches.at(-1)!.length >= 500) {
      batches.push([]);
      bytes = 0;
    }
    batches.at(-1)!.push(file);
    bytes += file[3];
  }
  return batches;
}

function pruned(): BrokerError {
  const hint = "Code is kept for 30 days after its last use. Launch the job again to run the current code.";
  return new BrokerError("JOB_NOT_FOUND", "The job's code is no longer in the store.", { hint });
}

export async function loadManifest(db: Db, id: string): Promise<Manifest> {
  const [row] = await db.query<{ manifest: string }>("SELECT manifest FROM snapshots WHERE id = ?", [id]);
  if (!row) throw pruned();
  return JSON.parse(row.manifest);
}

export async function loadBlobs(db: Db, files: SnapshotFile[]): Promise<Uint8Array[]> {
  const hashes = files.map(([, hash]) => hash);
  const sql = `SELECT hash, data FROM blobs WHERE hash IN (${placeholders(hashes)})`;
  const found = new Map(
    (await db.query<{ hash: string; data: Uint8Array }>(sql, hashes)).map((row) => [row.hash, row.data]),
  );
  if (hashes.some((hash) => !found.has(hash))) throw pruned();
  return hashes.map((hash) => found.get(hash) ?? new Uint8Array());
}

/** Drops snapshots that have not been used for 30 days and are not in `needed`, and then the files that only they had. */
export async function pruneSnapshots(db: Db, needed: string[]): Promise<void> {
  for (const id of needed) await touchSnapshot(db, id);
  const cutoff = Date.now() - KEEP_MS;
  await db.query("DELETE FROM snapshots WHERE used_at < ?", [cutoff]);
  const old = await db.query<{ hash: string }>("SELECT hash FROM blobs WHERE used_at < ?", [cutoff]);
  const unused = new Set(old.map(({ hash }) => hash));
  for (const { id } of unused.size ? await db.query<{ id: string }>("SELECT id FROM snapshots") : []) {
    const { files, repository } = await loadManifest(db, id);
    for (const [, hash] of [...files, ...repository?.files ?? []]) unused.delete(hash);
  }
  for (const hashes of chunks([...unused], 200)) {
    await db.query(`DELETE FROM blobs WHERE used_at < ? AND hash IN (${placeholders(hashes)})`, [cutoff, ...hashes]);
  }
}
