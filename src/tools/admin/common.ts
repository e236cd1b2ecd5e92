import { z } from "zod";
import { describePolicy, diffPolicies } from "../../policy/diff.ts";
import type { Policy } from "../../policy/parse.ts";
import { PERSON_RESULT_BYTES } from "../tool.ts";

export const reloadInput = z.strictObject({
  token: z.string().max(1000).describe("The reload_token from preview_policy_reload"),
});

export function changesSince(active: Policy | null, candidate: Policy): string[] {
  return active ? diffPolicies(active, candidate) : describePolicy(candidate).map((line) => `First approval: ${line}`);
}

/** For a tool that only the administrator's command line calls. */
export const FOR_HUMANS = {
  returns: "",
  scope: "rent",
  changes: true,
  humanOnly: true,
  maxResultBytes: PERSON_RESULT_BYTES,
} as const;
