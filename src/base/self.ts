import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

export const VERSION = "0.2.0";

/** The command line that starts this program again, however it was installed. */
export function selfCommand(): string[] {
  if (Deno.build.standalone) return [Deno.execPath()];
  // The single-file build and the npm package start Deno from a launcher, which names itself here.
  const launcher = Deno.env.get("GPU_BROKER_LAUNCHER");
  if (launcher) return [launcher];
  const main = fileURLToPath(Deno.mainModule);
  return [Deno.execPath(), "run", "-A", "--quiet", "--config", join(dirname(main), "deno.json"), main];
}
