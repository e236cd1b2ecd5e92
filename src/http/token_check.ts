import { isoTime } from "../base/ids.ts";
import { quote } from "../base/text.ts";
import type { Broker } from "../broker/broker.ts";
import { BrokerError } from "../errors/error.ts";
import type { Caller } from "../identity/caller.ts";
import { callerOf, findToken, noteUse, stateOf, type StoredToken } from "../identity/tokens.ts";
import { projectNamesOf } from "../policy/approvals.ts";
import { bearerToken, HttpRefusal } from "./gate.ts";

const RECHECK_MS = 250;

/** Null for a token that is valid. */
function whyInvalid(token: StoredToken | undefined): BrokerError | null {
  const state = token && stateOf(token);
  if (state === "valid") return null;
  if (state === "expired") {
    return new BrokerError("UNAUTHENTICATED", `The token ${token!.name} expired at ${isoTime(token!.expires_at!)}.`, {
      hint: "Ask the broker's administrator for a new one. What it started goes on.",
    });
  }
  return new BrokerError("UNAUTHENTICATED", "The bearer token is missing, unknown or revoked.", {
    hint:
      "Send `Authorization: Bearer TOKEN`, or set GPU_BROKER_TOKEN. The broker's administrator makes one with `gpubroker token create NAME --user USER`.",
  });
}

/** Null if the token is for every project, or for this server's under any name that it has had. */
async function whyNotHere({ db, policy }: Broker, { name, project }: StoredToken): Promise<BrokerError | null> {
  if (project === null || (policy.path && (await projectNamesOf(db, await policy.ref())).includes(project))) {
    return null;
  }
  return new BrokerError(
    "POLICY_DENIED",
    `The token ${name} is for the project ${quote(project)}, and this server has another.`,
    {
      hint: "Use that project's server, or ask for a token for this one.",
    },
  );
}

/** The requests with one token that have not been answered in full. */
interface OpenRequests {
  token: StoredToken;
  endings: Set<AbortController>;
}

/** Says whose a request is. The store is asked each time, and again while a request lasts, so a revocation holds at once. */
export class TokenCheck {
  readonly #open = new Map<string, OpenRequests>();
  #isRechecking = false;

  constructor(private readonly broker: () => Promise<Broker>) {}

  /** `completed` resolves once the answer has been sent, or the client has left. */
  async callerOf(request: Request, completed: Promise<void>): Promise<Caller | HttpRefusal> {
    const secret = bearerToken(request);
    if (!secret) return new HttpRefusal(401, whyInvalid(undefined)!);
    const broker = await this.broker();
    const token = await findToken(broker.db, secret);
    const invalid = whyInvalid(token);
    if (invalid) return new HttpRefusal(401, invalid);
    const elsewhere = await whyNotHere(broker, token!);
    if (elsewhere) return new HttpRefusal(403, elsewhere);
    // A store that cannot be written must not keep a caller from stopping a job.
    noteUse(broker.db, token!).catch(() => {});
    return { ...callerOf(token!), tokenEnded: this.#watch(secret, token!, completed) };
  }

  #watch(secret: string, token: StoredToken, completed: Promise<void>): AbortSignal {
    const open = this.#open.get(secret) ?? { token, endings: new Set() };
    const ending = new AbortController();
    this.#open.set(secret, open);
    open.endings.add(ending);
    const forget = (): void => {
      open.endings.delete(ending);
      if (open.endings.size === 0) this.#open.delete(secret);
    };
    completed.then(forget);
    this.#recheckLater();
    return ending.signal;
  }

  #recheckLater(): void {
    if (this.#isRechecking || this.#open.size === 0) return;
    this.#isRechecking = true;
    Deno.unrefTimer(setTimeout(async () => {
      await Promise.all([...this.#open].map(([secret, open]) => this.#recheck(secret, open)));
      this.#isRechecking = false;
      this.#recheckLater();
    }, RECHECK_MS));
  }

  async #recheck(secret: string, { token, endings }: OpenRequests): Promise<void> {
    // While the store is down, nothing can be revoked, and what was last read still shows an expiry.
    const current = await this.broker().then(({ db }) => findToken(db, secret)).catch(() => token);
    const invalid = whyInvalid(current);
    if (invalid) { for (const ending of endings) ending.abort(invalid); }
  }
}
