import { z } from "zod";
import { BrokerError, orError } from "../../errors/error.ts";
import type { JobRequest } from "../../jobs/request.ts";
import { findJob, runsOf } from "../../jobs/store.ts";
import { CODE_KEYS, type CodeSettings } from "../../policy/code_rules.ts";
import { quotaOf } from "../../policy/quotas.ts";
import { findSweep, fullIdOf, isSweepId } from "../../sweeps/store.ts";
import { defineView } from "../dashboard/view.ts";
import { id } from "../parameters.ts";
import type { ToolContext } from "../tool.ts";

async function originOf(
  { broker: { db, policy } }: ToolContext,
  text: string,
): Promise<Pick<JobRequest, "entry" | "uploadedFrom">> {
  const ref = await policy.ref();
  const id = await fullIdOf(db, ref, text);
  const job = isSweepId(id) ? (await runsOf(db, (await findSweep(db, ref, id)).id, 1))[0] : await findJob(db, ref, id);
  return { entry: job.request.entry, uploadedFrom: job.request.uploadedFrom };
}

export const describeProject = defineView({
  name: "describe_project",
  description: "Who the caller is, and what a client needs of the policy to take a snapshot of its checkout.",
  /** With `retry_of`, it also says what that job or sweep starts from, and which checkout sent it. */
  input: z.strictObject({ retry_of: id.optional() }),
  subjects: { retry_of: { use: "change" } },
  async run({ retry_of }, context) {
    const { user, scope } = context.caller;
    const { project, root, hash, settings } = await context.policy();
    const forNewWork = await orError(context.broker.policy.forNewWork());
    return {
      user,
      scope,
      project,
      root,
      policy_hash: hash,
      accept_uploads: settings.accept_uploads,
      sync_timeout_sec: settings.sync_timeout_sec,
      max_gpus: quotaOf(settings, user, "max_gpus"),
      max_usd: quotaOf(settings, user, "max_usd"),
      settings: Object.fromEntries(CODE_KEYS.map((key) => [key, settings[key]])) as CodeSettings,
      why_no_launch: forNewWork instanceof BrokerError ? forNewWork.body : undefined,
      origin: retry_of === undefined ? undefined : await originOf(context, retry_of),
    };
  },
});
