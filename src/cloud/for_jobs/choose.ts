import { isoTime } from "../../base/ids.ts";
import { paced } from "../../base/pace.ts";
import type { ProviderName } from "../../base/providers.ts";
import { plural, usd } from "../../base/text.ts";
import { BrokerError, causeOf, orError } from "../../errors/error.ts";
import type { Attempt } from "../../jobs/attempt.ts";
import { allowsBids } from "../../jobs/request.ts";
import { lastApprovedAt } from "../../policy/approvals.ts";
import type { Policy } from "../../policy/parse.ts";
import { fundsOf, ownFundsOf, remainingOf, whyUnaffordable } from "../budget.ts";
import type { CloudContext } from "../context.ts";
import {
  FAILED_MACHINE_MS,
  FAILED_OFFER_MS,
  findOffers,
  type Found,
  hasFailedLately,
  OF_THE_ACCOUNT,
  type Wishes,
} from "../offers.ts";
import type { RentalOffer } from "../provider.ts";
import { authFailed } from "../providers/request.ts";
import { cloudOf, type Quote, whyTooMany } from "../quote.ts";
import { errorOf, type Rental } from "../rental.ts";
import { rentalsSince } from "../store.ts";
import { leastVramGb, pauseAfterFailures, quoteWithin } from "./plan.ts";

// Which machine to rent for a job, or why none can be.

/** Vast.ai allows ten searches a minute. */
const SEARCH_EVERY_MS = paced(65_000);
/** How long a provider is left alone that has refused the account itself, as for want of credit. */
const REFUSED_ACCOUNT_MS = paced(10 * 60_000);

interface Search {
  at: number;
  found: Found | BrokerError;
}

const searches = new Map<string, Search>();

async function recentSearch(context: CloudContext, policy: Policy, wishes: Wishes): Promise<Search> {
  const at = Date.now();
  for (const [key, search] of searches) if (at - search.at > SEARCH_EVERY_MS) searches.delete(key);
  const key = JSON.stringify([policy.hash, wishes]);
  const search = searches.get(key) ?? { at, found: await orError(findOffers(context, policy.settings, wishes)) };
  searches.set(key, search);
  return search;
}

/** Why no offer of this provider is worth trying now. */
function accountTrouble({ providers }: CloudContext, provider: ProviderName, rentals: Rental[]): BrokerError | null {
  const prints = providers[provider].keyPrints();
  if (prints.length === 0) return authFailed(provider, "no API key is set.");
  const last = rentals.findLast((rental) => rental.provider === provider && rental.keyPrint === prints[0]);
  const refusal = last && last.seenAt === undefined && Date.now() - last.createdAt < REFUSED_ACCOUNT_MS &&
    errorOf(last);
  return refusal && OF_THE_ACCOUNT.includes(refusal.code) ? BrokerError.from(refusal) : null;
}

/** The fault with which one of the provider's machines could not start the job. The next would meet it too. */
function jobTrouble(provider: ProviderName, job: Attempt, rentals: Rental[]): BrokerError | null {
  const isOfJob = ({ refused }: Rental): boolean => refused?.preparedAt === job.request.preparedAt;
  const refusing = rentals.find((rental) => rental.provider === provider && isOfJob(rental));
  return refusing ? BrokerError.from(refusing.refused!.error, "A rented machine could not start the job. ") : null;
}

function whyPaused(rentals: Rental[]): BrokerError | null {
  const pause = pauseAfterFailures(rentals);
  if (!pause || pause.until < Date.now()) return null;
  const error = pause.failed.map(errorOf).findLast(Boolean);
  const message = `${plural(pause.failed.length, "machine")} in a row ran no job, so the next is rented at ${
    isoTime(pause.until)
  }.`;
  return new BrokerError("OFFER_UNAVAILABLE", error ? `${message} ${causeOf(error)}` : message, {
    hint: "`gpubroker instances --all` shows why each failed. Check the policy's images and setup.",
  });
}

