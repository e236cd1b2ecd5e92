import { usd } from "../../base/text.ts";
import { errorBody } from "../../errors/error.ts";
import type { CloudSettings } from "../../policy/schema.ts";
import type { ProjectRef } from "../../policy/source.ts";
import { type Funds, HOUR_MS, whyUnaffordable, type WorstCase } from "../budget.ts";
import type { Created, Instance, RentalOffer } from "../provider.ts";
import { isLive, type Rental, type Setup, type Starting, type Terms, type WriteRoots } from "../rental.ts";
import { condemned, failedFreeOfCharge, reopened } from "./ending.ts";

/** Who makes a new rental, and where. */
export interface Origin
  extends ProjectRef, Pick<Terms, "provider" | "stateDir" | "bootMs" | "label" | "owner" | "accountId"> {
  keyPrint: string | null;
  python: string | null;
  writeRoots: WriteRoots;
}

export interface Order {
  offer: RentalOffer;
  hours: number;
  cloud: Pick<CloudSettings, "max_price_per_hour" | "max_total_usd" | "idle_minutes" | "keep_stopped_hours">;
  diskGb: number;
  worst: Pick<WorstCase, "total" | "bandwidth">;
  forJob?: string;
  isPersonal?: boolean;
  setup: Setup | null;
}

const UNUSED = { recoveredMs: 0, misses: 0, wasBusy: false };

export function rented(origin: Origin, order: Order, now: number): Starting {
  const { offer, hours, cloud, diskGb, worst, setup, forJob, isPersonal } = order;
  const { machineId, model, gpuCount, vramGb, price, storagePrice } = offer;
  return {
    ...origin,
    ...UNUSED,
    ...{ model, gpuCount, vramGb, price, storagePrice, setup, machineId, diskGb, forJob, isPersonal },
    offerId: offer.id,
    isBid: offer.bid !== undefined || undefined,
    state: "starting",
    progress: "asking the provider for it",
    instanceId: null,
    isAdopted: false,
    committedUsd: worst.total,
    bandwidthUsd: worst.bandwidth,
    maxPrice: cloud.max_price_per_hour,
    maxTotalUsd: cloud.max_total_usd,
    createdAt: now,
    deadline: Math.round(now + hours * HOUR_MS),
    idleMs: cloud.idle_minutes * 60_000,
    keepStoppedMs: cloud.keep_stopped_hours * HOUR_MS,
    unfetched: [],
  };
}

export function adopted(origin: Origin, { id, model, gpuCount, vramGb, price }: Instance, now: number): Starting {
  return {
    ...origin,
    ...UNUSED,
    ...{ model, gpuCount, vramGb, price: price ?? 0, storagePrice: 0, setup: null },
    ...{ committedUsd: 0, maxPrice: 0, maxTotalUsd: 0, deadline: null, idleMs: 0, keepStoppedMs: 0 },
    state: "starting",
    progress: "asking the provider for it",
    instanceId: id,
    isAdopted: true,
    createdAt: now,
    unfetched: [],
  };
}

/** The provider has answered the request to create the instance. A listing may have found the instance first. */
export function createAnswered(rental: Rental, { instanceId: named, refusal }: Created, now: number): Rental {
  if (!isLive(rental)) return named && rental.instanceId === null ? reopened(rental, named) : rental;
  const known = { ...rental, instanceId: rental.instanceId ?? named ?? null };
  if (!refusal) return known;
  return known.instanceId === null ? failedFreeOfCharge(known, refusal.body) : condemned(known, now, refusal.body);
}

/** The instance costs more than its offer said. It is kept if the policy and the budget allow the difference. */
export function repriced(rental: Rental, price: number, funds: Funds, now: number): Rental {
  if (rental.state !== "starting" || rental.deadline === null || price <= rental.price) return rental;
  const more = (price - rental.price) * (rental.deadline - rental.createdAt) / HOUR_MS;
  if (price <= rental.maxPrice && !whyUnaffordable(funds, more)) {
    return { ...rental, price, committedUsd: rental.committedUsd + more };
  }
  const message = `The instance costs ${usd(price)} an hour, not the ${usd(rental.price)} of its offer, ` +
    "which the policy does not allow.";
  return condemned({ ...rental, price }, now, errorBody("BUDGET_EXCEEDED", message, { hint: "Rent another offer." }));
}
