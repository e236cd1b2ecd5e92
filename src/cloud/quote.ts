import { providerIn, PROVIDERS, splitProviderId } from "../base/providers.ts";
import { quote, usd } from "../base/text.ts";
import { BrokerError, invalidArgument, policyDenied } from "../errors/error.ts";
import { isAllowedName } from "../nodes/gpus/availability.ts";
import { cloudFor } from "../policy/cloud.ts";
import type { Policy } from "../policy/parse.ts";
import type { CloudSettings } from "../policy/schema.ts";
import { tomlLine } from "../policy/toml.ts";
import type { Queries } from "../store/db.ts";
import { otherStoresNote } from "../store/open.ts";
import { fundsOf, ownFundsOf, whyUnaffordable, type WorstCase, worstCase } from "./budget.ts";
import type { CloudContext } from "./context.ts";
import { queryFor, whyUnusable } from "./offers.ts";
import type { RentalOffer } from "./provider.ts";
import { authFailed } from "./providers/request.ts";
import { isLive, nodeIdOf, type Rental } from "./rental.ts";
import { rentalsChargedTo } from "./store.ts";

// Whether the policy and the budget allow a rental. Nothing here commits anything.

export interface RentInput {
  offer_id: string;
  hours?: number;
  image?: string;
  disk_gb?: number;
}

export interface Quote {
  offer: RentalOffer;
  hours: number;
  image: string;
  diskGb: number;
  /** As it holds for the offer's provider. */
  cloud: CloudSettings;
  worst: WorstCase;
}

function inCloud(key: string, value: unknown, table = "cloud"): string {
  return `[${table}]\n${tomlLine(key, value)}`;
}

/** Throws unless this policy, with this store, can rent at all. */
export function cloudOf({ db }: CloudContext, { settings }: Policy): CloudSettings {
  if (!settings.cloud) {
    const lines =
      '[cloud]\nmax_price_per_hour = 0.60\nmax_total_usd = 25\nmax_hours = 6\nimages = ["pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"]';
    throw policyDenied("The policy has no [cloud] table, so nothing can be rented.", lines);
  }
  if (db.otherHosts.length) {
    const hint = "Set GPU_BROKER_STORE to PostgreSQL, or GPU_BROKER_HOME to a local disk, and rent from one machine.";
    throw new BrokerError("POLICY_DENIED", `The budget cannot be enforced.${otherStoresNote(db)}`, { hint });
  }
  return settings.cloud;
}

/** Throws unless a job that is submitted now could have a machine rented for it. */
export function checkMayRent(context: CloudContext, policy: Policy): void {
  const { providers } = cloudOf(context, policy);
  if (providers.every((name) => context.providers[name].keyPrints().length === 0)) {
    throw authFailed(providers[0], "no API key is set.");
  }
}

/** The refusal, if the project has all the instances that it may. `rentals` are those charged to it. */
export function whyTooMany({ max_instances }: CloudSettings, rentals: Rental[]): BrokerError | null {
  const live = rentals.filter((rental) => isLive(rental) && !rental.isAdopted);
  if (live.length < max_instances) return null;
  const message = `The project has max_instances = ${max_instances} already: ${live.map(nodeIdOf).join(", ")}.`;
  return policyDenied(`${message} Use or destroy one.`, inCloud("max_instances", live.length + 1));
}

/** Throws unless the owner's quota, the budget and `max_instances` have room for one more rental. */
export async function checkRoom(tx: Queries, policy: Policy, owner: string, { cloud, worst }: Quote): Promise<void> {
  const { project } = policy;
  const refusal = whyUnaffordable(await ownFundsOf(tx, policy, owner), worst.total) ??
    whyUnaffordable(await fundsOf(tx, project, cloud.max_total_usd), worst.total) ??
    whyTooMany(cloud, await rentalsChargedTo(tx, project));
  if (refusal) throw refusal;
}

/** What is left out of `input` is the policy's. The worst case also pays for `spareHours` of running past the deadline. */
export function quoteOf(
  general: CloudSettings,
  offer: RentalOffer,
  input: Omit<RentInput, "offer_id">,
  spareHours = 0,
): Quote {
  const cloud = cloudFor(general, offer.provider);
  const { hours = cloud.max_hours, image = cloud.images[0], disk_gb: diskGb = cloud.disk_gb } = input;
  const worst = worstCase(offer, { hours: hours + spareHours, diskGb, keepStoppedHours: cloud.keep_stopped_hours });
  return { offer, hours, image, diskGb, cloud, worst };
}

function checkOffer({ settings }: Policy, { offer, cloud }: Quote): void {
  const names = settings.allowed_gpu_names;
  if (!isAllowedName(offer.smiName, names)) {
    throw policyDenied(
      `Jobs could not use a ${offer.model}: no part of its name, ${quote(offer.smiName)}, is in allowed_gpu_names.`,
      tomlLine("allowed_gpu_names", [...names, offer.smiName]),
    );
  }
  if (offer.price > cloud.max_price_per_hour) {
    const message = `${usd(offer.price)} an hour is more than max_price_per_hour = ${cloud.max_price_per_hour}.`;
    throw policyDenied(message, inCloud("max_price_per_hour", Math.ceil(offer.price * 100) / 100));
  }
}

/** Checks a request against the policy and the offer as it is now. */
export async function quoteFor(context: CloudContext, policy: Policy, owner: string, input: RentInput): Promise<Quote> {
  const { offer_id: id, hours, image, disk_gb: diskGb } = input;
  const { provider: name } = splitProviderId(id);
  if (name === "vast" && (providerIn(id) || !/^\d{1,15}$/.test(id))) {
    throw invalidArgument(`${quote(id)} is no offer_id.`, "Take one from a search.");
  }
  const general = cloudOf(context, policy);
  const cloud = cloudFor(general, name);
  if (!cloud.providers.includes(name)) {
    throw policyDenied(
      `The policy does not rent from ${PROVIDERS[name].title}.`,
      inCloud("providers", [...cloud.providers, name]),
    );
  }
  if (hours && hours > cloud.max_hours) {
    throw policyDenied(`${hours} hours are more than max_hours = ${cloud.max_hours}.`, inCloud("max_hours", hours));
  }
  if (image !== undefined && !cloud.images.includes(image)) {
    const table = cloud.images === general.images ? "cloud" : `cloud.${name}`;
    throw policyDenied(`The image ${quote(image)} is not allowed.`, inCloud("images", [...cloud.images, image], table));
  }
  const provider = context.providers[name];
  if (provider.keyPrints().length === 0) throw authFailed(name, "no API key is set.");
  const query = { ...queryFor(policy.settings, name, { hours, image, diskGb }), id };
  const [offer] = await provider.search(query);
  const why = offer
    ? whyUnusable(offer, query)
    : `it is gone, or has no NVIDIA GPU, or less than ${query.diskGb} GB of disk`;
  if (why) {
    throw new BrokerError("OFFER_UNAVAILABLE", `The offer ${id} cannot be rented: ${why}.`, {
      hint: "Search again, and rent another offer.",
    });
  }
  const quoted = quoteOf(general, offer, input);
  checkOffer(policy, quoted);
  await checkRoom(context.db, policy, owner, quoted);
  return quoted;
}
