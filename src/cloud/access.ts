import { join } from "node:path";
import { isoTime, randomToken } from "../base/ids.ts";
import { readTextIfExists, removeIfExists, writeAtomic } from "../base/paths.ts";
import { BrokerError } from "../errors/error.ts";
import { ensureKey } from "../nodes/keys.ts";
import type { Access, SshLogin, Target } from "../nodes/target.ts";
import type { Queries } from "../store/db.ts";
import { isLive, lookUpRental, nodeIdOf, type Rental } from "./rental.ts";

interface Keys {
  private: string;
  public: string;
}

/** One key for all of a store's rentals. It is kept in the store, so that every replica can log in. */
export async function rentalKeys(db: Queries, stateFolder: string): Promise<Keys> {
  const [row] = await db.query<{ value: string }>("SELECT value FROM settings WHERE name = 'rental_key'");
  if (row) return JSON.parse(row.value);
  const folder = join(stateFolder, "rentals", randomToken(8));
  const publicKey = await ensureKey(join(folder, "key"));
  const keys: Keys = { public: publicKey, private: Deno.readTextFileSync(join(folder, "key")) };
  removeIfExists(folder);
  await db.query("INSERT INTO settings (name, value) VALUES ('rental_key', ?) ON CONFLICT DO NOTHING", [
    JSON.stringify(keys),
  ]);
  return await rentalKeys(db, stateFolder);
}

/** Why a rental cannot take work, and what to do about it. */
export function whyNotReady(rental: Rental): BrokerError | null {
  const id = nodeIdOf(rental);
  if (rental.state === "ready") return null;
  if (rental.state === "starting") {
    return new BrokerError("NODE_UNREACHABLE", `${id} is starting: ${rental.progress}.`, {
      hint: "Wait for it with wait_for_jobs, or `gpubroker wait`.",
      retryAfterSeconds: 15,
    });
  }
  if (rental.state !== "stopped") {
    return new BrokerError("NODE_UNREACHABLE", `${id} is ${rental.state}.`, { hint: "Use another node." });
  }
  const until = rental.isAdopted
    ? ""
    : ` Its disk is kept, and billed, until ${isoTime(rental.stoppedAt! + rental.keepStoppedMs)}.`;
  return new BrokerError("NODE_UNREACHABLE", `${id} has stopped.${until}`, {
    hint: rental.isAdopted
      ? "Start it in the provider's console."
      : `Run \`gpubroker fetch ${id}\` to restart it briefly and bring its outputs home.`,
  });
}

/** The address is left open: it changes when an instance restarts, so `rentalLogin` looks it up for each connection. */
export function rentalTarget(rental: Rental, { sshConfig }: Access): Target {
  const id = nodeIdOf(rental);
  return {
    id,
    kind: "rental",
    address: { ssh: { destination: id, sshConfig }, stateDir: null, folder: "rental" },
    python: rental.python ?? undefined,
    shared: false,
    notReady: whyNotReady(rental)?.body,
  };
}

/** Until a login has worked, the key that answers may be that of another instance on a reused port, so each process has its own. */
export function knownHostsFile(stateFolder: string, { label, hostKey }: Rental): string {
  return join(stateFolder, "rentals", hostKey ? `${label}.known_hosts` : `${label}.${Deno.pid}.unpinned`);
}

function keepFile(path: string, text: string): string {
  if (readTextIfExists(path) !== text) writeAtomic(path, text, 0o600);
  return path;
}

export async function rentalLogin(db: Queries, stateFolder: string, { id, address }: Target): Promise<SshLogin> {
  const rental = (await lookUpRental(db, id))!;
  if (!rental.address || !isLive(rental) || (rental.state === "stopped" && !rental.recoverBy)) {
    throw whyNotReady(rental);
  }
  const knownHosts = keepFile(knownHostsFile(stateFolder, rental), rental.hostKey ?? "");
  return {
    destination: rental.address.host,
    user: "root",
    sshConfig: address.ssh?.sshConfig,
    sshKey: keepFile(join(stateFolder, "rentals", "key"), (await rentalKeys(db, stateFolder)).private),
    sshKeyOnly: true,
    options: {
      Port: String(rental.address.port),
      HostKeyAlias: `vast-${rental.instanceId}`,
      UserKnownHostsFile: `"${knownHosts.replaceAll("%", "%%")}"`,
      GlobalKnownHostsFile: "/dev/null",
      StrictHostKeyChecking: rental.hostKey ? "yes" : "accept-new",
      CheckHostIP: "no",
      UpdateHostKeys: "no",
    },
  };
}
