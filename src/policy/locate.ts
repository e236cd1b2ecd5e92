import { basename, dirname, join, resolve } from "node:path";
import { expandHome, realPath, statOf, upwardFrom } from "../base/paths.ts";

export const POLICY_FILE = "gpubroker.toml";
export const LEGACY_POLICY_FILE = "gpu-mcp.toml";

function policyIn(folder: string): string | undefined {
  return [POLICY_FILE, LEGACY_POLICY_FILE].map((name) => join(folder, name))
    .find((path) => statOf(path, { follow: false }));
}

/** The path that approvals and jobs are filed under. An explicit one need not exist. */
export function locatePolicy(explicit: string | undefined, from: string): string | null {
  if (explicit !== undefined) {
    const path = resolve(from, expandHome(explicit));
    if (statOf(path)?.isDirectory) return policyIn(realPath(path)) ?? join(realPath(path), POLICY_FILE);
    return join(realPath(dirname(path)), basename(path));
  }
  for (const folder of upwardFrom(realPath(from))) {
    const found = policyIn(folder);
    if (found) return found;
  }
  return null;
}
