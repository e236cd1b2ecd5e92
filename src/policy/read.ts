import { sha256 } from "../base/hash.ts";
import { statOf } from "../base/paths.ts";
import { BrokerError, messageOf } from "../errors/error.ts";

const MAX_POLICY_BYTES = 1024 * 1024;

export interface PolicyBytes {
  path: string;
  bytes: Uint8Array;
  hash: string;
}

export function noPolicy(where: string): BrokerError {
  const hint = Deno.env.get("GPU_BROKER_TOKEN")
    ? "To work through a lab's broker, run `gpubroker init --server URL` here. For a policy of its own, run `gpubroker init`."
    : "Run `gpubroker init` in the project, or name the file with --config.";
  return new BrokerError("POLICY_INVALID", `There is no policy ${where}.`, { hint });
}

/** One read serves for both the hash and the text, so that what is approved is what was shown. */
export function readPolicyBytes(path: string): PolicyBytes {
  const invalid = (cause: string, hint: string): BrokerError =>
    new BrokerError("POLICY_INVALID", `${path} ${cause}`, { hint });
  const info = statOf(path, { follow: false });
  if (!info) throw noPolicy(`at ${path}`);
  if (!info.isFile) throw invalid("is a link or a folder, not a regular file.", "Put the file itself in the project.");
  if (info.size > MAX_POLICY_BYTES) {
    throw new BrokerError("LIMIT_EXCEEDED", `${path} is larger than 1 MiB, the limit for a policy.`, {
      hint: "Shorten the file.",
    });
  }
  try {
    const bytes = Deno.readFileSync(path);
    return { path, bytes, hash: sha256(bytes) };
  } catch (error) {
    throw invalid(`cannot be read: ${messageOf(error)}`, "Check the file's permissions.");
  }
}

/** Accepts what editors write: UTF-8 or UTF-16, with or without a byte-order mark, and any line ending. */
export function decodePolicy({ path, bytes }: PolicyBytes): string {
  const isLittle = (bytes[0] === 0xff && bytes[1] === 0xfe) || (bytes[0] > 0 && bytes[1] === 0);
  const isBig = bytes[0] === 0xfe && bytes[1] === 0xff;
  const lines = new TextDecoder(isLittle ? "utf-16le" : isBig ? "utf-16be" : "utf-8").decode(bytes)
    // deno-lint-ignore no-control-regex
    .replace(/\x1a$/, "").split(/\r*\n|\r/);
  const garbled = lines.findIndex((line) => /^[^#]*\ufffd/.test(line));
  if (garbled >= 0) {
    throw new BrokerError("POLICY_INVALID", `${path}:${garbled + 1}: this line is not valid UTF-8.`, {
      hint: "Save the file as UTF-8.",
    });
  }
  return lines.join("\n");
}
