/** Types a page's commands into one shell, as a reader would, and checks what each of them answers. */
import assert from "node:assert/strict";
import { join } from "node:path";
import { put, read, run } from "../rig/util.ts";
import type { World } from "../rig/world.ts";
import type { Step } from "./pages.ts";
import { standIn, type Start } from "./stand_in.ts";

/** An error's code at the start of a line, or a complaint about the usage. */
const ERROR = /^([A-Z]+_[A-Z_]+ |error: | {2}> )/;

/** Leaves out what differs from run to run: ids, times, numbers, small curves and the width of columns. */
function general(text: string): string {
  return text
    .replace(/\b(job|sweep)-\d{8}T\d{6}Z-\w+/g, "$1")
    .replace(/\b\d+[hms]( \d+[ms])?\b/g, "0s")
    .replace(/\d+(\.\d+)?/g, "0")
    .replace(/[▁-█]/g, "")
    .replace(/ +/g, " ")
    .trim();
}

function checkStep({ block, command, shown }: Step, status: string, output: string): void {
  const context = `${block.where}: \`${command}\` exited with ${status}, and printed:\n${output}`;
  // `diagnose` succeeds by naming an error.
  const isFailure = shown.some((line) => ERROR.test(line)) && !command.startsWith("gpubroker diagnose");
  assert.match(status, isFailure ? /^[12]$/ : /^0$/, context);
  if (block.mark === "output not compared") return;
  const printed = output.split("\n").map(general);
  for (const line of shown) {
    const pattern = new RegExp(`^${general(line).split("…").map(RegExp.escape).join(".*")}$`);
    assert.ok(printed.some((real) => pattern.test(real)), `${context}\nThe page shows: ${line}`);
  }
}

function installCommand(world: World): void {
  const program = world.command.map((word) => `'${word.replaceAll("'", `'\\''`)}'`).join(" ");
  // There is no terminal in which a reader would answer "yes".
  const wrapper = `#!/bin/sh\n[ "$1" = approve-policy ] && set -- "$@" --yes\nexec ${program} "$@"\n`;
  put(join(world.local.bin, "gpubroker"), wrapper, 0o755);
}

/** Pages share the world's machine, and each has a project and a store of its own. */
export async function runPage(world: World, steps: Step[], start: Start = {}): Promise<void> {
  installCommand(world);
  const folder = Deno.makeTempDirSync({ dir: world.dir });
  const { project, state } = await standIn(folder, start);
  const record = (index: number): string => join(folder, `step-${index}`);
  const script = [
    start.before ? `${start.before} || exit` : "",
    ...steps.map(({ command }, index) => `{ ${command}\n} >${record(index)} 2>&1; echo $? >${record(index)}.status`),
  ];
  const env = { ...world.env, GPU_BROKER_HOME: state };
  await run(["bash", "-c", script.join("\n")], { cwd: project, env, clearEnv: true });
  // What the page has left in the queue is not started.
  await world.killBrokers();

  steps.forEach((step, index) => checkStep(step, read(`${record(index)}.status`).trim(), read(record(index))));
  assert.doesNotMatch(read(join(state, "keeper.log")), /INTERNAL_ERROR/);
}
