import type { BrokerError } from "../errors/error.ts";

/** Prices are USD. */
export interface Offer {
  id: string;
  model: string;
  gpuCount: number;
  vramGb: number;
  /** An hour, with the disk that was asked for. */
  price: number;
  /** An hour, for the disk alone. It is billed while the instance is stopped too. */
  storagePrice: number;
  /** A GB down and a GB up. */
  bandwidthPrice: number;
  reliability: number | null;
  location: string | null;
  cuda: number | null;
}

export interface OfferQuery {
  id?: string;
  model?: string;
  maxPrice?: number;
  minVramGb?: number;
  gpuCount?: number;
  minCuda?: number;
  minHours?: number;
  diskGb: number;
  limit: number;
}

export interface SshAddress {
  host: string;
  port: number;
}

export interface Instance {
  id: string;
  label: string | null;
  /** "broken" never reaches "running". */
  status: "starting" | "running" | "stopped" | "broken";
  detail: string;
  model: string;
  gpuCount: number;
  vramGb: number;
  price: number | null;
  /** Best first. */
  addresses: SshAddress[];
}

export interface CreateRequest {
  offerId: string;
  label: string;
  image: string;
  diskGb: number;
  /** Shell code for every start of the container. */
  startScript: string;
}

/** A refusal may still have made an instance. With neither field set, nobody knows whether one was made. */
export interface Created {
  instanceId?: string;
  refusal?: BrokerError;
}

export interface Provider {
  /** Prefixes the ids of its nodes. */
  readonly name: string;
  /** What an instance calls to end itself. */
  readonly url: string;
  /** Environment variables, any of which would supply the key. */
  readonly keyVariables: string[];
  /** Tells keys apart without revealing them. Null without a key. */
  keyPrint(): string | null;
  accountId(): Promise<string | null>;
  search(query: OfferQuery): Promise<Offer[]>;
  /** Never repeated unless it is certain that the first try did nothing. */
  create(request: CreateRequest): Promise<Created>;
  /** All of the account's instances, or an error. Never a part of them. */
  list(): Promise<Instance[]>;
  /** A second opinion on an instance that a list did not have. */
  exists(id: string): Promise<boolean>;
  attachKey(id: string, publicKey: string): Promise<void>;
  stop(id: string): Promise<void>;
  start(id: string): Promise<void>;
  /** Succeeds if it is already gone. */
  destroy(id: string): Promise<void>;
  /** What has been billed for it so far, if the provider tells. */
  charged(id: string, since: number): Promise<number | null>;
}

/** A GPU's name without what differs from one spelling to another. */
export function plainGpuName(name: string): string {
  return name.toLowerCase().replace(/nvidia|geforce|[^a-z0-9]/g, "");
}
