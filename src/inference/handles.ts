import { createHmac, timingSafeEqual } from "node:crypto";
import { join } from "node:path";
import { randomToken } from "../base/ids.ts";
import { readTextIfExists } from "../base/paths.ts";
import { fromUtf8, utf8 } from "../base/text.ts";
import { BrokerError } from "../errors/error.ts";
import { ANONYMOUS, type Caller } from "../identity/caller.ts";

export interface Claims {
  node: string;
  /** The reservation's run. */
  id: string;
  /** Epoch seconds. */
  exp: number;
  scope: "reserve" | "task";
  task?: string;
  /** Where there is authentication: the only caller that may use it over HTTP. */
  caller?: string;
}

const BASE64URL = { alphabet: "base64url", omitPadding: true } as const;
/** The signature's last character has two spare bits. Only the spelling with both clear is accepted. */
const SHAPE = /^([\w-]{1,4000})\.([\w-]{42}[AEIMQUYcgkosw048])$/;

/** The configured secrets, newest first, or else one that is kept in the state folder. */
export function signingSecrets(stateFolder: string): string[] {
  const [current, previous] = ["GPU_BROKER_SECRET", "GPU_BROKER_SECRET_PREVIOUS"].map((name) => Deno.env.get(name));
  const path = join(stateFolder, "signing.key");
  if (!current && readTextIfExists(path) === null) {
    // Linked into place, so that of two processes that start together both end up with the same one.
    const draft = `${path}.${randomToken(8)}`;
    Deno.writeTextFileSync(draft, randomToken(64), { mode: 0o600 });
    try {
      Deno.linkSync(draft, path);
    } catch (error) {
      if (!(error instanceof Deno.errors.AlreadyExists)) throw error;
    } finally {
      Deno.removeSync(draft);
    }
  }
  return [current || Deno.readTextFileSync(path), ...(previous ? [previous] : [])];
}

function invalid(message: string): BrokerError {
  return new BrokerError("HANDLE_SIGNATURE_INVALID", message, {
    hint: "Pass it exactly as it was returned. Replicas must share GPU_BROKER_SECRET.",
  });
}

/** Signs what a client must bring back, so that any replica with the secret can trust it without a database. */
export class Handles {
  #keys: string[] | undefined;

  constructor(private readonly secrets: () => string[]) {}

  #signaturesOf(body: string): Uint8Array[] {
    this.#keys ??= this.secrets();
    return this.#keys.map((key) => createHmac("sha256", key).update(body).digest());
  }

  sign(claims: Claims): string {
    const body = utf8(JSON.stringify(claims)).toBase64(BASE64URL);
    return `${body}.${this.#signaturesOf(body)[0].toBase64(BASE64URL)}`;
  }

  /** Nothing is parsed until the signature has been compared, which is done in constant time. */
  verify(handle: string, scope: Claims["scope"], caller: Caller): Claims {
    const [, body, signature] = SHAPE.exec(handle) ?? [];
    if (!body) throw invalid("The handle is malformed.");
    const signed = Uint8Array.fromBase64(signature, BASE64URL);
    const verdicts = this.#signaturesOf(body).map((right) => timingSafeEqual(right, signed));
    if (!verdicts.includes(true)) throw invalid("The handle was altered, or signed with another secret.");
    const claims: Claims = JSON.parse(fromUtf8(Uint8Array.fromBase64(body, BASE64URL)));
    if (caller.via === "http" && claims.caller !== callerClaim(caller)) {
      throw invalid("The handle was issued to another caller.");
    }
    if (claims.scope === scope) return claims;
    const [given, wanted] = scope === "task"
      ? ["a reservation's handle", "task_id from dispatch_inference"]
      : ["a task_id", "handle from reserve_node"];
    throw new BrokerError("HANDLE_SCOPE_INVALID", `This is ${given}.`, { hint: `Pass the ${wanted}.` });
  }
}

export function callerClaim({ via, user }: Caller): string | undefined {
  return via === "http" && user !== ANONYMOUS ? user : undefined;
}
