import { sum } from "../../base/collections.ts";
import { paced } from "../../base/pace.ts";
import type { Attempt } from "../../jobs/attempt.ts";
import { hasRestartLeft, type JobRequest, needsOf } from "../../jobs/request.ts";
import type { CloudSettings } from "../../policy/schema.ts";
import { isForOthers, whyKeptOff } from "../admission.ts";
import { HOUR_MS } from "../budget.ts";
import type { RentalOffer } from "../provider.ts";
import { type Quote, quoteOf } from "../quote.ts";
import { errorOf, type LiveRental, type Rental } from "../rental.ts";
import { RECOVERY_MS } from "../start_script.ts";
import type { Demand } from "./demand.ts";

// The pure decisions of renting for jobs.

/** Added to a job's time limit, for the instance's start, the upload and the last minutes. */
const OVERHEAD_HOURS = 0.75;
/** A job that may restart gets something done in this time. */
const USEFUL_HOURS = 1;
const FAILURES_BEFORE_PAUSE = 3;
const FIRST_PAUSE_MS = paced(10 * 60_000);
const MAX_PAUSE_MS = 4 * HOUR_MS;

/** The least GPU memory that will do. */
export function leastVramGb(request: JobRequest): number {
  const { minVramGb, shareVramGb = 0, aboveVramGb } = needsOf(request);
  return Math.max(minVramGb ?? 0, shareVramGb, aboveVramGb ? aboveVramGb + 1 : 0);
}

/** How many of a machine's GPUs a job takes. A share takes a part of one. */
export function gpusTaken(request: JobRequest, { vramGb }: { vramGb: number }): number {
  const { gpuCount, shareVramGb } = needsOf(request);
  return shareVramGb ? 1 / Math.max(1, Math.floor(vramGb / shareVramGb)) : gpuCount;
}

/** A live rental, and how many of its GPUs no job or reservation has. */
export interface Supply {
  rental: LiveRental;
  freeGpus: number;
}

function couldTake({ rental }: Supply, job: Attempt, now: number): boolean {
  // An adopted instance may be in other use, and never ends to make way.
  if (rental.isAdopted || rental.refused?.preparedAt === job.request.preparedAt) return false;
  if (isForOthers(rental, job.owner)) return false;
  const isUsable = rental.state === "starting" ||
    (rental.state === "ready" && !rental.brokenSince && !rental.silentSince);
  return isUsable && rental.vramGb >= leastVramGb(job.request) && whyKeptOff(rental, job, now) === null;
}

export interface Match {
  demand: Demand;
  /** The rentals whose free GPUs it is counted on. */
  rentals: LiveRental[];
  /** How many of its jobs are left without a GPU. */
  unserved: number;
}

/** Shares out the GPUs that are rented already: those that are ready first, then in the order of their renting. */
export function matchDemands(demands: Demand[], supplies: Supply[], now: number): Match[] {
  const left = supplies.map((supply) => ({ ...supply }))
    .sort((a, b) => Number(b.rental.state === "ready") - Number(a.rental.state === "ready"));
  return demands.map((demand) => {
    const match: Match = { demand, rentals: [], unserved: demand.count };
    for (const supply of left.filter((supply) => couldTake(supply, demand.first, now))) {
      const each = gpusTaken(demand.first.request, supply.rental);
      const served = Math.min(match.unserved, Math.floor(supply.freeGpus / each + 1e-9));
      if (served <= 0) continue;
      supply.freeGpus -= served * each;
      match.unserved -= served;
      match.rentals.push(supply.rental);
    }
    return match;
  });
}

/** The shortest rental that is worth its money. A job that would be cut short with no restart is worth none. */
function leastHours(request: JobRequest, { max_hours }: CloudSettings): number {
  const forLimit = (request.timeLimitSec ?? Infinity) / 3600 + OVERHEAD_HOURS;
  return Math.min(max_hours, forLimit, hasRestartLeft(request) ? USEFUL_HOURS : Infinity);
}

/** For `max_hours`, or for as long as the budget allows if that is still enough for the job. It may cost more than is left. */
export function quoteWithin(
  remainingUsd: number,
  cloud: CloudSettings,
  offer: RentalOffer,
  request: JobRequest,
): Quote {
  // One recovery is set aside too, so that a budget which is used up cannot keep a finished job's files from coming home.
  const quoteFor = (hours: number): Quote => quoteOf(cloud, offer, { hours }, RECOVERY_MS / HOUR_MS);
  const affordableHours = (remainingUsd - quoteFor(0).worst.total) / offer.price;
  // A little less, because running rentals are reckoned anew at the commit.
  const hours = Math.max(leastHours(request, cloud), Math.min(cloud.max_hours, affordableHours * 0.999));
  return quoteFor(hours);
}

function wasInVain(rental: Rental): boolean {
  const wasUnused = rental.wasReady === true && rental.longestRunMs === undefined && !rental.wasCutOff &&
    !rental.wasBusy;
  return rental.seenAt !== undefined && (errorOf(rental) !== undefined || wasUnused);
}

/**
 * Until when nothing is rented, because several machines in a row were paid for and ran no job. The cause is then likely
 * to be the image, the setup or the job, and would use up the budget. `rentals` are in the order of their renting.
 */
export function pauseAfterFailures(rentals: Rental[]): { until: number; failed: Rental[] } | null {
  const own = rentals.filter(({ forJob }) => forJob !== undefined);
  const lastGood = own.findLastIndex(({ longestRunMs, wasBusy }) => longestRunMs !== undefined || wasBusy);
  const failed = own.slice(lastGood + 1).filter((rental) =>
    rental.state !== "starting" && rental.state !== "ready" && wasInVain(rental)
  );
  if (failed.length < FAILURES_BEFORE_PAUSE) return null;
  const pauseMs = Math.min(MAX_PAUSE_MS, FIRST_PAUSE_MS * 2 ** (failed.length - FAILURES_BEFORE_PAUSE));
  return { until: Math.max(...failed.map(({ seenAt }) => seenAt!)) + pauseMs, failed };
}

export function freeGpusOf(rental: LiveRental, placed: Attempt[], heldGpus: number): number {
  return rental.gpuCount - heldGpus - sum(placed.map(({ request }) => gpusTaken(request, rental)));
}
