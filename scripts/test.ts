/** Runs the tests, and then says which were skipped. Its arguments go to `deno test`, and it exits with that status. */
import { statOf } from "../src/base/paths.ts";
import { readSkipped, SKIPPED_FILE_VARIABLE } from "../tests/rig/skipped.ts";
import { testSummary } from "./test_summary.ts";

/** The first folders' tests mostly wait, so one that only computes goes beside them. */
const ALL = ["tests/projects/libraries_test.ts", "tests/"];

const namesTests = Deno.args.some((word) => word.includes("/") && statOf(word));
const notes = Deno.makeTempFileSync({ prefix: "gpubroker-skipped-" });
const tests = new Deno.Command(Deno.execPath(), {
  args: ["test", "-A", "--no-check", "--parallel", ...(namesTests ? [] : ALL), ...Deno.args],
  env: { [SKIPPED_FILE_VARIABLE]: notes },
}).spawn();

let isInterrupted = false;
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
  Deno.addSignalListener(signal, () => {
    isInterrupted = true;
    tests.kill(signal);
  });
}

const { code } = await tests.status;
// After an interruption, the list would lack the files that were not reached.
if (!isInterrupted) console.log(testSummary(readSkipped(notes)));
if (code !== 0) console.log("\nThe tests did not pass. Their result is above.");
Deno.removeSync(notes);
Deno.exit(code);
