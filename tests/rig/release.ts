import assert from "node:assert/strict";
import { join } from "node:path";
import { type Need, test } from "./needs.ts";
import { skip } from "./skipped.ts";
import { REPO, run } from "./util.ts";
import type { World } from "./world.ts";

const RELEASE = "8354d36";
const hasRelease = await run(["git", "cat-file", "-e", `${RELEASE}^{commit}`], { cwd: REPO }).then(
  () => true,
  () => false,
);

/** A source archive or a shallow clone lacks the release. As for any other need, CI fails where others skip. */
export function releaseTest(name: string, needs: Need[], fn: (t: Deno.TestContext) => Promise<void>): void {
  if (!hasRelease && !Deno.env.get("CI")) return skip(name, [`commit ${RELEASE} in the clone`]);
  test(name, needs, async (t) => {
    assert.ok(hasRelease, `CI must provide commit ${RELEASE}. In a shallow clone, run: git fetch --unshallow`);
    await fn(t);
  });
}

export async function releasedCommand(world: World): Promise<string[]> {
  const [archive, folder] = [join(world.dir, "release.tar"), join(world.dir, "release")];
  await run(["git", "archive", "--prefix=release/", "--output", archive, RELEASE], { cwd: REPO });
  await run(["tar", "-xf", archive, "-C", world.dir]);
  return [Deno.execPath(), "run", "-A", "--quiet", "--config", join(folder, "deno.json"), join(folder, "main.ts")];
}
