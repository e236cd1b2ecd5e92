import { keyOf } from "../base/hash.ts";
import { quote } from "../base/text.ts";
import { invalidArgument } from "../errors/error.ts";
import { insert, type Queries } from "./db.ts";

/** Makes a call safe to repeat: the same key gives the same job, task or rental. */
export interface RequestKey {
  project: string;
  owner: string;
  tool: string;
  key: string;
  argumentsHash: string;
}

export function requestKey(
  scope: Pick<RequestKey, "project" | "owner" | "tool">,
  input: { request_key?: string; wait_sec?: number },
): RequestKey | null {
  // How long a caller waits is no part of what it asks for.
  const { request_key: key, wait_sec: _, ...asked } = input;
  return key === undefined ? null : { ...scope, key, argumentsHash: keyOf(asked) };
}

const MATCH = "project = ? AND owner = ? AND tool = ? AND request_key = ?";

/** The id of what the first call with this key made, if there was one. */
export async function earlierResult(db: Queries, key: RequestKey | null): Promise<string | null> {
  if (!key) return null;
  const [row] = await db.query<{ arguments_hash: string; result_id: string }>(
    `SELECT arguments_hash, result_id FROM request_keys WHERE ${MATCH}`,
    [key.project, key.owner, key.tool, key.key],
  );
  if (row && row.arguments_hash !== key.argumentsHash) {
    const message = `The request_key ${quote(key.key)} was already used with other arguments.`;
    throw invalidArgument(message, "Use a new request_key for a new request.");
  }
  return row?.result_id ?? null;
}

/** Binds the key to `id`, unless it is bound already. Returns the id that it is bound to. */
export async function bindKey(tx: Queries, key: RequestKey | null, id: string): Promise<string> {
  if (!key) return id;
  const { project, owner, tool } = key;
  const row = { project, owner, tool, request_key: key.key, arguments_hash: key.argumentsHash, result_id: id };
  await insert(tx, "request_keys", [{ ...row, created_at: Date.now() }], "ON CONFLICT DO NOTHING");
  return await earlierResult(tx, key) ?? id;
}

/** A refused call made nothing, so its key may be used again. */
export async function releaseKey(db: Queries, key: RequestKey | null): Promise<void> {
  if (key) await db.query(`DELETE FROM request_keys WHERE ${MATCH}`, [key.project, key.owner, key.tool, key.key]);
}
