import { z } from "zod";
import { isoTime } from "../../base/ids.ts";
import { parseSince } from "../../base/since.ts";
import { dropEndedHolds } from "../../jobs/schedule/limits.ts";
import { fillSummaries } from "../../jobs/store.ts";
import { GROUPINGS, usageRows } from "../../overview/usage.ts";
import { allProjectNames, projectNamesOf } from "../../policy/approvals.ts";
import { quotaOf } from "../../policy/quotas.ts";
import { defineView } from "../dashboard/view.ts";
import { since, word } from "../parameters.ts";

export const viewUsage = defineView({
  name: "view_usage",
  description: "GPU hours and money. The command line gets those of the whole store, and others those of this project.",
  input: z.strictObject({
    since: since.default("30d").describe('Such as "7d" or "2026-01-01". Default 30d'),
    by: word(GROUPINGS).default("user").describe("Default user"),
  }),
  async run({ since, by }, { broker, caller }) {
    const { db, policy } = broker;
    const isWholeStore = caller.via === "cli";
    const projects = isWholeStore ? await allProjectNames(db) : await projectNamesOf(db, await policy.ref());
    // A model that has ended by itself counts until somebody looks.
    await Promise.all(projects.map((project) => dropEndedHolds(broker, project)));
    await fillSummaries(db);
    const from = parseSince(since)!;
    const rows = await usageRows(db, projects, from, by);
    const settings = isWholeStore ? undefined : (await policy.approved())?.settings;
    const quotasOf = (user: string | undefined): { max_gpus?: number; max_usd?: number } =>
      settings && user
        ? { max_gpus: quotaOf(settings, user, "max_gpus"), max_usd: quotaOf(settings, user, "max_usd") }
        : {};
    return { since: isoTime(from), by, rows: rows.map((row) => ({ ...row, ...quotasOf(row.user) })) };
  },
});
