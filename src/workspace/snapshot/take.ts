import { basename, dirname, join, relative, resolve } from "node:path";
import { Memo, sum } from "../../base/collections.ts";
import { keyOf, sha256 } from "../../base/hash.ts";
import { expandHome, isWithin, readTextIfExists, stampOf, statOf, upwardFrom, writeAtomic } from "../../base/paths.ts";
import { controlHostName } from "../../base/state_folder.ts";
import { formatBytes, plural } from "../../base/text.ts";
import { BrokerError } from "../../errors/error.ts";
import type { CodeRules } from "../../policy/code_rules.ts";
import { isInside, isUnder, outermost, type Place } from "../../policy/place.ts";
import type { Db } from "../../store/db.ts";
import { askGit, type GitState, readGitState } from "./git_state.ts";
import { listProject } from "./list.ts";
import { storeRepository } from "./repository.ts";
import { isPrivateKey } from "./secrets.ts";
import { Stamps } from "./stamps.ts";
import { codeHashOf, loadManifest, type Manifest, saveSnapshot, type Snapshot, touchSnapshot } from "./store.ts";

export const MAX_FILES = 50_000;
const MAX_BYTES = 512 * 1024 * 1024;
const MAX_CODE_FILE_BYTES = 10 * 1024 * 1024;
/** File times can be this coarse, so a younger file may change again without its stamp showing it. */
const SETTLED_MS = 2000;

/** By path: the file's stamp, and its hash or null for a private key. */
type HashCache = Map<string, [stamp: string, hash: string | null]>;

class ChangedMeanwhile extends Error {}

/** Git has more settings than these, so a scan is also repeated after a while. */
const USER_GIT_FILES = ["~/.gitconfig", "~/.config/git/config", "~/.config/git/ignore"];
const SCAN_LIFE_MS = 600_000;

interface Scan {
  snapshot: Snapshot;
  /** Of all that was read to make it. */
  stamps: Stamps;
  askedFor: string;
  began: number;
}

async function stillHolds({ stamps, askedFor, began }: Scan, policy: CodeRules, entry: string[]): Promise<boolean> {
  return askedFor === JSON.stringify([policy.hash, entry]) && Date.now() - began < SCAN_LIFE_MS &&
    await stamps.areCurrent();
}

/** The policy file and what jobs write do not count. */
function isDirty({ prefix, changed, untracked }: GitState, { files, symlinks }: Manifest, policy: CodeRules): boolean {
  const notCode = [...writtenRoots(policy), basename(policy.path)];
  if (changed.some((path) => !isUnder(path.slice(prefix.length), notCode))) return true;
  const added = untracked.map((path) => path.slice(prefix.length)).filter((path) => !isUnder(path, notCode));
  const paths = added.length ? [...files, ...symlinks].map(([path]) => path) : [];
  const covered = new Set(paths.flatMap((path) => [...upwardFrom(path)]));
  return added.some((path) => covered.has(path));
}

/** The roots that lie in the project. Only scripts among data are ever part of a snapshot. */
export function projectRoots({ settings }: CodeRules): Place[] {
  const { write_roots, output_roots, data_roots, cache_roots } = settings;
  return outermost([...write_roots, ...output_roots, ...data_roots, ...cache_roots].filter(isInside));
}

/** Those of the project's roots that jobs or gpubroker write to. */
export function writtenRoots({ settings }: CodeRules): Place[] {
  return outermost([...settings.write_roots, ...settings.output_roots, ...settings.cache_roots].filter(isInside));
}

export function checkLimits(sizes: [path: string, size: number][]): void {
  const bytes = sum(sizes.map(([, size]) => size));
  if (sizes.length <= MAX_FILES && bytes <= MAX_BYTES) return;
  const byCount = sizes.length > MAX_FILES;
  const folders = [...Map.groupBy(sizes, ([path]) => path.includes("/") ? `${path.split("/")[0]}/` : "./")]
    .map(([folder, files]) => ({ folder, count: files.length, bytes: sum(files.map(([, size]) => size)) }))
    .sort((a, b) => byCount ? b.count - a.count : b.bytes - a.bytes)
    .slice(0, 5)
    .map(({ folder, count, bytes }) => `${folder} (${plural(count, "file")}, ${formatBytes(bytes)})`);
  const message = `The project's code is ${plural(sizes.length, "file")} and ${formatBytes(bytes)}; a snapshot holds ` +
    `at most 50,000 files and 512 MiB. The largest folders: ${folders.join(", ")}.`;
  throw new BrokerError("LIMIT_EXCEEDED", message, { hint: "Add what is not code to .gitignore or to data_roots." });
}

/** A link must lead to the same place from a snapshot: relative within the project, absolute beyond it. */
function linkTarget(root: string, path: string): string {
  const folder = dirname(join(root, path));
  const target = resolve(folder, Deno.readLinkSync(join(root, path)));
  return isWithin(target, root) ? relative(folder, target) || "." : target;
}

/** Freezes a project's code into the store, reading only the files that have changed. */
export class Snapshots {
  readonly #caches = new Map<string, HashCache>();
  readonly #lastScans = new Map<string, Scan>();
  readonly #manifests = new Memo<Manifest>(4);

  constructor(private readonly db: Db, private readonly stateFolder: string) {}

  manifest(id: string): Promise<Manifest> {
    return this.#manifests.get(id, () => loadManifest(this.db, id));
  }

