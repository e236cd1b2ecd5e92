import { run } from "../tests/rig/util.ts";
import type { World } from "../tests/rig/world.ts";

/** Opens a ControlMaster to the host, and returns the options that use it. The baselines run over these. */
export async function multiplexed(world: World, host: string): Promise<string[]> {
  const options = ["-F", world.env.GPU_BROKER_SSH_CONFIG, "-o", `ControlPath=${world.dir}/plain-%n`];
  await run(["ssh", ...options, "-o", "ControlMaster=yes", "-o", "ControlPersist=600", host, "true"], {
    env: world.env,
    clearEnv: true,
  });
  return options;
}
