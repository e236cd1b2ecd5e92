import type { Policy } from "./parse.ts";
import type { Settings } from "./schema.ts";

/** The keys that decide what of a checkout is code, and what a job may start from. A remote client is told just these. */
export const CODE_KEYS = [
  "script_roots",
  "write_roots",
  "output_roots",
  "data_roots",
  "cache_roots",
  "allowed_commands",
  "allow_subprocesses",
  "environment",
] as const;

export type CodeSettings = Pick<Settings, typeof CODE_KEYS[number]>;

/** A policy, or a server's policy as it applies to a checkout on another machine. */
export interface CodeRules extends Pick<Policy, "root" | "path" | "hash"> {
  settings: CodeSettings;
}
