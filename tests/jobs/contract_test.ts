import { contract } from "../rig/contract.ts";
import { PROGRAMS, test } from "../rig/needs.ts";
import { World } from "../rig/world.ts";

test("contract: this machine", [], async (t) => {
  await using world = await World.local({ allow_subprocesses: true }, { projectName: "my prøject $(x)" });
  await contract(t, world, "localhost");
});

test("contract: an SSH host that shares the project", ["sshd"], async (t) => {
  await using world = new World();
  await world.addHost("gpu1");
  await world.approve({ nodes: ["gpu1"], allow_subprocesses: true });
  await contract(t, world, "gpu1");
});

test(
  "contract: a host that cannot see the project, and has only Python 3.9",
  ["sshd", "root", "python39"],
  async (t) => {
    await using world = new World();
    const host = await world.addHost("gpu1", { project: "hidden", setup: "mount --bind /dev/null /usr/bin/python3" });
    Deno.symlinkSync(PROGRAMS.python39, `${host.bin}/python3`);
    await world.approve({ nodes: ["gpu1"], allow_subprocesses: true });
    await contract(t, world, "gpu1");
  },
);

test("contract: a host with another clone at the same path", ["sshd", "root"], async (t) => {
  await using world = new World();
  world.write("jobs/late.py", "WORD = 'from the other clone'");
  await world.approve({ nodes: ["gpu1"], allow_subprocesses: true });
  await world.addHost("gpu1", { project: "clone" });
  await contract(t, world, "gpu1");
});
