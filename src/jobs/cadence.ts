export const ROLES = ["smoke", "main", "one_off"] as const;
export type Role = typeof ROLES[number];

/** When an agent should next look at a job. It is advice: status is always answered in full. */
export interface Cadence {
  intervalSec: number;
  source: "cadence_hint" | "smoke_job" | "conservative_no_evidence" | "default";
  dueAt: number;
}

export function cadenceFor(role: Role, hintSec: number | undefined, hasSmokeJob = false): Cadence {
  const intervalSec = hintSec ?? (role === "smoke" ? 300 : 3600);
  const unhinted = hasSmokeJob ? "smoke_job" : role === "main" ? "conservative_no_evidence" : "default";
  return restarted({ intervalSec, source: hintSec ? "cadence_hint" : unhinted, dueAt: 0 });
}

export function restarted(cadence: Cadence): Cadence {
  return { ...cadence, dueAt: Date.now() + cadence.intervalSec * 1000 };
}
