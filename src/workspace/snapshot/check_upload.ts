import { quote, utf8 } from "../../base/text.ts";
import { BrokerError } from "../../errors/error.ts";
import type { CodeRules } from "../../policy/code_rules.ts";
import { isAtOrBelow } from "../sync/local_files.ts";
import type { Manifest } from "./store.ts";
import { checkLimits, writtenRoots } from "./take.ts";

/** An uploaded tree is untrusted. These checks keep all of it inside its own folder, wherever that is laid out. */

const MAX_PATH_BYTES = 2048;
const MAX_NAME_BYTES = 255;
const MAX_DEPTH = 64;

function refusal(path: string, why: string): BrokerError {
  return new BrokerError("INVALID_ARGUMENT", `The uploaded code has ${quote(path.toWellFormed())}, which ${why}.`, {
    hint: "Rename it, move it, or add it to .gitignore.",
  });
}

function isPlainName(name: string): boolean {
  // Only a name of more than 85 characters can have more than 255 bytes.
  const fits = name.length <= MAX_NAME_BYTES / 3 || utf8(name).length <= MAX_NAME_BYTES;
  return fits && !["", ".", ".."].includes(name) && !name.includes("\0") && name.isWellFormed();
}

/** Whether the path is relative, goes only downward, and fits any file system. */
export function isPlainPath(path: string): boolean {
  if (path.length > MAX_PATH_BYTES / 3 && utf8(path).length > MAX_PATH_BYTES) return false;
  const names = path.split("/");
  return names.length <= MAX_DEPTH && names.every(isPlainName);
}

/** Only a leading `..` is sure to climb a real folder. After another link, it could lead anywhere. */
export function staysInside([path, target]: Manifest["symlinks"][number]): boolean {
  if (target === ".") return true;
  const names = target.split("/");
  const firstName = names.findIndex((name) => name !== "..");
  const climbs = firstName < 0 ? names.length : firstName;
  return climbs < path.split("/").length && (firstName < 0 || isPlainPath(names.slice(climbs).join("/")));
}

function checkPaths(paths: string[], folders: string[]): void {
  const taken = new Set<string>();
  for (const path of [...paths, ...folders]) {
    if (!isPlainPath(path)) throw refusal(path, "leaves its folder, or is too long or too deep for a path");
  }
  for (const path of paths) {
    if (taken.has(path)) throw refusal(path, "is named twice");
    taken.add(path);
  }
  const isCovered = (path: string): boolean => isAtOrBelow(path.slice(0, Math.max(0, path.lastIndexOf("/"))), taken);
  const covered = paths.find(isCovered) ?? folders.find((path) => isAtOrBelow(path, taken));
  if (covered !== undefined) throw refusal(covered, "lies below a file or a link");
}

export function checkUpload(rules: CodeRules, { files, symlinks, repository, upload }: Manifest): void {
  const all = [...files, ...repository?.files ?? []];
  checkLimits(all.map(([path, , , size]) => [path, size]));
  const { folders, folderName } = upload!;
  checkPaths([...all, ...symlinks].map(([path]) => path), folders);
  const written = new Set([...writtenRoots(rules), ".git"]);
  const misplaced = [...[...files, ...symlinks].map(([path]) => path), ...folders].find((path) =>
    isAtOrBelow(path, written)
  );
  if (misplaced !== undefined) throw refusal(misplaced, "lies in .git, or in a write, output or cache root");
  const leaving = symlinks.find((link) => !staysInside(link));
  if (leaving) {
    throw refusal(leaving[0], `is a link that may lead outside the code, to ${quote(leaving[1].toWellFormed())}`);
  }
  if (!isPlainName(folderName) || folderName.includes("/")) throw refusal(folderName, "is no name for its folder");
  if (!repository) return;
  const stray = repository.files.find(([path]) => !path.startsWith(".git/"));
  if (stray) throw refusal(stray[0], "is no part of a repository");
  const { prefix } = repository;
  if (prefix !== "" && !(prefix.endsWith("/") && isPlainPath(prefix.slice(0, -1)))) {
    throw refusal(prefix, "is no place in a repository");
  }
}
