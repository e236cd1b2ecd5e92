import { join, resolve } from "node:path";
import { expandHome, homeFolder } from "./paths.ts";

export function stateFolder(): string {
  const chosen = Deno.env.get("GPU_BROKER_HOME");
  if (chosen) return resolve(expandHome(chosen));
  return join(Deno.env.get("XDG_STATE_HOME") || join(homeFolder(), ".local", "state"), "gpubroker");
}

/** For names of files that must not be shared between machines with one home. */
export function controlHostName(): string {
  return Deno.hostname().split(".")[0].replace(/[^\w-]/g, "_");
}
