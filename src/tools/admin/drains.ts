import { z } from "zod";
import { isoTime } from "../../base/ids.ts";
import { didYouMean } from "../../base/suggest.ts";
import { quote } from "../../base/text.ts";
import type { Broker } from "../../broker/broker.ts";
import { BrokerError, invalidArgument, orError } from "../../errors/error.ts";
import { liveReservations } from "../../inference/store.ts";
import { placementOf } from "../../jobs/attempt.ts";
import { jobBrief } from "../../jobs/report/view.ts";
import { allPlaced } from "../../jobs/store.ts";
import { type Drain, drainOf, dropDrain, listDrains, saveDrain } from "../../nodes/drains.ts";
import { isSameHost } from "../../nodes/target.ts";
import { allProjectNames, approvedPolicyPaths } from "../../policy/approvals.ts";
import { PolicySource } from "../../policy/source.ts";
import { id } from "../parameters.ts";
import { defineTool } from "../tool.ts";
import { FOR_HUMANS } from "./common.ts";

/** The ids of the nodes of every project in the store. */
async function allNodeIds(broker: Broker): Promise<string[]> {
  const { db, stateFolder } = broker;
  const ids: string[] = [];
  for (const explicit of await approvedPolicyPaths(db)) {
    const policy = await orError(new PolicySource(db, { explicit, cwd: "/", stateFolder }).approved());
    if (policy && !(policy instanceof BrokerError)) ids.push(...(await broker.targets(policy)).map(({ id }) => id));
  }
  return [...new Set(ids)];
}

async function checkKnown(broker: Broker, host: string): Promise<void> {
  const ids = await allNodeIds(broker);
  if (ids.some((id) => isSameHost(host, id))) return;
  throw invalidArgument(
    `No approved policy has the node ${quote(host)}.${didYouMean(host, ids)}`,
    `The nodes are: ${ids.slice(0, 30).join(", ") || "none yet"}.`,
  );
}

export interface DrainView {
  host: string;
  since: string;
  reason: string | null;
  /** What still runs there, of every project. */
  jobs: ReturnType<typeof jobBrief>[];
  reservations: { reservation_id: string; owner: string; model: string | null }[];
}

async function viewOf({ db }: Broker, { host, since, reason }: Drain): Promise<DrainView> {
  const jobs = (await allPlaced(db)).filter((attempt) => isSameHost(host, placementOf(attempt)!.target.id));
  const reservations = (await liveReservations(db, await allProjectNames(db)))
    .filter(({ target }) => target && isSameHost(host, target.id))
    .map(({ id, owner, workload }) => ({ reservation_id: id, owner, model: workload }));
  return { host, since: isoTime(since), reason, jobs: jobs.map(jobBrief), reservations };
}

export const drainTool = defineTool({
  ...FOR_HUMANS,
  name: "drain",
  description: "Start no more work on a host, for any project of the store.",
  input: z.strictObject({ host: id, reason: z.string().trim().min(1).max(100).optional() }),
  async run({ host, reason }, { broker }) {
    const known = drainOf(await listDrains(broker.db), host);
    if (!known) await checkKnown(broker, host);
    // Work is given its node in a transaction too, so none slips in behind this one.
    await broker.db.transaction((tx) => saveDrain(tx, known?.host ?? host, reason ?? null), { durable: true });
    return { status: "drained", ...await viewOf(broker, drainOf(await listDrains(broker.db), host)!) };
  },
});

export const undrainTool = defineTool({
  ...FOR_HUMANS,
  name: "undrain",
  description: "Let a drained host take work again.",
  input: z.strictObject({ host: id }),
  async run({ host }, { broker }) {
    const drains = (await listDrains(broker.db)).filter((drain) => isSameHost(drain.host, host));
    if (drains.length === 0) await checkKnown(broker, host);
    for (const drain of drains) await broker.db.transaction((tx) => dropDrain(tx, drain), { durable: true });
    return { status: drains.length ? "undrained" : "not_drained", host };
  },
});

export const viewDrains = defineTool({
  ...FOR_HUMANS,
  changes: false,
  name: "view_drains",
  description: "The drained hosts, with what still runs on them.",
  input: z.strictObject({}),
  async run(_, { broker }) {
    return { drains: await Promise.all((await listDrains(broker.db)).map((drain) => viewOf(broker, drain))) };
  },
});
