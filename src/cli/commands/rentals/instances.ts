import type { Command } from "commander";
import { PROVIDERS } from "../../../base/providers.ts";
import { usd } from "../../../base/text.ts";
import type { Broker } from "../../../broker/broker.ts";
import type { Instance, Provider } from "../../../cloud/provider.ts";
import { reconcileRentals } from "../../../cloud/reconcile.ts";
import { type LiveRental, nodeIdOf } from "../../../cloud/rental.ts";
import { allLiveRentals, allRentals } from "../../../cloud/store.ts";
import { rentalView } from "../../../cloud/view.ts";
import { BrokerError, orError } from "../../../errors/error.ts";
import { viewRentals } from "../../../tools/dashboard/view_project.ts";
import { viewLiveRentals } from "../../../tools/shell/views.ts";
import { styled } from "../../render/output.ts";
import { rentalLines } from "../../render/rental_text.ts";
import { type Session, withSession } from "../../session.ts";

interface Listed extends Instance {
  nodeId: string;
  canAdopt: boolean;
}

async function listAccount(broker: Broker, provider: Provider, live: LiveRental[]): Promise<Listed[]> {
  // Making a rental ready is for its own project's keeper.
  const own = live.filter((rental) => rental.provider === provider.name && rental.state !== "starting");
  const { name, canAdopt } = provider;
  return (await reconcileRentals(broker, provider, own)).map((instance) => ({
    ...instance,
    nodeId: `${name}:${instance.id}`,
    canAdopt,
  }));
}

/** A server shows its project's rentals, and not the rest of the account. */
async function listThroughServer(session: Session, { all }: { all?: boolean }): Promise<void> {
  const { rentals } = await (all ? session.call(viewRentals) : session.call(viewLiveRentals));
  const instances = rentals.map((rental) => ({ ...rental, managed: true }));
  session.report({ instances }, () => instances.length ? instances.flatMap(rentalLines) : ["No instances."]);
}

export function define(command: Command): void {
  command.option("--all", "rentals that have ended too");
  withSession(command, async (session) => {
    if (session.remote) return await listThroughServer(session, command.opts());
    const { broker } = session;
    const live = await allLiveRentals(broker.db);
    const providers = Object.values(broker.providers);
    const withKey = providers.filter((provider) => provider.keyPrints().length > 0);
    const accounts = await Promise.all(withKey.map((provider) => orError(listAccount(broker, provider, live))));
    const failures = accounts.filter((account) => account instanceof BrokerError);
    if (failures.length && failures.length === accounts.length) throw failures[0];
    const unasked = providers.filter((provider) => !withKey.includes(provider))
      .filter(({ name }) => withKey.length === 0 || live.some(({ provider }) => provider === name));
    const warnings = [
      ...failures.map(({ message }) => message),
      ...unasked.length
        ? [
          `No API key is set for ${
            unasked.map(({ name }) => PROVIDERS[name].title).join(" or ")
          }, so this is only what the store last knew.`,
        ]
        : [],
    ];

    const rentals = command.opts().all ? await allRentals(broker.db) : await allLiveRentals(broker.db);
    const ours = rentals.map((rental) => ({ ...rentalView(rental), project: rental.project, managed: true }));
    const knownIds = new Set([...live, ...rentals].map(nodeIdOf));
    const liveLabels = new Set<string | null>(live.map(({ label }) => label));
    const strangers = accounts.flatMap((account) => account instanceof BrokerError ? [] : account)
      .filter(({ nodeId, label }) => !knownIds.has(nodeId) && !liveLabels.has(label));
    const others = strangers.map(({ nodeId, status, model, gpuCount, price, label }) => (
      { node_id: nodeId, state: status, model, gpu_count: gpuCount, price, label, managed: false }
    ));
    session.report({ instances: [...ours, ...others], warnings: warnings.length ? warnings : undefined }, () => [
      ...ours.flatMap((rental) => [...rentalLines(rental), styled("dim", `  project ${rental.project}`)]),
      ...strangers.map(({ nodeId, status, gpuCount, model, price, canAdopt }) => {
        const whose = `not gpubroker's${canAdopt ? " (see `gpubroker adopt`)" : ""}`;
        return `${nodeId} ${status}: ${gpuCount}× ${model}, ${usd(price ?? 0)} an hour, ${whose}`;
      }),
      ...(ours.length + others.length ? [] : ["No instances."]),
      ...warnings.map((warning) => styled("yellow", warning)),
    ]);
  });
}
