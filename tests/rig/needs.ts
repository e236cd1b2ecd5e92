import { join } from "node:path";
import { skip } from "./skipped.ts";
import { exists, list, REPO } from "./util.ts";

/** `.ci/run` installs its conda environments and npm programs here. */
export const TOOLS = Deno.env.get("GPU_BROKER_TEST_TOOLS") ?? join(REPO, ".tools");

export const PROGRAMS = {
  sshd: "/usr/sbin/sshd",
  tcsh: "/usr/bin/tcsh",
  fish: "/usr/bin/fish",
  curl: "/usr/bin/curl",
  tmux: "/usr/bin/tmux",
  ip: "/usr/bin/ip",
  slurm: "/usr/sbin/slurmctld",
  slurmdbd: "/usr/sbin/slurmdbd",
  mariadb: "/usr/sbin/mariadbd",
  lmod: "/etc/profile.d/lmod.sh",
  postgres: `/usr/lib/postgresql/${list("/usr/lib/postgresql").at(-1)}/bin/initdb`,
  nginx: "/usr/sbin/nginx",
  bindfs: "/usr/bin/bindfs",
  python36: join(TOOLS, "python36/bin/python"),
  python39: join(TOOLS, "python39/bin/python"),
  torch: join(TOOLS, "torch/bin/python"),
  uv: join(TOOLS, "installers/bin/uv"),
  micromamba: join(TOOLS, "installers/bin/micromamba"),
  pipWheel: `/usr/share/python-wheels/${list("/usr/share/python-wheels").find((name) => name.startsWith("pip-"))}`,
  chromium: "/usr/bin/chromium",
  ntfy: join(TOOLS, "ntfy/bin/ntfy"),
  gcc: "/usr/bin/gcc",
  llama: join(TOOLS, "llama/bin/llama-server"),
  openaiPython: join(TOOLS, "openai/bin/python"),
  openaiNode: join(TOOLS, "npm/node_modules/openai/index.js"),
  conformance: join(TOOLS, "npm/node_modules/@modelcontextprotocol/conformance/dist/index.js"),
  codex: join(TOOLS, "npm/node_modules/.bin/codex"),
  inspector: join(TOOLS, "npm/node_modules/.bin/mcp-inspector"),
  // `deno task test:clients` installs these.
  claude: join(TOOLS, "clients/node_modules/.bin/claude"),
  gemini: join(TOOLS, "clients/node_modules/.bin/gemini"),
  opencode: join(TOOLS, "clients/node_modules/.bin/opencode"),
  codexWithoutQueue: join(TOOLS, "clients/node_modules/codex-without-queue/bin/codex.js"),
  codexWithQueue: join(TOOLS, "clients/node_modules/codex-with-queue/bin/codex.js"),
};

export type Need = keyof typeof PROGRAMS | "root";

/** A test that is skipped, with the reason, on a machine that lacks what it needs. In CI nothing is skipped. */
export function test(name: string, needs: Need[], fn: (t: Deno.TestContext) => void | Promise<void>): void {
  const missing = needs.filter((need) => need === "root" ? Deno.uid() !== 0 : !exists(PROGRAMS[need]));
  if (missing.length > 0 && !Deno.env.get("CI")) return skip(name, missing);
  Deno.test({
    name,
    sanitizeOps: false,
    sanitizeResources: false,
    fn: (t) => {
      if (missing.length) throw new Error(`CI must provide: ${missing.join(", ")}`);
      return fn(t);
    },
  });
}