/** Offers that have failed are left out of a search, so the last failure may be the real cause. */
function noOffer({ minGpuCount, minVramGb }: Wishes, maxPrice: number, rentals: Rental[]): BrokerError {
  const what = `${plural(minGpuCount!, "GPU")}${minVramGb ? ` of ${minVramGb} GB` : ""}`;
  const wouldHaveFit = ({ createdAt, gpuCount, vramGb }: Rental): boolean =>
    Date.now() - createdAt < FAILED_OFFER_MS && gpuCount >= minGpuCount! && vramGb >= (minVramGb ?? 0);
  const failure = rentals.filter(wouldHaveFit).map(errorOf).findLast(Boolean);
  const message = `${failure ? "No further" : "No usable"} offer has ${what} within max_price_per_hour = ${
    usd(maxPrice)
  }.`;
  return new BrokerError(
    "OFFER_UNAVAILABLE",
    failure ? `${message} The last one failed: ${causeOf(failure)}` : message,
    {
      hint: "`gpubroker search --max-price 99` shows what there is. The search is repeated every minute.",
    },
  );
}

/**
 * The cheapest machine that fits the job and the budget. Throws the reason if there is none. `rentals` are the project's,
 * and `mayMakeRoom` tells that one of them could be given back.
 */
export async function chooseFor(
  context: CloudContext,
  policy: Policy,
  job: Attempt,
  rentals: Rental[],
  mayMakeRoom: boolean,
): Promise<Quote> {
  const { db } = context;
  const cloud = cloudOf(context, policy);
  // A new policy may have mended the cause of earlier failures, and so may a new submission.
  const approvedAt = await lastApprovedAt(db, policy.project);
  const since = (time: number): Rental[] => rentals.filter(({ createdAt }) => createdAt >= time);
  const troubles = new Map(
    cloud.providers.map((
      name,
    ) => [name, jobTrouble(name, job, since(approvedAt)) ?? accountTrouble(context, name, rentals)]),
  );
  if ([...troubles.values()].every(Boolean)) throw troubles.get(cloud.providers[0]);
  const pause = whyPaused(since(Math.max(job.request.preparedAt, approvedAt)));
  if (pause) throw pause;
  // Room is made for a job only if there is something to rent, so that takes a search.
  const tooMany = whyTooMany(cloud, rentals);
  if (tooMany && !mayMakeRoom) throw tooMany;
  const { request } = job;
  const wishes = {
    minGpuCount: request.gpuCount,
    minVramGb: leastVramGb(request) || undefined,
    allowsBids: allowsBids(request),
  };
  const { at, found } = await recentSearch(context, policy, wishes);
  if (found instanceof BrokerError) throw found;
  const recent = await rentalsSince(db, Date.now() - FAILED_MACHINE_MS);
  const isTakenSince = ({ id, machineId }: RentalOffer): boolean =>
    machineId !== null && recent.some(({ offerId, createdAt }) => offerId === id && createdAt >= at);
  const offers = found.offers.filter((offer) => !isTakenSince(offer) && !hasFailedLately(offer, recent, Date.now()));
  const open = offers.filter(({ provider }) => !troubles.get(provider));
  if (open.length === 0) {
    if (offers.length) throw troubles.get(offers[0].provider);
    if (found.offers.length) {
      throw new BrokerError("RATE_LIMITED", "The offers of the last search are used up.", {
        hint: "Wait for the next.",
      });
    }
    throw found.failures[0] ?? noOffer(wishes, cloud.max_price_per_hour, rentals);
  }
  if (tooMany) throw tooMany;
  const funds = await fundsOf(db, policy.project, cloud.max_total_usd);
  const own = await ownFundsOf(db, policy, job.owner);
  const whyTooDear = (amount: number): BrokerError | null =>
    whyUnaffordable(own, amount) ?? whyUnaffordable(funds, amount);
  const left = Math.min(remainingOf(funds), remainingOf(own));
  const quotes = open.map((offer) => quoteWithin(left, cloud, offer, request));
  const chosen = quotes.find(({ worst }) => !whyTooDear(worst.total));
  if (chosen) return chosen;
  throw whyTooDear(Math.min(...quotes.map(({ worst }) => worst.total)));
}
