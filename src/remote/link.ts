import { dirname, join, resolve } from "node:path";
import { expandHome, readTextIfExists, realPath, statOf, upwardFrom, writeAtomic } from "../base/paths.ts";
import { stateFolder } from "../base/state_folder.ts";
import { invalidArgument } from "../errors/error.ts";
import { locatePolicy } from "../policy/locate.ts";
import { checkoutOf, inMainCheckout } from "../policy/worktree.ts";

/** Which broker a checkout works through. The hook reads this on every tool call, so it imports little. */
export interface Link {
  /** As it was written. `serverAddress` checks it. */
  server: string;
  /** The checkout's top folder. */
  root: string;
}

/** This machine's own records of its work through servers. */
export function remoteFolder(): string {
  return join(stateFolder(), "remote");
}

/** It is kept outside the checkout, so that a cloned repository cannot have a token sent to a server of its choosing. */
function linksFile(): string {
  return join(remoteFolder(), "checkouts.json");
}

function readLinks(): Map<string, string> {
  try {
    return new Map(Object.entries(JSON.parse(statOf(linksFile()) ? readTextIfExists(linksFile())! : "{}")));
  } catch {
    throw invalidArgument(
      `${linksFile()} is damaged.`,
      "Delete it, and run `gpubroker init --server URL` in each checkout.",
    );
  }
}

/** With null, the checkout works by a policy of its own again. */
export function saveLink(root: string, server: string | null): void {
  const links = readLinks();
  if (server === null) links.delete(root);
  else links.set(root, server);
  Deno.mkdirSync(remoteFolder(), { recursive: true, mode: 0o700 });
  writeAtomic(linksFile(), `${JSON.stringify(Object.fromEntries(links), null, 2)}\n`);
}

/** A git worktree is linked as its main checkout is, and is a checkout of its own. */
function savedLink(from: string): Link | null {
  const links = readLinks();
  if (links.size === 0) return null;
  const checkout = checkoutOf(from);
  for (const root of upwardFrom(from)) {
    const server = links.get(root) ?? links.get(inMainCheckout(root, checkout) ?? "");
    if (server !== undefined) return { server, root };
    if (checkout?.isLinked && root === checkout.top) break;
  }
  return null;
}

/** What --config names: a checkout's top folder, or a file in it. */
export function folderNamed(config: string, cwd: string): string {
  const path = resolve(cwd, expandHome(config));
  return realPath(statOf(path)?.isDirectory || !path.endsWith(".toml") ? path : dirname(path));
}

/** Null for a broker of this machine's own. An empty GPU_BROKER_SERVER asks for that too. */
export function findLink(config: string | undefined, cwd: string): Link | null {
  const named = Deno.env.get("GPU_BROKER_SERVER")?.trim();
  if (named === "") return null;
  const from = config === undefined ? realPath(cwd) : folderNamed(config, cwd);
  const saved = savedLink(from);
  if (!named && !saved) return null;
  const policy = config === undefined ? locatePolicy(undefined, from) : null;
  // A project with a policy of its own may lie inside a linked checkout.
  if (policy && saved && dirname(policy).length > saved.root.length) {
    return named ? { server: named, root: dirname(policy) } : null;
  }
  if (config !== undefined) {
    return named || saved?.root === from ? { server: named ?? saved!.server, root: from } : null;
  }
  return {
    server: named ?? saved!.server,
    root: saved?.root ?? (policy ? dirname(policy) : checkoutOf(from)?.top ?? from),
  };
}

/** The server's address without a closing slash. One that was copied with /mcp or /ui at its end works too. */
export function serverAddress(written: string): string {
  const url = URL.parse(written.trim());
  if (url && /^https?:$/.test(url.protocol) && !url.username && !url.password && !url.search) {
    return url.origin + url.pathname.replace(/(\/(mcp|ui|v1|api))?\/*$/, "");
  }
  // The value is not repeated, because it may hold a secret.
  throw invalidArgument(
    "The server's address, in GPU_BROKER_SERVER or --server, is not valid.",
    "Write it as https://HOST:PORT. The token goes in GPU_BROKER_TOKEN.",
  );
}
