/** What `deno task test` prints last: all that it did not run, and how to run that. */
import { plural } from "../src/base/text.ts";
import type { Skipped } from "../tests/rig/skipped.ts";

const OTHER_SUITES = [
  ["test:gpu", "needs a free NVIDIA GPU, and PyTorch in GPU_MCP_PYTHON"],
  ["test:clients", "installs and runs Codex, Claude Code, Gemini CLI and opencode; needs root, tmux and iproute2"],
  ["test:cloud", "rents from Vast.ai or RunPod with your key, for under a dollar"],
  ["test:release", "builds the executable, and tries it and both npm installs"],
  ["test:manual", "runs the examples of the whole manual, and not only those of its main pages"],
  ["chaos", "the fault campaign; needs root"],
  ["chaos:rentals", "the fault campaign for rentals; needs root"],
];

function remedyFor(need: string): string {
  if (need === "root") return "For those that need root, run the tests as root, in a container or a virtual machine.";
  if (need.startsWith("commit ")) return "For the missing commit, use a git clone, and run: git fetch --unshallow";
  return "For the missing programs, run this as root, on Debian with micromamba: .ci/install .tools";
}

function skippedLines(skipped: Skipped[]): string[] {
  if (skipped.length === 0) return ["No test was skipped."];
  const lines = [`Skipped ${plural(skipped.length, "test")}, because this machine lacks what is in brackets:`];
  const byFile = Map.groupBy(skipped.toSorted((a, b) => a.file.localeCompare(b.file)), ({ file }) => file);
  for (const [file, tests] of byFile) {
    lines.push(`  ${file}`, ...tests.map(({ name, missing }) => `    ${name} [${missing.join(", ")}]`));
  }
  const remedies = new Set(skipped.flatMap(({ missing }) => missing).map(remedyFor));
  return [...lines, "", ...remedies, "Then run `deno task test` again, or `deno task test FILE` for one file."];
}

export function testSummary(skipped: Skipped[]): string {
  const suites = OTHER_SUITES.map(([task, what]) => `  deno task ${task.padEnd(14)} ${what}`);
  return [...skippedLines(skipped), "", "`deno task test` never runs these suites:", ...suites].join("\n");
}
