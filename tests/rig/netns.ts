import { PROGRAMS } from "./needs.ts";
import { run } from "./util.ts";
import type { World } from "./world.ts";

/** A network namespace with nothing but its own loopback. Returns the command that enters it. */
export async function isolatedNetwork(world: World, suffix = "a"): Promise<string[]> {
  const name = `gb-${world.id}-${suffix}`;
  await run([PROGRAMS.ip, "netns", "add", name]);
  world.cleanups.push(() => run([PROGRAMS.ip, "netns", "del", name]));
  await run([PROGRAMS.ip, "-n", name, "link", "set", "lo", "up"]);
  // Some programs resolve no address at all while 127.0.0.1 is the only one.
  await run([PROGRAMS.ip, "-n", name, "addr", "add", "127.0.0.2/8", "dev", "lo"]);
  return ["nsenter", `--net=/run/netns/${name}`];
}

/** Two namespaces joined by a cable, at 192.0.2.1 and 192.0.2.2. */
export async function joinedNetworks(world: World): Promise<[near: string[], far: string[]]> {
  const ends = [await isolatedNetwork(world, "a"), await isolatedNetwork(world, "b")] as [string[], string[]];
  await run([
    ...ends[0],
    PROGRAMS.ip,
    "link",
    "add",
    "cable",
    "type",
    "veth",
    "peer",
    "name",
    "cable",
    "netns",
    `gb-${world.id}-b`,
  ]);
  for (const [index, enter] of ends.entries()) {
    await run([...enter, PROGRAMS.ip, "addr", "add", `192.0.2.${index + 1}/24`, "dev", "cable"]);
    await run([...enter, PROGRAMS.ip, "link", "set", "cable", "up"]);
  }
  return ends;
}
