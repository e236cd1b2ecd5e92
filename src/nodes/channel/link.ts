import { Notifier, Semaphore, sleep, TIMED_OUT, within } from "../../base/async.ts";
import { type BrokerError, toBrokerError } from "../../errors/error.ts";
import type { SshLogin, Target } from "../target.ts";
import { type HelperRole, startHelper } from "./boot.ts";
import { Channel, type Reply, type RequestOptions, unreachable } from "./channel.ts";
import { NoFreeSession, SilentLogin, TurnedAway } from "./login_failure.ts";
import { isRefusedLogin, type LoginRefusals } from "./login_refusals.ts";
import type { ArgsOf, Operation, ResultOf } from "./operations.ts";
import type { HostFacts } from "./replies/host.ts";
import type { Shell } from "./shell.ts";
import { dropMaster, markAsOpenedByHand, planSsh, type SshPlan, withoutLogin } from "./ssh.ts";

export type Lane = "upload" | "download";

/** A larger payload takes the lane for uploads, so that it holds up no answer and no `stop`. */
export const BULK_BYTES = 256 * 1024;
const MAX_BACKOFF_MS = 30_000;
const LANE_IDLE_MS = 10_000;
/** How long a caller waits for a second try at a host whose first one ended in a time-out. */
const PATIENCE_MS = 1500;

/** sshd drops connections at random once ten are waiting to log in. */
const loginsPerHop = new Map<string, Semaphore>();

interface Failure {
  error: BrokerError;
  count: number;
  retryAt: number;
  wasSlow: boolean;
}

/** The way to one host: a warm channel that reconnects by itself, and separate ones for bulk data. */
export class Link {
  /** A run may have ended, or the connection was lost. */
  readonly events = new Notifier();
  /** The policy's, which may change while the link lives. */
  connectTimeoutSec: number | undefined;
  #channel: Channel | null = null;
  #connecting: Promise<Channel> | null = null;
  #failure: Failure | null = null;
  #closed = false;
  #usedAt = 0;
  readonly #turns = new Map<string, Promise<unknown>>();
  readonly #lanes = new Map<Lane, { channel: Promise<Channel>; users: number; idle?: ReturnType<typeof setTimeout> }>();

  /** `login` is asked for each connection, because a rental's address can change. */
  constructor(
    private readonly target: Target,
    private readonly login: () => Promise<SshLogin | null>,
    private readonly refusals: LoginRefusals,
  ) {}

  get isConnected(): boolean {
    return this.#channel?.closedBy === null;
  }

  wasUsedSince(time: number): boolean {
    return this.#usedAt >= time || this.#lanes.size > 0 || Boolean(this.#channel?.isBusy);
  }

  disconnect(): void {
    this.#channel?.close();
  }

  /** Lets the next login be tried at once, even after a refusal, as for a rental whose sshd is still being set up. */
  allowLogin(): void {
    this.#failure = null;
    this.refusals.allowOneMore();
  }

  /** Whether some process was lately refused the login. */
  get isRefused(): boolean {
    return this.refusals.isRefused;
  }

