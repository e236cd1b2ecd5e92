import { toBrokerError } from "../errors/error.ts";
import { nodeOfRental } from "./access.ts";
import { isSameAccount } from "./account.ts";
import { fundsForMore } from "./budget.ts";
import type { CloudContext } from "./context.ts";
import { fetchUnownedFiles } from "./files.ts";
import { type Instance, keyPrintOf, type Provider } from "./provider.ts";
import { prepare } from "./readiness.ts";
import { endRecovery, requestRecovery, startInstance } from "./recovery.ts";
import { isLive, LABEL_PREFIX, nodeIdOf, type Rental } from "./rental.ts";
import { type Effect, type Report, type Step, step } from "./step.ts";
import { changeRental, rentalsLabelled } from "./store.ts";
import { closeLedger } from "./teardown.ts";
import { reopened, repriced, withoutTrouble, withTrouble } from "./transitions.ts";
import { attachKey, checkInstance } from "./watch.ts";
import { endReservations, interruptJobs, reservationsOn, type Work, workOn } from "./work.ts";

/** The effects that go on in the background, and that a short-lived command therefore leaves to the keeper. */
const SLOW_EFFECTS: Effect[] = ["prepare", "check", "fetch"];

export interface ReconcileOptions {
  /** Also starts the slow effects. Default: false. */
  isKeeper?: boolean;
}

/** A step that has been saved, and what it was decided from. */
interface TakenStep extends Step {
  report: Report;
  work: Work;
}

function offerToAttachKey(context: CloudContext, rental: Rental): void {
  if (!rental.isKeyAttached) {
    context.tasks.offer(`attach ${rental.label}`, { everyMs: 0 }, () => attachKey(context, rental));
  }
}

async function perform(context: CloudContext, effect: Effect, { rental, report, work }: TakenStep): Promise<unknown> {
  const { db, tasks } = context;
  const provider = context.providers[rental.provider];
  // Only a listed instance is repriced or prepared, and only a named one is stopped or destroyed.
  const instance = report.instance as Instance;
  switch (effect) {
    case "reprice": {
      const policy = await context.policy.approved();
      return await changeRental(db, rental, async (current, tx) => {
        const funds = await fundsForMore(tx, policy, current, current.maxTotalUsd);
        return repriced(current, instance.price!, funds, Date.now());
      });
    }
    case "prepare":
      offerToAttachKey(context, rental);
      return tasks.offer(`prepare ${rental.label}`, { everyMs: 0 }, () => prepare(context, rental, instance));
    case "check":
      offerToAttachKey(context, rental);
      return tasks.offer(`check ${rental.label}`, { everyMs: 0 }, () => checkInstance(context, rental, instance));
    case "interruptJobs":
      return await interruptJobs(context, rental);
    case "recover":
      return await requestRecovery(context, rental, { isByHand: false });
    case "fetch": {
      const everyMs = rental.state === "recovering" ? 1000 : 15_000;
      const reasons = [JSON.stringify([rental.unfetched, work.reservations])];
      return tasks.offer(`fetch ${rental.label}`, { everyMs, reasons }, async () => {
        await fetchUnownedFiles(context, rental);
        // A reservation that has ended meanwhile must not wait for the next listing, which may come after an idle end.
        if ((await reservationsOn(db, rental)).length < work.reservations.length) {
          await fetchUnownedFiles(context, rental);
        }
      });
    }
    case "allowLogin":
      return nodeOfRental(context, rental).link.allowLogin();
    case "endReservations":
      return await endReservations(db, work.reservations);
    case "start":
      return await startInstance(context, rental);
    case "stop":
      return await provider.stop(rental.instanceId!);
    case "endRecovery":
      return await endRecovery(context, rental);
    case "destroy":
      return await provider.destroy(rental.instanceId!);
    case "closeLedger":
      return await closeLedger(context, rental);
  }
}

/** Reads the rental and its work, steps and saves in one transaction, so that no launch can slip in between. */
async function takeStep({ db }: CloudContext, known: Rental, report: Report): Promise<TakenStep> {
  let taken!: TakenStep;
  await changeRental(db, known, async (current, tx) => {
    const work = await workOn(tx, current);
    taken = { ...step(current, report, work, Date.now()), report, work };
    return taken.rental;
  });
  return taken;
}

