import { randomToken } from "../base/ids.ts";
import { invalidArgument } from "../errors/error.ts";

const TOKEN_LIFE_MS = 3_600_000;
const MAX_PENDING = 64;

export interface PendingReload {
  activeHash: string | null;
  candidateHash: string;
  expiresAt: number;
  /** What the human was last asked to type. It exists only here, and in the question put to them. */
  code?: string;
}

/** Previews that may still be activated. They are kept in memory, where nothing but this process can read them. */
export class ReloadTokens {
  readonly #pending = new Map<string, PendingReload>();

  issue(activeHash: string | null, candidateHash: string): string {
    const token = `gpu-mcp-reload-v1:${randomToken(32)}`;
    this.#pending.set(token, { activeHash, candidateHash, expiresAt: Date.now() + TOKEN_LIFE_MS });
    if (this.#pending.size > MAX_PENDING) this.#pending.delete(this.#pending.keys().next().value!);
    return token;
  }

  peek(token: string): PendingReload {
    const pending = this.#pending.get(token);
    if (pending && pending.expiresAt > Date.now()) return pending;
    throw invalidArgument("The reload token is unknown, used or expired.", "Call preview_policy_reload for a new one.");
  }

  use(token: string): PendingReload {
    const pending = this.peek(token);
    this.#pending.delete(token);
    return pending;
  }
}
