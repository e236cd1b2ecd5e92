import { sha256 } from "../base/hash.ts";
import { isoTime, randomToken } from "../base/ids.ts";
import { quote } from "../base/text.ts";
import { invalidArgument } from "../errors/error.ts";
import { type Db, insert, type Queries } from "../store/db.ts";
import type { Caller, Scope } from "./caller.ts";

/** A row of the `tokens` table. Times are epoch ms. */
export interface StoredToken {
  hash: string;
  name: string;
  scope: Scope;
  user_name: string | null;
  project: string | null;
  created_at: number;
  expires_at: number | null;
  last_used_at: number | null;
  revoked_at: number | null;
}

export interface TokenInfo {
  name: string;
  scope: Scope;
  user: string | null;
  project: string | null;
  state: "valid" | "expired" | "revoked";
  created_at: string;
  expires_at: string | null;
  last_used_at: string | null;
  revoked_at: string | null;
}

export interface NewToken {
  name: string;
  scope: Scope;
  user?: string;
  project?: string;
  /** Epoch ms. */
  expiresAt?: number;
}

/** A use is written down at most this often, so that a busy token does not write with each request. */
const LAST_USE_STEP_MS = 60_000;

export function stateOf({ revoked_at, expires_at }: StoredToken): TokenInfo["state"] {
  if (revoked_at !== null) return "revoked";
  return expires_at !== null && expires_at <= Date.now() ? "expired" : "valid";
}

/** The owner of what is started with the token. No user's name has a colon. */
export function ownerOf({ user_name, name }: StoredToken): string {
  return user_name ?? `token:${name}`;
}

export function callerOf(token: StoredToken): Caller {
  const { name, scope, user_name } = token;
  return { name: `token:${name}`, user: ownerOf(token), isNamedUser: user_name !== null, via: "http", scope };
}

/** All the tokens that have had this name, the newest first. */
export function tokensNamed(db: Queries, name: string): Promise<StoredToken[]> {
  return db.query<StoredToken>("SELECT * FROM tokens WHERE name = ? ORDER BY created_at DESC", [name]);
}

/** Returns the token, which is never seen again. With 200 random bits, a plain hash is enough to store. */
export function createToken(db: Db, { name, scope, user, project, expiresAt }: NewToken): Promise<string> {
  return db.transaction(async (tx) => {
    if ((await tokensNamed(tx, name)).some((token) => stateOf(token) === "valid")) {
      throw invalidArgument(
        `A token named ${quote(name)} exists.`,
        "Revoke it first. A new token of the same name keeps its jobs.",
      );
    }
    const token = `gpubroker_${randomToken(40)}`;
    const limits = { user_name: user ?? null, project: project ?? null, expires_at: expiresAt ?? null };
    await insert(tx, "tokens", [{ hash: sha256(token), name, scope, created_at: Date.now(), ...limits }]);
    return token;
  }, { durable: true });
}

/** False if no token of that name was left to revoke. */
export async function revokeToken(db: Db, name: string): Promise<boolean> {
  const sql = "UPDATE tokens SET revoked_at = ? WHERE name = ? AND revoked_at IS NULL RETURNING name";
  return (await db.transaction((tx) => tx.query(sql, [Date.now(), name]), { durable: true })).length > 0;
}

/** Finds it whether or not it is still valid. */
export async function findToken(db: Queries, token: string): Promise<StoredToken | undefined> {
  return (await db.query<StoredToken>("SELECT * FROM tokens WHERE hash = ?", [sha256(token)]))[0];
}

export async function noteUse(db: Queries, { hash, last_used_at }: StoredToken): Promise<void> {
  if (Date.now() - (last_used_at ?? 0) < LAST_USE_STEP_MS) return;
  await db.query("UPDATE tokens SET last_used_at = ? WHERE hash = ?", [Date.now(), hash]);
}

export async function listTokens(db: Queries): Promise<TokenInfo[]> {
  const timeOf = (epochMs: number | null): string | null => epochMs === null ? null : isoTime(epochMs);
  return (await db.query<StoredToken>("SELECT * FROM tokens ORDER BY created_at")).map((token) => ({
    name: token.name,
    scope: token.scope,
    user: token.user_name,
    project: token.project,
    state: stateOf(token),
    created_at: isoTime(token.created_at),
    expires_at: timeOf(token.expires_at),
    last_used_at: timeOf(token.last_used_at),
    revoked_at: timeOf(token.revoked_at),
  }));
}
