import { basename, dirname, join } from "node:path";

export function homeFolder(): string {
  return Deno.env.get("HOME") || "/";
}

export function expandHome(path: string, home: string = homeFolder()): string {
  return path === "~" || path.startsWith("~/") ? join(home, path.slice(1)) : path;
}

/** For normalised paths, both absolute or both relative. "." contains every relative path. */
export function isWithin(path: string, root: string): boolean {
  return root === "." || path === root || path.startsWith(root.endsWith("/") ? root : `${root}/`);
}

/** Follows links as far as the path exists. */
export function realPath(path: string): string {
  try {
    return Deno.realPathSync(path);
  } catch {
    return dirname(path) === path ? path : join(realPath(dirname(path)), basename(path));
  }
}

/** Null when nothing is there. */
export function statOf(path: string, { follow = true }: { follow?: boolean } = {}): Deno.FileInfo | null {
  try {
    return follow ? Deno.statSync(path) : Deno.lstatSync(path);
  } catch {
    return null;
  }
}

/** None for a folder that is missing or may not be read. */
export function entriesOf(folder: string): Deno.DirEntry[] {
  try {
    return [...Deno.readDirSync(folder)];
  } catch {
    return [];
  }
}

/** Changes whenever the file does. */
export function stampOf(info: Deno.FileInfo): string {
  return `${info.size}:${info.mtime?.getTime()}:${info.ctime?.getTime()}:${info.ino}`;
}

export function* upwardFrom(folder: string): Generator<string> {
  for (let at = folder;; at = dirname(at)) {
    yield at;
    if (dirname(at) === at) return;
  }
}

export function readTextIfExists(path: string): string | null {
  try {
    return Deno.readTextFileSync(path);
  } catch (error) {
    if (error instanceof Deno.errors.NotFound) return null;
    throw error;
  }
}

export function removeIfExists(path: string): void {
  try {
    Deno.removeSync(path, { recursive: true });
  } catch (error) {
    if (!(error instanceof Deno.errors.NotFound)) throw error;
  }
}

/** Readers see the old text or the new, never a part. An existing file keeps its mode, and a link its target. */
export function writeAtomic(path: string, text: string, mode = 0o644): void {
  const target = realPath(path);
  const draft = `${target}.${crypto.randomUUID()}.tmp`;
  Deno.mkdirSync(dirname(target), { recursive: true });
  try {
    Deno.writeTextFileSync(draft, text, { mode: statOf(target)?.mode ?? mode });
    Deno.renameSync(draft, target);
  } catch (error) {
    removeIfExists(draft);
    throw error;
  }
}

/** The home folder and the file system's top hold far more than one project. */
export function isHomeOrTop(folder: string): boolean {
  return folder === "/" || folder === realPath(homeFolder());
}
