import type { ProviderName } from "../base/providers.ts";
import type { ErrorBody } from "../errors/error.ts";
import type { Place } from "../policy/place.ts";
import type { ProjectRef } from "../policy/source.ts";
import type { SshAddress } from "./provider.ts";

// Times are epoch milliseconds, and prices are USD an hour.

export const LABEL_PREFIX = "gpubroker-";

/** What was agreed at the start. It is copied from the policy, so that a rental ends properly without one. */
export interface Terms extends ProjectRef {
  provider: ProviderName;
  /** Where gpubroker keeps its files on the instance. Null for the home folder. */
  stateDir: string | null;
  bootMs: number;
  /** Unique, and set on the instance, so that the instance is found even if the reply to its creation is lost. */
  label: string;
  owner: string;
  /** The provider's account, if the provider told. */
  accountId: string | null;
  /** An adopted rental was not created by gpubroker. It is outside the budget, and never ends automatically. */
  isAdopted: boolean;
  /** The job that it was rented for, if no caller named it. Any job may use it. */
  forJob?: string;
  /** It is paid from its owner's quota, and so takes no other user's work. */
  isPersonal?: boolean;
  /** It is interruptible: the provider stops it when someone bids more. */
  isBid?: boolean;
  offerId?: string;
  machineId?: string | null;
  diskGb?: number;
  /** The part of the worst case that is for bandwidth. */
  bandwidthUsd?: number;
  model: string;
  gpuCount: number;
  vramGb: number;
  storagePrice: number;
  maxPrice: number;
  maxTotalUsd: number;
  createdAt: number;
  deadline: number | null;
  idleMs: number;
  keepStoppedMs: number;
  setup: Setup | null;
}

export interface Setup {
  argv: string[];
  snapshotId: string;
  /** The variables that the process which runs the setup must have. */
  forwarded: string[];
}

interface Money {
  price: number;
  /** The worst case, which is set aside from the budget while the rental lives. */
  committedUsd: number;
  /** How long the instance has run in recoveries that are over. */
  recoveredMs: number;
}

/** What a login needs. It is filled in while the rental starts. */
export interface Login {
  python: string | null;
  isKeyAttached?: boolean;
  /** The ways to log in that the provider has last named, and the one that is used. */
  addresses?: SshAddress[];
  address?: SshAddress;
  /** The instance's line of known_hosts, pinned after the first good login. */
  hostKey?: string;
  /** Its timer and its GPUs were found in order, so that a later failure is not the machine's. */
  hasPassedChecks?: boolean;
}

/** What the provider's listings have shown. */
interface Sightings {
  /** The print of the API key that last found the instance. */
  keyPrint: string | null;
  /** When the newest listing that has been applied was asked for. */
  reportedAt?: number;
  /** When a listing last had the instance, and when one last showed it running. */
  seenAt?: number;
  lastRunningAt?: number;
  /** How many listings in a row have not had the instance. */
  misses: number;
  /** Since when listings have shown it as broken. */
  brokenSince?: number;
  /** Since when it has not answered a login, and how many checks in a row have found its timer dead. */
  silentSince?: number;
  timerMisses?: number;
  /** It was seen to stop before its time, too soon after running for its own timer to have done that. */
  wasCutOff?: boolean;
  /** Why the last round of calls to the provider failed. */
  trouble?: string;
  /** The print of an API key that does not work for this rental. */
  refusedKey?: string | null;
}

/** The folders of the project that come home from a rental. */
export interface WriteRoots {
  roots: Place[];
  /** The policy's `fetch_exclude`. */
  exclude: string[];
}

/** How the rental has been used. */
interface Use {
  /** Whether it had unfinished jobs when a listing last had the instance. */
  wasBusy: boolean;
  wasReady?: boolean;
  /** The longest that a job which has ended ran on it. */
  longestRunMs?: number;
  /** When the keeper last tried by itself to restart it for its files. */
  recoveryTriedAt?: number;
  /** A human has asked for its files, so its disk is not given up for a job's restart. */
  wasFetchedByHand?: boolean;
  /** Why it could not start the jobs that were submitted at that moment, such as a sweep's runs. */
  refused?: { preparedAt: number; error: ErrorBody };
  /** Until when reservations have kept it from being idle. */
  heldUntil?: number;
  /** Absent from a record of the first release, until a broker in the project fills it in. */
  writeRoots?: WriteRoots;
  /** The reservations whose workloads may have written files that are not home. */
  unfetched: string[];
  /** Why the last download of such files failed. */
  fetchError?: ErrorBody;
}

