import { join } from "node:path";
import { forEachLimited } from "../../base/async.ts";
import { Memo } from "../../base/collections.ts";
import { keyOf, sha256 } from "../../base/hash.ts";
import { entriesOf, removeIfExists, writeAtomic } from "../../base/paths.ts";
import { utf8 } from "../../base/text.ts";
import type { Db } from "../../store/db.ts";
import { askGit, type GitState } from "./git_state.ts";
import { ignoreLine } from "./list.ts";
import { isPrivateKey, isSecretName, MAX_KEY_BYTES } from "./secrets.ts";
import { loadManifest, saveSnapshot, type SnapshotFile, touchSnapshot } from "./store.ts";

/**
 * The small repository that a job finds in its working folder: recent commits, their tags, and an index in which only the
 * files that were changed at submission differ. It holds no other file's content, so it costs little to send.
 */

const MAX_COMMITS = 500;
const MAX_CHANGED_FILES = 200;
const MAX_BLOB_BYTES = 1024 * 1024;

interface TreeEntry {
  type: string;
  id: string;
  size: number;
  path: string;
}

async function treeOf(root: string, commit: string): Promise<TreeEntry[]> {
  const listed = await askGit(root, ["ls-tree", "-r", "-t", "-l", "-z", "--full-tree", commit]) ?? "";
  return [...listed.matchAll(/\d+ (\w+) (\w+) +(\S+)\t([^\0]*)\0/g)]
    .map(([, type, id, size, path]) => ({ type, id, size: Number(size), path }));
}

/** The committed versions that `git diff` needs. A secret is left out, and then shows as unchanged. */
async function changedBlobs(root: string, git: GitState, tree: TreeEntry[]): Promise<TreeEntry[]> {
  const changed = new Set(git.changed);
  const blobs = tree.filter(({ type, size, path }) =>
    type === "blob" && changed.has(path) && size <= MAX_BLOB_BYTES && !path.split("/").some(isSecretName)
  ).slice(0, MAX_CHANGED_FILES);
  const safe: TreeEntry[] = [];
  await forEachLimited(blobs, 4, async (blob) => {
    const text = blob.size > MAX_KEY_BYTES || blob.path.endsWith(".py")
      ? ""
      : await askGit(root, ["cat-file", "blob", blob.id]);
    if (text !== null && !isPrivateKey(blob.path, utf8(text))) safe.push(blob);
  });
  return safe;
}

async function originOf(root: string): Promise<string | undefined> {
  return (await askGit(root, ["config", "--get", "remote.origin.url"]))?.trim();
}

function configOf({ commit, prefix }: GitState, origin?: string): string {
  const isSha256 = commit.length === 64;
  return [
    `[core]\nrepositoryformatversion = ${isSha256 ? 1 : 0}\nbare = false\nfilemode = false`,
    // The host keeps the working folder as deep below a folder of its own as the project lies in the repository.
    prefix && `worktree = ${"../".repeat(prefix.split("/").length)}`,
    isSha256 && "[extensions]\nobjectformat = sha256",
    origin && `[remote "origin"]\nurl = ${JSON.stringify(origin.replace(/\/\/[^/]*@/, "//"))}`,
  ].filter(Boolean).join("\n") + "\n";
}

/** What does not change while the user edits: the commit's history, and the entries of its tree. */
interface Past {
  /** By commit. */
  parents: Map<string, string[]>;
  topTree: string;
  tree: TreeEntry[];
}

const pasts = new Memo<Past>(2);

function pastOf(root: string, commit: string): Promise<Past> {
  return pasts.get(`${root} ${commit}`, async () => {
    const [history, topTree, tree] = await Promise.all([
      askGit(root, ["rev-list", "--parents", `--max-count=${MAX_COMMITS}`, commit]),
      askGit(root, ["rev-parse", `${commit}^{tree}`]),
      treeOf(root, commit),
    ]);
    const lines = (history ?? "").trim().split("\n").map((line) => line.split(" "));
    return { parents: new Map(lines.map(([id, ...rest]) => [id, rest])), topTree: topTree?.trim() ?? "", tree };
  });
}

/** Runs git in the new repository, which can read the objects of the real one meanwhile. */
type InCopy = (args: string[], input?: string) => Promise<string | null>;

function packObjects(inCopy: InCopy, ids: string[]): Promise<unknown> {
  return inCopy(["pack-objects", "-q", "objects/pack/pack"], [...ids, ""].join("\n"));
}

function writeFiles(folder: string, files: Record<string, string>): void {
  for (const [path, text] of Object.entries(files)) writeAtomic(join(folder, path), text);
}

