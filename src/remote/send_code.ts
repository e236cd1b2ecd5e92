import { basename, join } from "node:path";
import { sum } from "../base/collections.ts";
import { keyOf } from "../base/hash.ts";
import { entriesOf, isWithin } from "../base/paths.ts";
import { formatBytes, joinBytes, quote, shorten } from "../base/text.ts";
import { BrokerError, orError } from "../errors/error.ts";
import type { CodeRules } from "../policy/code_rules.ts";
import { isInside } from "../policy/place.ts";
import { type Db, insert } from "../store/db.ts";
import { MAX_BLOBS, MAX_NAMED_PATHS, uploadCode } from "../tools/remote/upload_code.ts";
import { staysInside } from "../workspace/snapshot/check_upload.ts";
import { emptyFolders } from "../workspace/snapshot/layout.ts";
import { bySize, loadBlobs, type Manifest, type Snapshot, type SnapshotFile } from "../workspace/snapshot/store.ts";
import { projectRoots, type Snapshots } from "../workspace/snapshot/take.ts";
import { MAX_UPLOAD_BYTES, type Receipt, type SentCode, timedFilesOf } from "../workspace/snapshot/uploads.ts";
import type { Connection } from "./connection.ts";

/** Sends a snapshot of the checkout: what differs from the last one that was sent, and the files that the server lacks. */

export interface Sender {
  connection: Connection;
  db: Db;
  snapshots: Snapshots;
  rules: CodeRules;
  /** Whose uploads, to which project. */
  account: string;
  onProgress?(text: string): void;
}

interface Base {
  uploadId: string;
  manifest: Manifest;
}

/** Changed files of up to this size in all go with the first request, which saves asking whether the server has them. */
const SEND_UNASKED_BYTES = 256 * 1024;
const MAX_ROUNDS = 5;
const MAX_NAMED = 3;

function baseName({ connection, rules, account }: Sender): string {
  return `last upload ${keyOf([connection.server, rules.root, account])}`;
}

async function lastUpload(sender: Sender): Promise<Base | null> {
  const [row] = await sender.db.query<{ value: string }>("SELECT value FROM settings WHERE name = ?", [
    baseName(sender),
  ]);
  if (!row) return null;
  const { uploadId, snapshotId } = JSON.parse(row.value);
  const manifest = await orError(sender.snapshots.manifest(snapshotId));
  return manifest instanceof BrokerError ? null : { uploadId, manifest };
}

function linksThatLeave({ symlinks }: Manifest): string[] {
  return symlinks.filter((link) => !staysInside(link)).map(([path]) => path);
}

/** What the job would have found on this machine, and will not find on the server. */
function leftBehind(rules: CodeRules, manifest: Manifest): string[] {
  const roots = projectRoots(rules);
  const ignored = manifest.others.filter((path) => path !== ".git" && !roots.some((root) => isWithin(root, path)));
  const data = rules.settings.data_roots.filter((root) => isInside(root) && entriesOf(join(rules.root, root)).length);
  return [...manifest.large, ...linksThatLeave(manifest), ...data, ...ignored];
}

/** About what git tracks and the job does not get, which a user would not expect. */
export function leftOutWarnings(manifest: Manifest): string[] {
  const warning = (paths: string[], what: string): string[] => {
    const named = paths.slice(0, MAX_NAMED).map((path) => quote(shorten(path, 80))).join(", ");
    const more = paths.length > MAX_NAMED ? ` and ${paths.length - MAX_NAMED} more` : "";
    return paths.length
      ? [`${what} stay on this machine: ${named}${more}. Data belongs in the server's data_roots.`]
      : [];
  };
  return [
    ...warning(manifest.large, "Files over 10 MB"),
    ...warning(linksThatLeave(manifest), "Links that lead out of the checkout"),
  ];
}

