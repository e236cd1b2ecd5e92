/** Who asks. */
export interface Caller {
  /** What the audit log and the rate limit go by, such as "token:laptop". */
  name: string;
  /** The owner of all that the caller starts. A token without a user is its own owner. */
  user: string;
  /** Its token was made for a user, and so reads no other owner's logs, files or code. */
  isNamedUser?: boolean;
  /** "ui" is the person who started `gpubroker ui`. With a stored token, the dashboard is "http". */
  via: "cli" | "stdio" | "http" | "ui";
  scope: Scope;
  /** Aborts when the caller's token is revoked or expires. Its reason is the error to give. */
  tokenEnded?: AbortSignal;
}

/** Each includes those before it. */
export const SCOPES = ["read", "run", "rent"] as const;
export type Scope = typeof SCOPES[number];

/** The owner of all that is started on the broker's own machine. */
export const LOCAL_USER = "local";
/** The owner of all that is started over HTTP without a token. */
export const ANONYMOUS = "anonymous";

export function localCaller(via: "cli" | "stdio" | "ui", scope: Scope = "rent"): Caller {
  return { name: LOCAL_USER, user: LOCAL_USER, via, scope };
}