async function writeHistory(folder: string, inCopy: InCopy, root: string, git: GitState): Promise<void> {
  const { commit, branch } = git;
  const { parents, topTree, tree } = await pastOf(root, commit);
  const oldest = [...parents].filter(([, ids]) => ids.length === 0 || ids.some((id) => !parents.has(id)));
  const tags = git.tags.map((line) => line.split(" ")).filter(([id, behind]) => parents.has(behind || id));
  const folders = tree.filter(({ type }) => type === "tree").map(({ id }) => id);
  await packObjects(inCopy, [...parents.keys(), topTree, ...tags.map(([id]) => id), ...folders]);
  const refs = [...(branch ? [[commit, "", `refs/heads/${branch}`]] : []), ...tags];
  writeFiles(folder, {
    shallow: oldest.map(([id]) => `${id}\n`).join(""),
    "packed-refs": refs.map(([id, , name]) => `${id} ${name}\n`).join(""),
  });
}

/** The index, and the committed versions of the changed files. */
async function writeChanges(inCopy: InCopy, root: string, git: GitState): Promise<void> {
  const [{ tree }] = await Promise.all([pastOf(root, git.commit), inCopy(["read-tree", git.commit])]);
  const blobs = await changedBlobs(root, git, tree);
  const differing = new Set(blobs.map(({ path }) => path));
  const unchanged = tree.filter(({ type, path }) => type !== "tree" && !differing.has(path));
  // A file that was added but not committed is in the index as an empty one, so that it shows as a change.
  const committed = new Set(tree.map(({ path }) => path));
  const added = git.changed.filter((path) => !committed.has(path));
  const empty = added.length ? (await inCopy(["hash-object", "-w", "--stdin"], ""))?.trim() : undefined;
  const writeIndex = async (): Promise<void> => {
    await inCopy(
      ["update-index", "--skip-worktree", "-z", "--stdin"],
      unchanged.map(({ path }) => `${path}\0`).join(""),
    );
    if (empty) {
      await inCopy(["update-index", "-z", "--index-info"], added.map((path) => `100644 ${empty}\t${path}\0`).join(""));
    }
  };
  const packed = [...blobs.map(({ id }) => id), ...(empty ? [empty] : [])];
  await Promise.all([packed.length && packObjects(inCopy, packed), writeIndex()]);
}

function filesBelow(top: string, folder = ""): string[] {
  return entriesOf(join(top, folder)).flatMap(({ name, isDirectory }) =>
    isDirectory ? filesBelow(top, join(folder, name)) : [join(folder, name)]
  );
}

/** Some of the repository's files, which are in the store afterwards. `write` is called only if `key` is new. */
async function storePart(
  db: Db,
  git: GitState,
  key: unknown[],
  write: (folder: string, inCopy: InCopy) => Promise<void>,
): Promise<SnapshotFile[]> {
  const id = keyOf(key);
  if (await touchSnapshot(db, id)) return (await loadManifest(db, id)).files;
  const folder = Deno.makeTempDirSync({ prefix: "gpubroker-git-" });
  try {
    writeFiles(folder, {
      HEAD: git.branch ? `ref: refs/heads/${git.branch}\n` : `${git.commit}\n`,
      config: configOf(git),
      "refs/.keep": "",
      "objects/pack/.keep": "",
      "objects/info/alternates": `${git.commonDir}/objects\n`,
    });
    const options = ["--git-dir=.", "--work-tree=.", "-c", "core.hooksPath=/dev/null"];
    await write(folder, (args, input) => askGit(folder, [...options, ...args], input));
    Deno.removeSync(join(folder, "objects/info"), { recursive: true });
    const read = (path: string): Uint8Array => Deno.readFileSync(join(folder, path.slice(".git/".length)));
    const files = filesBelow(folder).map((name): SnapshotFile => {
      const bytes = read(`.git/${name}`);
      return [`.git/${name}`, sha256(bytes), false, bytes.length];
    });
    await saveSnapshot(db, { id, manifest: { files, symlinks: [], large: [], others: [] } }, ([path]) => read(path));
    return files;
  } finally {
    removeIfExists(folder);
  }
}

/**
 * The repository's files, which are in the store afterwards. `ignored` is what `git status` must not show. The history is a
 * part of its own, so that an edit neither packs nor sends it again.
 */
export async function storeRepository(db: Db, root: string, git: GitState, ignored: string[]): Promise<SnapshotFile[]> {
  const { commit, branch, prefix, changed, tags } = git;
  const [changes, history] = await Promise.all([
    storePart(db, git, ["changes", commit, branch, prefix, changed, ignored], (folder, inCopy) => {
      writeFiles(folder, { "info/exclude": ignored.map((path) => ignoreLine(prefix + path)).join("") });
      return writeChanges(inCopy, root, git);
    }),
    storePart(db, git, ["history", root, commit, branch, prefix, tags], async (folder, inCopy) => {
      const [origin] = await Promise.all([originOf(root), writeHistory(folder, inCopy, root, git)]);
      writeFiles(folder, { config: configOf(git, origin) });
    }),
  ]);
  // Both parts have a config, and the history's is the whole one.
  return [...new Map([...changes, ...history].map((file) => [file[0], file])).values()];
}
