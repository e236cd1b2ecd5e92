import type { BrokerError } from "../../errors/error.ts";
import type { Node } from "../../nodes/node.ts";
import { noFreeGpu } from "../../nodes/runners/offer.ts";
import type { Policy } from "../../policy/parse.ts";
import type { Queries } from "../../store/db.ts";
import type { Attempt } from "../attempt.ts";

/**
 * Whether work may start is decided by a list of rules, which `broker/open.ts` puts together. They are asked early, to
 * save effort, and again in the transaction that gives the work its node. A rule only reads.
 */

/** A job's attempt or a reservation that asks for GPUs. */
export interface Demand {
  policy: Policy;
  owner: string;
  gpuCount: number;
  attempt?: Attempt;
  /** For a reservation: the id of its hold, which a renewal has already. */
  holdId?: string;
  /** A model serves all users, so it counts toward no user's quota. */
  isModel?: boolean;
  /** For a job that shares a GPU, once it has chosen one: its uuid. */
  sharedGpu?: string;
}

export interface NodeDemand extends Demand {
  node: Node;
}

export interface Admit {
  kind: "admit";
  /** The demand has passed a limit that the next in line may not, so the two must not start side by side. */
  isInOrder?: boolean;
  /** By uuid, the only GPUs that it may take a share of. */
  onlyGpus?: string[];
  /** The limit that keeps it to those, as a word for `wants`. */
  limit?: string;
}

export interface Wait {
  kind: "wait";
  /** What a caller that may not wait is told. */
  error: BrokerError;
  /** What later jobs must leave alone meanwhile. */
  wants?: string[];
  /** What it waits for, if that is no GPU. A job then waits whether or not it may queue. */
  awaits?: string;
  /** The other runs of its sweep need not wait with it. */
  isAlone?: boolean;
  /** It waits for other jobs, and is not worth trying until one of them ends. */
  parks?: boolean;
}

export interface Refuse {
  kind: "refuse";
  error: BrokerError;
}

export type Verdict = Admit | Wait | Refuse;
export type Rule<D extends Demand = Demand> = (db: Queries, demand: D) => Promise<Verdict>;

export interface Rules {
  /** About the demand itself. */
  anywhere: Rule[];
  /** About the demand on one node. */
  onNode: Rule<NodeDemand>[];
}

export const ADMIT: Admit = { kind: "admit" };

/** For a wait that is for no GPU. */
export function waitingOn(awaits: string): Wait {
  return { kind: "wait", error: noFreeGpu(`The job waits for ${awaits}.`), awaits };
}

/** The verdict of the first rule that does not admit the demand. */
export async function judge<D extends Demand>(db: Queries, rules: Rule<D>[], demand: D): Promise<Verdict> {
  let admitted = ADMIT;
  for (const rule of rules) {
    const verdict = await rule(db, demand);
    if (verdict.kind !== "admit") return verdict;
    // Two limits may each keep a share to some GPUs.
    const onlyGpus = verdict.onlyGpus?.filter((uuid) => admitted.onlyGpus?.includes(uuid) ?? true);
    admitted = { ...admitted, ...verdict, onlyGpus: onlyGpus ?? admitted.onlyGpus };
  }
  return admitted;
}

/** Asks every rule, as the transaction that gives the demand its node must. */
export function judgeAtCommit(tx: Queries, { anywhere, onNode }: Rules, demand: NodeDemand): Promise<Verdict> {
  return judge(tx, [...onNode, ...anywhere], demand);
}
