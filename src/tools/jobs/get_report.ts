import { z } from "zod";
import { within } from "../../base/async.ts";
import { parseSince } from "../../base/since.ts";
import { quote } from "../../base/text.ts";
import { currentRentals } from "../../cloud/view.ts";
import { BrokerError, invalidArgument, orError } from "../../errors/error.ts";
import { goalByName } from "../../jobs/metrics/names.ts";
import { atStages, fillSummaries } from "../../jobs/store.ts";
import { refresh } from "../../jobs/track/follow.ts";
import { deliveryConcerns } from "../../notify/concerns.ts";
import { type Concern, policyConcerns, workConcerns } from "../../overview/attention.ts";
import { buildReport, type Report, withinAgentLimit } from "../../overview/report.ts";
import { text } from "../bounded.ts";
import { ownScope } from "../subjects.ts";
import { since, word } from "../parameters.ts";
import { defineTool, PERSON_RESULT_BYTES, type ToolContext } from "../tool.ts";

/** The keeper keeps the store current. This is for when it has died, and must not wait for a dead host. */
const REFRESH_MS = 1500;

const input = z.strictObject({
  since: since.default("24h").describe('Such as "12h" or "2d". Default 24h'),
  metric: text(200).min(1).optional().describe("Ranks jobs outside sweeps. Default: a validation loss, or the like"),
  goal: word(["min", "max"]).optional().describe("Which end of metric is best. Default: by its name"),
});

async function reportOf(asked: z.output<typeof input>, context: ToolContext): Promise<Report> {
  const { broker, deadline } = context;
  if (asked.metric && !asked.goal && !goalByName(asked.metric)) {
    throw invalidArgument(`The name ${quote(asked.metric)} does not say which end is best.`, "Set goal to min or max.");
  }
  const { db } = broker;
  const period = { ...await ownScope(context), since: parseSince(asked.since)! };
  const [rentals] = await Promise.all([
    currentRentals(broker),
    within(refresh(broker, await atStages(db, period, ["placed"])), Math.min(deadline, Date.now() + REFRESH_MS)),
  ]);
  const unfilled = await orError(fillSummaries(db));
  const concerns: Concern[] = [
    ...unfilled instanceof BrokerError
      ? [
        { kind: "store", message: `This report may lack jobs. ${unfilled.message}`, hint: unfilled.body.hint } as const,
      ]
      : [],
    ...await policyConcerns(broker),
    ...await workConcerns(broker, period, rentals.filter(({ owner }) => owner === (period.onlyOwner ?? owner))),
    ...await deliveryConcerns(db, period),
  ];
  return await buildReport(db, period, asked, concerns.map(({ identity: _, ...attention }) => attention));
}

export const getReport = defineTool({
  name: "get_report",
  description: "What happened lately, in 4 KB: the best runs and what changed to get them, failures by cause, " +
    "GPU hours, money, and what needs a human.",
  returns: "A [report](report.md#the-result)",
  scope: "read",
  changes: false,
  input,
  run: async (asked, context) => withinAgentLimit(await reportOf(asked, context)),
});

/** For people, who get every entry and whole texts. */
export const viewReport = defineTool({
  ...getReport,
  name: "view_report",
  maxResultBytes: PERSON_RESULT_BYTES,
  run: reportOf,
});
