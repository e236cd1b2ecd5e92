/** A tiny project with the scripts that the manual's examples name. */
import { join } from "node:path";
import { sha256 } from "../../src/base/hash.ts";
import { recordApproval } from "../../src/policy/approvals.ts";
import { openStore } from "../../src/store/open.ts";
import { put } from "../rig/util.ts";

const POLICY = `schema_version = 1
nodes = ["localhost"]
script_roots = ["."]
write_roots = ["results"]
output_roots = ["logs"]
max_gpus = 2
`;

/** Long jobs and the runs of a random search wait until the test ends them, so that a large sweep costs no time. */
const TRAIN = `import signal, sys
given = dict(zip(sys.argv[1:], sys.argv[2:]))
if "--steps" in given or "--opt" in given:
    signal.pause()
for step in 1, 2, 3:
    print(f"step {step}: loss {1 / (1 + 50 * step * float(given.get('--lr', 0.01))):.4f}")
open("model.pt", "w").close()
`;

const PROJECT = {
  "train.py": TRAIN,
  "debug.py": "",
  "probe.py": "",
  "prepare.py": `open("train.bin", "w").close()\n`,
  "evaluate.py": `open("model.pt")\n`,
  "train.log": "RuntimeError: CUDA error: invalid device ordinal\n",
};

/** Like the real one, it trains only on what its prepare.py has written. */
const NANOGPT = {
  "data/shakespeare_char/prepare.py": `import os\nopen(os.path.join(os.path.dirname(__file__), "train.bin"), "w")\n`,
  "config/train_shakespeare_char.py": "",
  "train.py": `open("data/shakespeare_char/train.bin")
print("step 0: train loss 4.2, val loss 4.3")
print("step 500: train loss 2.2, val loss 2.3")
`,
};

export interface Start {
  files?: Record<string, string>;
  /** The page writes the policy itself. */
  isNew?: boolean;
  /** Shell commands that bring about what the page takes for granted. */
  before?: string;
  projectName?: string;
}

/** Other pages start in the project, with an approved policy. */
export const STARTS: Record<string, Start> = {
  "README.md": { isNew: true },
  "docs/first-project.md": { files: NANOGPT, isNew: true, projectName: "nanoGPT", before: "cd .." },
  "docs/metrics.md": {
    files: { "train.py": `print("step 1: train loss 0.9, val loss 1.1")\nprint("step 2: loss 0.5")\n` },
  },
  "docs/report.md": {
    before: "gpubroker run --name baseline train.py && gpubroker run --name more-data train.py -- --lr 0.03",
  },
  "docs/troubleshooting.md": {
    files: {
      // The name is computed, so that `doctor` finds nothing missing. The error is the same with einops installed.
      "attention.py": `import sys\nsys.path.clear()\n__import__("ein" + "ops")\n`,
      "unpack.py": `import subprocess\nsubprocess.run(["true"])\n`,
    },
  },
};

/** Writes the project below `folder`, with a state folder of its own. */
export async function standIn(folder: string, start: Start): Promise<{ project: string; state: string }> {
  const [project, state] = [join(folder, start.projectName ?? "project"), join(folder, "state")];
  for (const [path, text] of Object.entries({ ...PROJECT, ...start.files })) put(join(project, path), text);
  if (start.isNew) return { project, state };

  // Approved in this process, which saves starting gpubroker once more for each page.
  const path = put(join(project, "gpubroker.toml"), POLICY);
  Deno.mkdirSync(state, { mode: 0o700 });
  const db = await openStore(state, "");
  await recordApproval(db, { path, project: path, text: POLICY, hash: sha256(POLICY) }, "local", "--yes");
  await db.close();
  return { project, state };
}
