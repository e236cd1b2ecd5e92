import { randomToken } from "../base/ids.ts";
import { PROVIDERS, splitProviderId } from "../base/providers.ts";
import { quote } from "../base/text.ts";
import { BrokerError, invalidArgument } from "../errors/error.ts";
import { cloudFor } from "../policy/cloud.ts";
import type { Policy } from "../policy/parse.ts";
import { hasDollarQuotas } from "../policy/quotas.ts";
import { policyVariables } from "../policy/variables.ts";
import type { Queries } from "../store/db.ts";
import { bindKey, earlierResult, releaseKey, type RequestKey } from "../store/request_keys.ts";
import { rentalKeys } from "./access.ts";
import { accountIdOf } from "./account.ts";
import type { CloudContext } from "./context.ts";
import { writeRootsOf } from "./files.ts";
import { keyPrintOf, type Provider } from "./provider.ts";
import { checkRoom, type Quote, quoteFor, type RentInput } from "./quote.ts";
import { isLive, LABEL_PREFIX, nodeIdOf, type Rental } from "./rental.ts";
import { timerScript } from "./start_script.ts";
import { changeRental, getRental, lookUpRental, saveRental } from "./store.ts";
import { adopted, createAnswered, type Origin, rented } from "./transitions.ts";

async function originOf(provider: Provider, policy: Policy, owner: string): Promise<Origin> {
  const { cloud } = policy.settings;
  return {
    provider: provider.name,
    stateDir: provider.stateDir,
    bootMs: provider.bootMs,
    label: LABEL_PREFIX + randomToken(16),
    project: policy.project,
    policyPath: policy.path,
    owner,
    accountId: await accountIdOf(provider),
    keyPrint: keyPrintOf(provider),
    python: (cloud && cloudFor(cloud, provider.name).python) ?? null,
    writeRoots: writeRootsOf(policy),
  };
}

export interface RentOptions {
  policy: Policy;
  owner: string;
  key: RequestKey | null;
  /** The waiting job for whose sake it is rented. */
  forJob?: { id: string; snapshotId: string };
  /** Called in the transaction that sets the money aside. It throws if the rental is no longer wanted. */
  checkWanted?(tx: Queries): void | Promise<void>;
  /** Called as soon as the money is set aside. */
  onCommitted?(rental: Rental): void;
}

/** Sets the worst case aside, and only then creates the instance. After the commit, any keeper can finish or undo it. */
export async function rentQuoted(context: CloudContext, quoted: Quote, options: RentOptions): Promise<Rental> {
  const { db } = context;
  const { policy, owner, key, forJob } = options;
  const { offer, cloud, image, diskGb } = quoted;
  const provider = context.providers[offer.provider];
  const setup = cloud.setup
    ? {
      argv: cloud.setup,
      snapshotId: forJob?.snapshotId ?? (await context.snapshots.take(policy, [])).id,
      forwarded: policyVariables(policy.settings).present,
    }
    : null;
  const keys = await rentalKeys(db, context.stateFolder);
  const order = { ...quoted, setup, forJob: forJob?.id, isPersonal: hasDollarQuotas(policy.settings) || undefined };
  const rental = rented(await originOf(provider, policy, owner), order, Date.now());
  const label = await db.transaction(async (tx) => {
    const bound = await bindKey(tx, key, rental.label);
    if (bound !== rental.label) return bound;
    await options.checkWanted?.(tx);
    await checkRoom(tx, policy, owner, quoted);
    await saveRental(tx, null, rental);
    return bound;
  }, { durable: true });
  if (label !== rental.label) return await getRental(db, { label });
  context.ensureKeeper();
  options.onCommitted?.(rental);

  const request = { offer, label, image, diskGb, publicKey: keys.public, timerScript: timerScript(rental, provider) };
  const answer = await provider.create(request);
  const created = await changeRental(db, rental, async (current, tx) => {
    if (answer.refusal) await releaseKey(tx, key);
    return createAnswered(current, answer, Date.now());
  });
  if (answer.refusal) throw answer.refusal;
  return created;
}

/** Rents the offer that a caller has named. */
export async function rent(context: CloudContext, input: RentInput, options: RentOptions): Promise<Rental> {
  const earlier = await earlierResult(context.db, options.key);
  if (earlier) return await getRental(context.db, { label: earlier });
  return await rentQuoted(context, await quoteFor(context, options.policy, options.owner, input), options);
}

/** Makes a node of an instance that was rented some other way. */
export async function adopt(context: CloudContext, policy: Policy, owner: string, id: string): Promise<Rental> {
  const { provider: name, bareId } = splitProviderId(id);
  const provider = context.providers[name];
  if (!provider.canAdopt) {
    throw invalidArgument(
      `${PROVIDERS[name].title} cannot add gpubroker's key to an instance that exists.`,
      "Give it an alias in your ssh config, and add that to nodes in the policy.",
    );
  }
  const instance = (await provider.list()).find((candidate) => candidate.id === bareId);
  if (!instance) {
    throw new BrokerError("JOB_NOT_FOUND", `The account has no instance ${quote(id)}.`, {
      hint: "`gpubroker instances` lists them.",
    });
  }
  const rental = adopted(await originOf(provider, policy, owner), instance, Date.now());
  await context.db.transaction(async (tx) => {
    const known = await lookUpRental(tx, nodeIdOf(rental)) ?? await lookUpRental(tx, instance.label ?? "");
    if (known && isLive(known)) {
      throw invalidArgument(`${nodeIdOf(known)} is already a node of ${known.project}.`, "Use it there.");
    }
    await saveRental(tx, null, rental);
  });
  return rental;
}
