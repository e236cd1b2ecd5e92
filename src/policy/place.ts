import { isAbsolute, join, normalize, relative, resolve } from "node:path";
import { expandHome, isWithin, realPath, upwardFrom } from "../base/paths.ts";

/**
 * A root, or a path below one. Inside the project it is relative, and follows the project to wherever a host keeps it.
 * Outside, it starts with `/` or `~` and names that path on the host.
 */
export type Place = string;

export function isInside(place: Place): boolean {
  return !isAbsolute(place) && !/^~(\/|$)/.test(place);
}

export function toPlace(written: string, projectRoot: string): Place {
  const absolute = resolve(projectRoot, expandHome(written));
  // The project may be named through a link, as /home/me/p for /data/me/p. Links below the project are kept.
  const base = isWithin(absolute, projectRoot)
    ? projectRoot
    : [...upwardFrom(absolute)].findLast((folder) => realPath(folder) === projectRoot);
  if (base) return relative(base, absolute).replace(/^~(?=\/|$)/, "./~") || ".";
  return /^~(\/|$)/.test(written) && !written.includes("..") ? normalize(written).replace(/\/+$/, "") : absolute;
}

/** `base` is where the machine keeps the project; `home` is its home folder. */
export function pathOf(place: Place, base: string, home?: string): string {
  return isInside(place) ? join(base, place) : expandHome(place, home);
}

export function isUnder(place: Place, roots: Place[]): boolean {
  return roots.some((root) => isInside(root) === isInside(place) && isWithin(place, root));
}

/** Drops duplicates, and places that lie within another. */
export function outermost(places: Place[]): Place[] {
  const all = new Set(places);
  const hasAncestor = (place: Place): boolean => {
    for (let cut = place.indexOf("/", 1); cut > 0; cut = place.indexOf("/", cut + 1)) {
      if (all.has(place.slice(0, cut))) return true;
    }
    return false;
  };
  return [...all].filter((place) => !hasAncestor(place));
}