  async channel(): Promise<Channel> {
    this.#usedAt = Date.now();
    if (this.#channel && !this.#channel.closedBy) return this.#channel;
    const failure = this.#failure;
    if (failure && !this.#connecting && Date.now() < failure.retryAt) throw failure.error;
    this.#connecting ??= this.#connect().finally(() => this.#connecting = null);
    if (!failure?.wasSlow) return this.#connecting;
    const channel = await within(this.#connecting, failure.retryAt + PATIENCE_MS);
    if (channel === TIMED_OUT) throw failure.error;
    return channel;
  }

  async facts(): Promise<HostFacts> {
    return (await this.channel()).facts;
  }

  /** For requests that are safe to repeat: a channel that turns out to be dead is replaced once. */
  async exchange<Op extends Operation>(
    op: Op,
    args: ArgsOf<Op>,
    options?: RequestOptions,
  ): Promise<Reply<ResultOf<Op>>> {
    const channel = await this.channel();
    try {
      return await channel.exchange(op, args, options);
    } catch (error) {
      if (error !== channel.closedBy) throw error;
      return await (await this.channel()).exchange(op, args, options);
    }
  }

  async request<Op extends Operation>(op: Op, args: ArgsOf<Op>, options?: RequestOptions): Promise<ResultOf<Op>> {
    return (await this.exchange(op, args, options)).result;
  }

  /** Work with the same key runs one piece at a time, so that runs which start together do not upload the same twice. */
  async inTurn<T>(key: string, work: () => Promise<T>): Promise<T> {
    const turn = (this.#turns.get(key) ?? Promise.resolve()).then(work, work);
    this.#turns.set(key, turn);
    try {
      return await turn;
    } finally {
      if (this.#turns.get(key) === turn) this.#turns.delete(key);
    }
  }

  isInTurn(key: string): boolean {
    return this.#turns.has(key);
  }

  /** Bulk data has channels of its own, so that `stop` never waits behind it. */
  async transfer<T>(name: Lane, work: (channel: Channel) => Promise<T>): Promise<T> {
    await this.channel();
    const lane = this.#lanes.get(name) ?? { channel: this.#open("transfer"), users: 0 };
    this.#lanes.set(name, lane);
    const retire = (): void => {
      if (this.#lanes.get(name) === lane) this.#lanes.delete(name);
      lane.channel.then((channel) => channel.close(), () => {});
    };
    clearTimeout(lane.idle);
    lane.users++;
    let channel: Channel | undefined;
    try {
      channel = await lane.channel;
      if (!channel.closedBy) return await work(channel);
    } finally {
      lane.users--;
      if (!channel || channel.closedBy) retire();
      else if (lane.users === 0) lane.idle = setTimeout(retire, LANE_IDLE_MS);
    }
    return await this.transfer(name, work);
  }

  close(): void {
    this.#closed = true;
    this.#channel?.close();
    for (const lane of this.#lanes.values()) {
      clearTimeout(lane.idle);
      lane.channel.then((channel) => channel.close(), () => {});
    }
  }

  async #connect(): Promise<Channel> {
    const began = Date.now();
    try {
      this.#channel = await this.#open(this.target.kind === "slurm" ? "slurm" : "direct");
      this.#failure = null;
      this.events.notify();
      return this.#channel;
    } catch (cause) {
      const error = toBrokerError(cause);
      // A refused login needs no growing pause, because it is not tried again unasked. A full master is.
      const count = isRefusedLogin(error) && !(error instanceof NoFreeSession) ? 1 : (this.#failure?.count ?? 0) + 1;
      const wasSlow = Date.now() - began > 3000;
      const backoff = Math.min((wasSlow ? 5000 : 250) * 2 ** (count - 1), wasSlow ? MAX_BACKOFF_MS : 5000);
      this.#failure = { error, count, wasSlow, retryAt: Date.now() + backoff };
      throw error;
    }
  }

  async #open(role: HelperRole): Promise<Channel> {
    const { id, address, python } = this.target;
    if (this.#closed) throw unreachable(id, "the connection was closed");
    const login = await this.login();
    const start = (plan: SshPlan | null): Promise<Shell> =>
      startHelper(id, address, { plan, role, fallbackPython: python ?? "", modules: this.target.slurm?.modules });
    const helper = login
      ? await logIn(() => planSsh(login, { connectTimeoutSec: this.connectTimeoutSec }), this.refusals, start)
      : await start(null);
    const channel = new Channel(id, helper, {
      silenceLimitSec: role === "transfer" ? 120 : 12,
      onEvent: () => role !== "transfer" && this.events.notify(),
    });
    channel.facts = await channel.request("hello", {});
    if (this.#closed) channel.close();
    return channel;
  }
}

async function logIn(
  makePlan: () => Promise<SshPlan>,
  refusals: LoginRefusals,
  start: (plan: SshPlan) => Promise<Shell>,
): Promise<Shell> {
  for (let tries = 1;; tries++) {
    const plan = await makePlan();
    const refusal = refusals.standing();
    // A master that someone has opened since, with `gpubroker connect` perhaps, needs no login.
    if (refusal && !plan.hasMaster) throw refusal;
    if (!loginsPerHop.has(plan.firstHop)) loginsPerHop.set(plan.firstHop, new Semaphore(6));
    try {
      // A login that hangs gives up its place, so that dead hosts behind a jump host do not hold up live ones.
      const [started] = await loginsPerHop.get(plan.firstHop)!.run(async () => {
        const starting = start(refusal ? withoutLogin(plan) : plan);
        await within(starting, Date.now() + 1500);
        return [starting];
      });
      const helper = await started;
      refusals.noteLogin();
      if (!plan.hasMaster) markAsOpenedByHand(plan, false);
      return helper;
    } catch (cause) {
      const error = toBrokerError(cause);
      // No login was tried, so the refusal is as old as it was.
      if (refusal && (isRefusedLogin(error) || error instanceof TurnedAway)) {
        throw isRefusedLogin(error) ? error : refusal;
      }
      refusals.noteFailure(error);
      if (tries < 3 && error instanceof TurnedAway) await sleep(100 + Math.random() * 300 * tries);
      else if (tries === 1 && plan.hasMaster && error instanceof SilentLogin) await dropMaster(plan);
      else throw error;
    }
  }
}
