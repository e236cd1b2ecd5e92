import { BrokerError, type ErrorBody } from "../errors/error.ts";

/**
 * How a gpubroker calls another: `POST /api/TOOL`, with one line of JSON, after which the bytes of a `payload` may follow.
 * The answer is lines of JSON, the last of which has the result or the error. A result's `body` follows that line.
 */

export const API_PATH = "/api/";
/** On the request and on the answer. Both ends must be the same version. */
export const VERSION_HEADER = "Gpubroker-Version";
/** The server sends an empty line this often while it has nothing else to say. */
export const SIGN_OF_LIFE_MS = 10_000;

export interface ApiRequest {
  input?: unknown;
  upload_id?: string;
  is_repeated?: boolean;
}

export type ApiLine = { progress: string } | { result: object; has_body?: true } | { error: ErrorBody };

export function versionMismatch(server: string, client: string): BrokerError {
  return new BrokerError("VERSION_MISMATCH", `The server runs gpubroker ${server}, and the client is ${client}.`, {
    hint:
      `Install gpubroker ${server} on the client's machine, or have the server upgraded. Running jobs are untouched.`,
  });
}

export function onlyOnServer(server: string): BrokerError {
  return new BrokerError("POLICY_DENIED", `This works only on the broker's own machine, and not through ${server}.`, {
    hint:
      "Its administrator can do it there. For a broker on this machine, run the command with GPU_BROKER_SERVER set to nothing.",
  });
}