/** The fields that a rental has in every state. */
export interface Common extends Terms, Money, Login, Sightings, Use {
  /** Null until the provider has named the instance. */
  instanceId: string | null;
}

export interface Starting extends Common {
  state: "starting";
  /** What it is waiting for. */
  progress: string;
  runningSince?: number;
  /** Since when the step that it is at has been failing. */
  stalledSince?: number;
  stalledAt?: number;
}

export interface Ready extends Common {
  state: "ready";
}

/** The GPU is no longer billed, and the disk is kept. */
export interface Stopped extends Common {
  state: "stopped";
  stoppedAt: number;
}

/** A stopped instance is to run again for a short time, so that its files can be fetched. Users see it as stopped. */
export interface Recovering extends Common {
  state: "recovering";
  stoppedAt: number;
  /** When it is stopped again, whatever has come home. */
  recoverBy: number;
  /** Whether the provider has accepted the request to start it. */
  isStartAccepted: boolean;
  runningSince?: number;
}

export interface Destroying extends Common {
  state: "destroying";
  stoppedAt?: number;
  /** A human has given up whatever is not home. */
  isForced: boolean;
  /** Why it never became usable. */
  error?: ErrorBody;
}

/** The instance is proven gone, or was adopted and let go. "failed" means that it never became usable. */
export interface Ended extends Common {
  state: "destroyed" | "failed";
  stoppedAt?: number;
  costUsd: number;
  /** Present while the provider's charges may still grow. */
  unsettled?: Unsettled;
  error?: ErrorBody;
}

export interface Unsettled {
  endedAt: number;
  /** The cost with the whole allowance for bandwidth. That much stays set aside. */
  ceilingUsd: number;
  /** The provider's figure at the last good reading, and when to read it again. */
  lastUsd: number | null;
  dueAt: number;
  /** Since when no reading has succeeded. */
  failingSince?: number;
}

export type LiveRental = Starting | Ready | Stopped | Recovering | Destroying;

/** Only step.ts and transitions.ts make or change one. */
export type Rental = LiveRental | Ended;

/** The states that users see, and that the store's `state` column holds. */
export type PublicState = Exclude<Rental["state"], "recovering">;

/** Every field that only some states have. */
export type StateFields =
  & Partial<
    Omit<Starting, keyof Common | "state"> & Omit<Recovering, keyof Common | "state"> & Pick<Destroying, "isForced">
  >
  & { costUsd?: number | null; unsettled?: Unsettled; error?: ErrorBody };

/** Drops the fields of the rental's state, so that none of them is carried into the next state. */
export function commonOf(rental: Common & StateFields & { state: string }): Common {
  const {
    state: _state,
    progress: _progress,
    runningSince: _runningSince,
    stalledSince: _stalledSince,
    stalledAt: _stalledAt,
    stoppedAt: _stoppedAt,
    recoverBy: _recoverBy,
    isStartAccepted: _isStartAccepted,
    isForced: _isForced,
    costUsd: _costUsd,
    unsettled: _unsettled,
    error: _error,
    ...common
  } = rental;
  return common;
}

export function isLive(rental: Rental): rental is LiveRental {
  return rental.state !== "destroyed" && rental.state !== "failed";
}

export function publicStateOf({ state }: Rental): PublicState {
  return state === "recovering" ? "stopped" : state;
}

export function stoppedAtOf(rental: Rental): number | undefined {
  return "stoppedAt" in rental ? rental.stoppedAt : undefined;
}

export function errorOf(rental: Rental): ErrorBody | undefined {
  return "error" in rental ? rental.error : undefined;
}

/** When the disk of a stopped instance is given up. */
export function keptUntil({ stoppedAt, keepStoppedMs }: Stopped | Recovering): number {
  return stoppedAt + keepStoppedMs;
}

export function wasOutbid({ isBid, wasCutOff }: Rental): boolean {
  return Boolean(isBid && wasCutOff);
}

/** One check may come at the moment when the timer is being written or started again. */
export function hasDeadTimer({ timerMisses = 0 }: Rental): boolean {
  return timerMisses >= 2;
}

export function nodeIdOf({ provider, instanceId, label }: Pick<Rental, "provider" | "instanceId" | "label">): string {
  return `${provider}:${instanceId ?? label}`;
}
