import { join } from "node:path";
import { expandHome, readTextIfExists } from "../base/paths.ts";
import { stateFolder } from "../base/state_folder.ts";

export interface InventoryHost {
  host: string;
  status: "verified" | "failed";
  remote_hostname: string | null;
  host_key_recorded: boolean;
  host_key_policy: "accept-new" | "preexisting" | "not-recorded";
  verified_at: string | null;
  error: string | null;
}

/** What `bootstrap` found. The format is gpu-mcp's. */
export interface Inventory {
  schema_version: 1;
  generated_at: string;
  generated_by: string;
  ssh_user: string;
  key_path: string;
  key_fingerprint: string;
  hosts: InventoryHost[];
}

export function localUser(): string {
  return Deno.env.get("USER") ?? Deno.env.get("LOGNAME") ?? "";
}

export function inventoryPath(): string {
  return join(stateFolder(), "inventory.json");
}

export function readInventory(path: string): Inventory | null {
  try {
    const inventory = JSON.parse(readTextIfExists(path) ?? "");
    return Array.isArray(inventory.hosts) && typeof inventory.key_path === "string" ? inventory : null;
  } catch {
    return null;
  }
}

/** Our own first. gpu-mcp's is read, and never written. */
export function inventories(): Inventory[] {
  return [inventoryPath(), expandHome("~/.cache/gpu-mcp/bootstrap_hosts.json")].flatMap((path) =>
    readInventory(path) ?? []
  );
}

export function verifiedDestinations(): string[] {
  const byHost = new Map<string, string>();
  for (const { hosts, ssh_user: user } of inventories().reverse()) {
    for (const { host } of hosts.filter(({ status }) => status === "verified")) {
      const needsUser = user && user !== localUser() && !host.includes("@");
      byHost.set(host.split("@").at(-1)!, needsUser ? `${user}@${host}` : host);
    }
  }
  return [...byHost.values()];
}
