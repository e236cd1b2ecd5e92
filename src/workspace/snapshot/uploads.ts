import { sha256 } from "../../base/hash.ts";
import { quote } from "../../base/text.ts";
import { BrokerError, invalidArgument, policyDenied } from "../../errors/error.ts";
import type { Policy } from "../../policy/parse.ts";
import { tomlLine } from "../../policy/toml.ts";
import type { Db } from "../../store/db.ts";
import { checkUpload } from "./check_upload.ts";
import {
  blobSizes,
  codeHashOf,
  type Manifest,
  saveManifest,
  type Snapshot,
  type SnapshotFile,
  touchSnapshot,
  type Upload,
} from "./store.ts";
import type { Snapshots } from "./take.ts";

/** Snapshots that clients on other machines send. */

/** The most that one request to upload holds, and so the most for one file. */
export const MAX_UPLOAD_BYTES = 32 * 1024 * 1024;

export type TimedFile = [...SnapshotFile, changedAt: number];

/** A checkout's code, as it differs from `base`, which is an earlier upload of the same owner. */
export interface SentCode
  extends Pick<Upload, "commit" | "dirty" | "folders" | "checkout" | "folderName" | "leftBehind"> {
  base?: string;
  removed: string[];
  files: TimedFile[];
  symlinks: Manifest["symlinks"];
  repository?: Manifest["repository"];
}

/** The snapshot's id once it is whole, and otherwise what the client has yet to send. */
export type Receipt = { upload_id: string } | { missing: string[] } | { lacks_base: true };

interface Services {
  db: Db;
  snapshots: Snapshots;
}

export function checkAcceptsUploads({ settings }: { settings: Pick<Policy["settings"], "accept_uploads"> }): void {
  if (settings.accept_uploads) return;
  throw policyDenied("This broker's policy runs no code that is sent to it.", tomlLine("accept_uploads", true));
}

export function timedFilesOf({ files, times }: Pick<Manifest, "files" | "times">): TimedFile[] {
  return files.map((file, index) => [...file, Math.max(0, times?.[index] ?? 0)]);
}

/** Null for a snapshot that is gone, or that is not this owner's upload to this project. */
async function findUpload(
  { db, snapshots }: Services,
  { project }: Policy,
  owner: string,
  id: string,
): Promise<Snapshot | null> {
  if (!await touchSnapshot(db, id)) return null;
  const manifest = await snapshots.manifest(id);
  const { upload } = manifest;
  if (upload?.project !== project || upload.owner !== owner) return null;
  return { id, manifest, codeHash: upload.codeHash, commit: upload.commit, dirty: upload.dirty };
}

export async function ownUpload(services: Services, policy: Policy, owner: string, id: string): Promise<Snapshot> {
  checkAcceptsUploads(policy);
  const found = await findUpload(services, policy, owner, id);
  if (found) return found;
  throw new BrokerError("JOB_NOT_FOUND", `${owner} has no uploaded code ${quote(id)} in this project.`, {
    hint: "Uploaded code is kept for 30 days after its last use. Launch or retry from the checkout that has it.",
  });
}

function manifestOf(sent: SentCode, base: Manifest | undefined, { project }: Policy, owner: string): Manifest {
  const { symlinks, repository, commit, dirty, folders, checkout, folderName, leftBehind } = sent;
  const replaced = new Set([...sent.removed, ...sent.files.map(([path]) => path)]);
  const kept = base ? timedFilesOf(base).filter(([path]) => !replaced.has(path)) : [];
  const timed = [...kept, ...sent.files].sort(([a], [b]) => a < b ? -1 : 1);
  const files = timed.map(([path, hash, executable, size]): SnapshotFile => [path, hash, executable, size]);
  const codeHash = codeHashOf({ files, symlinks });
  const upload = { project, owner, codeHash, commit, dirty, folders, checkout, folderName, leftBehind };
  return { files, times: timed.map((file) => file[4]), symlinks, large: [], others: [], repository, upload };
}

/** Checks the code, and stores it as a snapshot if the store has all its files. */
export async function receiveCode(services: Services, policy: Policy, owner: string, sent: SentCode): Promise<Receipt> {
  const base = sent.base === undefined ? undefined : await findUpload(services, policy, owner, sent.base);
  if (base === null) return { lacks_base: true };
  const manifest = manifestOf(sent, base?.manifest, policy, owner);
  checkUpload(policy, manifest);
  // The base's files are kept for as long as it is.
  const ofBase = new Map(base?.manifest.repository?.files.map(([, hash, , size]) => [hash, size]));
  const unproved = [...sent.files, ...sent.repository?.files ?? []].filter(([, hash, , size]) =>
    ofBase.get(hash) !== size
  );
  const hashes = [...new Set(unproved.map(([, hash]) => hash))];
  const sizes = await blobSizes(services.db, hashes);
  const wrong = unproved.find(([, hash, , size]) => (sizes.get(hash) ?? size) !== size);
  if (wrong) throw invalidArgument(`${quote(wrong[0])} does not have the size that is stated for it.`, "Launch again.");
  if (sizes.size < hashes.length) return { missing: hashes.filter((hash) => !sizes.has(hash)) };
  const id = sha256(JSON.stringify(manifest)).slice(0, 32);
  await saveManifest(services.db, id, manifest);
  services.snapshots.remember({ id, manifest });
  return { upload_id: id };
}
