import { dirname } from "node:path";
import { statOf } from "../base/paths.ts";
import { runProgram } from "../base/program.ts";
import { BrokerError } from "../errors/error.ts";

async function keygen(args: string[]): Promise<string> {
  const result = await runProgram("ssh-keygen", args);
  if (result?.code === 0) return result.stdout.trim();
  throw new BrokerError(
    "HOST_ERROR",
    result ? `ssh-keygen failed: ${result.stderr.trim()}` : "ssh-keygen is not installed.",
    {
      hint: result
        ? "The key must be a private key without a passphrase, readable only by you."
        : "Install the OpenSSH client.",
    },
  );
}

/** Makes an Ed25519 key unless one is there, and returns its public half. */
export async function ensureKey(path: string): Promise<string> {
  if (!statOf(path)) {
    Deno.mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
    await keygen(["-q", "-t", "ed25519", "-N", "", "-C", "gpubroker", "-f", path]);
  }
  return `${(await keygen(["-y", "-P", "", "-f", path])).split(" ").slice(0, 2).join(" ")} gpubroker`;
}

export async function keyFingerprint(path: string): Promise<string> {
  return (await keygen(["-l", "-f", path])).split(" ")[1];
}

/** Shell code that authorizes a key, unless it already is. A public key holds no character that sh acts on. */
export function authorizeKeyScript(publicKey: string): string {
  return `umask 077; mkdir -p ~/.ssh && { grep -qsF '${publicKey.split(" ")[1]}' ~/.ssh/authorized_keys || ` +
    `printf '\\n%s\\n' '${publicKey}' >> ~/.ssh/authorized_keys; }`;
}