/** One wrong row must not end a rental or its jobs, so a stop is believed only if the provider says so twice. */
async function secondOpinion(
  provider: Provider,
  rental: Rental,
  listed: Report["instance"],
): Promise<Report["instance"]> {
  const { state } = rental;
  const isThoughtUp = state === "starting" || state === "ready" || (state === "recovering" && rental.runningSince);
  if (listed === "missing" || listed.status !== "stopped" || !isThoughtUp) return listed;
  return await provider.show(listed.id) ?? listed;
}

async function applyReport(
  context: CloudContext,
  known: Rental,
  report: Report,
  { isKeeper = false }: ReconcileOptions,
): Promise<void> {
  const provider = context.providers[known.provider];
  if (report.instance === "missing" && !await isSameAccount(provider, known)) {
    const trouble = "this API key is not known to be that of the account that rented it";
    await changeRental(context.db, known, (current) => withTrouble(current, trouble, report.keyPrint));
    return;
  }
  const taken = await takeStep(context, known, {
    ...report,
    instance: await secondOpinion(provider, known, report.instance),
  });
  for (const effect of taken.effects) {
    if (isKeeper || !SLOW_EFFECTS.includes(effect)) await perform(context, effect, taken);
  }
  if (taken.rental.trouble !== undefined) await changeRental(context.db, known, withoutTrouble);
}

/** Puts an error where the rental's user sees it. It never throws, so that other rentals go on. */
async function recordTrouble(context: CloudContext, rental: Rental, cause: unknown): Promise<void> {
  const { code, message } = toBrokerError(cause);
  const log = (error: unknown): void => context.report(`rental ${nodeIdOf(rental)}`, error);
  if (code === "INTERNAL_ERROR") log(cause);
  const refusedKey = code === "PROVIDER_AUTH_FAILED" ? keyPrintOf(context.providers[rental.provider]) : undefined;
  await changeRental(context.db, rental, (current) => withTrouble(current, message, refusedKey)).catch(log);
}

/** Ends an instance that has a rental's label, if the ledger calls it gone or knows the rental under another id. */
async function endIfStray({ db, providers }: CloudContext, rental: Rental, { id }: Instance): Promise<void> {
  const provider = providers[rental.provider];
  if (rental.instanceId !== null && rental.instanceId !== id) await provider.destroy(id);
  else if (!isLive(rental) && await provider.show(id)) {
    await changeRental(db, rental, (current) => reopened(current, id));
  }
}

async function endStrays(context: CloudContext, { name }: Provider, byLabel: Map<string, Instance[]>): Promise<void> {
  const labels = [...byLabel.keys()].filter((label) => label.startsWith(LABEL_PREFIX));
  for (const rental of await rentalsLabelled(context.db, labels)) {
    if (rental.provider !== name) continue;
    for (const instance of byLabel.get(rental.label)!) {
      await endIfStray(context, rental, instance).catch((error) =>
        context.report(`stray instance ${instance.id}`, error)
      );
    }
  }
}

/**
 * Lists one provider's instances, and takes one step for each of these rentals of it. Returns the listing, and throws if there
 * is none. Any other error is recorded on the rental that it concerns.
 */
export async function reconcileRentals(
  context: CloudContext,
  provider: Provider,
  rentals: Rental[],
  options: ReconcileOptions = {},
): Promise<Instance[]> {
  const at = Date.now();
  const instances = await provider.list().catch(async (error) => {
    for (const rental of rentals) await recordTrouble(context, rental, error);
    throw error;
  });
  const byId = new Map(instances.map((instance) => [instance.id, instance]));
  const byLabel = Map.groupBy(instances, ({ label }) => label ?? "");
  await Promise.all(rentals.map((rental) => {
    const instance = rental.instanceId === null ? byLabel.get(rental.label)?.[0] : byId.get(rental.instanceId);
    const report: Report = { at, keyPrint: keyPrintOf(provider), instance: instance ?? "missing" };
    return applyReport(context, rental, report, options).catch((error) => recordTrouble(context, rental, error));
  }));
  await endStrays(context, provider, byLabel);
  return instances;
}

/** Takes one step for one rental. */
export async function reconcileRental(context: CloudContext, rental: Rental): Promise<void> {
  await reconcileRentals(context, context.providers[rental.provider], [rental]);
}
