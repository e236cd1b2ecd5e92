import { basename, dirname, join, relative } from "node:path";
import { entriesOf, isWithin, realPath, statOf } from "../../base/paths.ts";
import type { Db } from "../../store/db.ts";
import { loadBlobs, type Manifest } from "./store.ts";

/** The files among which a job's script is looked for. Paths are absolute, as if the code lay in the project's folder. */
export interface CodeTree {
  /** What messages call its top folder. */
  label: string;
  folderName: string;
  realPath(path: string): string;
  exists(path: string): boolean;
  /** Null unless it is a file. */
  sizeOf(path: string): number | null;
  namesIn(folder: string): string[];
  read(path: string): Promise<Uint8Array>;
}

const MAX_LINKS = 40;

export function treeOnDisk(root: string): CodeTree {
  return {
    label: root,
    folderName: basename(root),
    realPath,
    exists: (path) => statOf(path) !== null,
    sizeOf: (path) => statOf(path)?.isFile ? Deno.statSync(path).size : null,
    namesIn: (folder) => entriesOf(folder).map(({ name }) => name),
    read: (path) => Deno.readFile(path),
  };
}

/** It never looks at this machine's files, so the server's own copy of a script cannot stand in for the client's. */
export function uploadedTree(db: Db, root: string, { files, symlinks, upload }: Manifest): CodeTree {
  const [byPath, links] = [new Map(files.map((file) => [file[0], file])), new Map(symlinks)];
  const folderName = upload!.folderName;
  const follow = (path: string): string => {
    let [real, left, followed] = [root, relative(root, path).split("/"), 0];
    while (left.length) {
      const next = join(real, left.shift()!);
      const target = followed < MAX_LINKS ? links.get(relative(root, next)) : undefined;
      if (target === undefined) real = next;
      else [left, followed] = [[...target.split("/"), ...left], followed + 1];
    }
    return real;
  };
  const treePath = (path: string): string => isWithin(path, root) ? follow(path) : path;
  const inside = (path: string): string => relative(root, treePath(path));
  return {
    label: "the top folder of your checkout",
    folderName,
    realPath: treePath,
    exists: (path) => byPath.has(inside(path)),
    sizeOf: (path) => byPath.get(inside(path))?.[3] ?? null,
    namesIn(folder): string[] {
      const wanted = inside(folder) || ".";
      return files.filter(([path]) => dirname(path) === wanted).map(([path]) => basename(path));
    },
    read: async (path) => (await loadBlobs(db, [byPath.get(inside(path))!]))[0],
  };
}