function changesSince(base: Base | null, rules: CodeRules, { manifest, commit, dirty }: Snapshot): SentCode {
  const before = new Map((base ? timedFilesOf(base.manifest) : []).map((file) => [file[0], file]));
  const files = timedFilesOf(manifest).filter((file) => {
    const known = before.get(file[0]);
    before.delete(file[0]);
    return !known?.every((field, index) => field === file[index]);
  });
  const { repository } = manifest;
  return {
    base: base?.uploadId,
    removed: [...before.keys()],
    files,
    symlinks: manifest.symlinks.filter(staysInside),
    repository: repository?.files.every(([, , , size]) => size <= MAX_UPLOAD_BYTES) ? repository : undefined,
    commit,
    dirty,
    checkout: rules.root,
    folderName: basename(rules.root),
    folders: emptyFolders(rules.root, manifest).slice(0, MAX_NAMED_PATHS),
    leftBehind: leftBehind(rules, manifest).slice(0, MAX_NAMED_PATHS),
  };
}

function filesByHash({ files, repository }: Manifest): Map<string, SnapshotFile> {
  return new Map([...files, ...repository?.files ?? []].map((file) => [file[1], file]));
}

function worthSendingUnasked(base: Base | null, byHash: Map<string, SnapshotFile>): SnapshotFile[] {
  if (!base) return [];
  const known = filesByHash(base.manifest);
  const changed = [...byHash.values()].filter(([, hash]) => !known.has(hash));
  return changed.length <= MAX_BLOBS && sum(changed.map(([, , , size]) => size)) <= SEND_UNASKED_BYTES ? changed : [];
}

async function send({ connection, db }: Sender, files: SnapshotFile[], code?: SentCode): Promise<Receipt> {
  const blobs = files.length ? await loadBlobs(db, files) : [];
  const input = { sizes: blobs.map(({ length }) => length), code };
  return await connection.send(uploadCode.name, { input, payload: joinBytes(blobs) });
}

/** Each batch is stored as it arrives, so an upload that was cut goes on from there. */
async function sendMissing(sender: Sender, files: SnapshotFile[]): Promise<void> {
  const bytesOf = (some: SnapshotFile[]): number => sum(some.map(([, , , size]) => size));
  const total = bytesOf(files);
  const batches = bySize(files);
  let done = 0;
  for (const batch of batches) {
    if (batches.length > 1) sender.onProgress?.(`sending the code: ${formatBytes(done)} of ${formatBytes(total)}`);
    await send(sender, batch);
    done += bytesOf(batch);
  }
}

/** Returns the id that the server has for the code. */
export async function sendCode(sender: Sender, snapshot: Snapshot): Promise<string> {
  const tooLarge = snapshot.manifest.files.find(([, , , size]) => size > MAX_UPLOAD_BYTES);
  if (tooLarge) {
    throw new BrokerError("LIMIT_EXCEEDED", `${quote(tooLarge[0])} is larger than 32 MiB, the limit for sending.`, {
      hint: "Move its data to one of the server's data_roots.",
    });
  }
  const byHash = filesByHash(snapshot.manifest);
  let base = await lastUpload(sender);
  for (let round = 0; round < MAX_ROUNDS; round++) {
    const unasked = round === 0 ? worthSendingUnasked(base, byHash) : [];
    const receipt = await send(sender, unasked, changesSince(base, sender.rules, snapshot));
    if ("upload_id" in receipt) {
      const row = {
        name: baseName(sender),
        value: JSON.stringify({ uploadId: receipt.upload_id, snapshotId: snapshot.id }),
      };
      await insert(sender.db, "settings", [row], "ON CONFLICT (name) DO UPDATE SET value = excluded.value");
      return receipt.upload_id;
    }
    if ("lacks_base" in receipt) base = null;
    else await sendMissing(sender, receipt.missing.map((hash) => byHash.get(hash)!));
  }
  throw sender.connection.unreachable("it keeps asking for code that it has been sent");
}