  /** Saves `manifest` a look at the store for a snapshot that this process has just made. */
  remember({ id, manifest }: Pick<Snapshot, "id" | "manifest">): void {
    this.#manifests.get(id, () => Promise.resolve(manifest));
  }

  /** `entry` names files that are code even if git ignores them. */
  async take(policy: CodeRules, entry: string[]): Promise<Snapshot> {
    const last = this.#lastScans.get(policy.root);
    if (last && await stillHolds(last, policy, entry) && await touchSnapshot(this.db, last.snapshot.id)) {
      return last.snapshot;
    }
    for (let tries = 1;; tries++) {
      try {
        const scan = await this.#scan(policy, entry);
        const { snapshot } = scan;
        if (!await touchSnapshot(this.db, snapshot.id)) await this.#save(policy.root, snapshot);
        this.remember(snapshot);
        this.#lastScans.get(policy.root)?.stamps.close();
        this.#lastScans.set(policy.root, scan);
        return snapshot;
      } catch (error) {
        if (!(error instanceof ChangedMeanwhile || error instanceof Deno.errors.NotFound)) throw error;
        if (tries < 5) continue;
        const hint = "If it is not code, add it to .gitignore or move it to a write root.";
        throw new BrokerError("HOST_ERROR", `A file keeps changing while the code is read: ${error.message}`, { hint });
      }
    }
  }

  #save(root: string, snapshot: Snapshot): Promise<void> {
    return saveSnapshot(this.db, snapshot, ([path, hash]) => {
      const bytes = Deno.readFileSync(join(root, path));
      if (sha256(bytes) === hash) return bytes;
      this.#caches.get(root)?.delete(path);
      throw new ChangedMeanwhile(path);
    });
  }

  async #scan(policy: CodeRules, entry: string[]): Promise<Scan> {
    const { root } = policy;
    const began = Date.now();
    const roots = projectRoots(policy);
    const dataRoots = policy.settings.data_roots.filter(isInside);
    const [{ code, others, watched }, git] = await Promise.all([
      listProject(root, { roots: [...roots, ...writtenRoots(policy)], dataRoots, entry }),
      readGitState(root),
    ]);
    const stamps = new Stamps(root, began - SETTLED_MS);
    for (const path of [...watched, ...git?.watched ?? [], ...USER_GIT_FILES.map((name) => expandHome(name))]) {
      stamps.add(path, statOf(path, { follow: false }));
    }
    const manifest: Manifest = { files: [], times: [], symlinks: [], large: [], others };
    const regular: [string, Deno.FileInfo][] = [];
    for (const path of code) {
      const info = statOf(`${root}/${path}`, { follow: false });
      stamps.add(`${root}/${path}`, info);
      if (!info) continue;
      if (info.isSymlink) manifest.symlinks.push([path, linkTarget(root, path)]);
      else if (info.size > MAX_CODE_FILE_BYTES && !entry.includes(path)) manifest.large.push(path);
      else regular.push([path, info]);
    }
    checkLimits(regular.map(([path, { size }]) => [path, size]));
    const hashes = this.#hashAll(root, regular);
    for (const [index, [path, { mode, size, mtime }]] of regular.entries()) {
      const hash = hashes[index];
      if (hash) {
        manifest.files.push([path, hash, (mode! & 0o100) !== 0, size]);
        manifest.times!.push(mtime?.getTime() ?? 0);
      } else others.push(path);
    }
    const codeHash = codeHashOf(manifest);
    // An outer repository, such as one for dotfiles, may have nothing to do with the project.
    const isInRepository = git && (git.prefix === "" || await askGit(root, ["ls-tree", git.commit, "./"]));
    const notCode = [...roots, basename(policy.path)];
    if (isInRepository) {
      const files = await storeRepository(this.db, root, git, [...notCode, ...others]);
      manifest.repository = { files, prefix: git.prefix };
    }
    const snapshot = {
      id: keyOf([codeHash, manifest.times, manifest.large, others, manifest.repository]),
      codeHash,
      commit: isInRepository ? git.commit : null,
      dirty: isInRepository ? isDirty(git, manifest, policy) : false,
      manifest,
    };
    return { snapshot, stamps, askedFor: JSON.stringify([policy.hash, entry]), began };
  }

  #hashAll(root: string, files: [string, Deno.FileInfo][]): (string | null)[] {
    const cacheFile = join(this.stateFolder, "hashes", `${keyOf([controlHostName(), root])}.json`);
    const before = this.#caches.get(root) ?? readCache(cacheFile);
    const after: HashCache = new Map();
    const settledBefore = Date.now() - SETTLED_MS;
    let hasLearned = false;
    const hashes = files.map(([path, info]) => {
      const stamp = stampOf(info);
      const known = before.get(path);
      if (known?.[0] === stamp) {
        after.set(path, known);
        return known[1];
      }
      const bytes = Deno.readFileSync(join(root, path));
      const hash = isPrivateKey(basename(path), bytes) ? null : sha256(bytes);
      if (info.ctime!.getTime() < settledBefore) {
        after.set(path, [stamp, hash]);
        hasLearned = true;
      }
      return hash;
    });
    this.#caches.set(root, after);
    try {
      if (hasLearned) writeAtomic(cacheFile, JSON.stringify([...after]));
    } catch { /* It is only a cache, and the store says so if the disk is full or read-only. */ }
    return hashes;
  }
}

function readCache(path: string): HashCache {
  try {
    return new Map(JSON.parse(readTextIfExists(path) ?? "[]"));
  } catch {
    return new Map();
  }
}
