import { BrokerError } from "../errors/error.ts";
import type { Settings } from "./schema.ts";
import { tomlLine } from "./toml.ts";

type Quotas = Pick<Settings, "users">;
export type QuotaKey = "max_gpus" | "max_usd";

/** A user's own table wins, and "*" gives each key that it lacks. Undefined for no limit. */
export function quotaOf({ users }: Quotas, user: string, key: QuotaKey): number | undefined {
  return (Object.hasOwn(users, user) ? users[user][key] : undefined) ?? users["*"]?.[key];
}

export function hasDollarQuotas({ users }: Quotas): boolean {
  return Object.values(users).some(({ max_usd }) => max_usd !== undefined);
}

/** The last sentence of a refusal's hint. `needed` is the quota that would do. */
export function howToRaise(user: string, key: QuotaKey, needed: number): string {
  const table = `[users.${/^[\w-]+$/.test(user) ? user : JSON.stringify(user)}]`;
  return `To raise the quota, a human puts this in the policy and approves it:\n${table}\n${tomlLine(key, needed)}`;
}

/** The refusal, if the work could not start even with nothing else of the user's running. */
export function whyPastGpuQuota(settings: Quotas, user: string, gpuCount: number): BrokerError | null {
  const quota = quotaOf(settings, user, "max_gpus") ?? Infinity;
  if (gpuCount <= quota) return null;
  const message = `This needs ${gpuCount} of the GPUs at once, and the quota of ${user} is max_gpus = ${quota}.`;
  return new BrokerError("QUOTA_EXCEEDED", message, {
    hint: `Ask for fewer GPUs. ${howToRaise(user, "max_gpus", gpuCount)}`,
  });
}
