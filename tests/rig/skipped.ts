/** Test files run in separate workers, so each notes what it skips in a file, which `deno task test` reads at the end. */
import { relative } from "node:path";
import { fileURLToPath } from "node:url";
import { read, REPO } from "./util.ts";

export const SKIPPED_FILE_VARIABLE = "GPU_BROKER_TEST_SKIPPED";

export interface Skipped {
  file: string;
  name: string;
  missing: string[];
}

/** Registers a test that does not run here. */
export function skip(name: string, missing: string[]): void {
  Deno.test.ignore(`${name} (skipped: needs ${missing.join(", ")})`, () => {});
  const notes = Deno.env.get(SKIPPED_FILE_VARIABLE);
  if (!notes) return;
  const skipped: Skipped = { file: relative(REPO, fileURLToPath(Deno.mainModule)), name, missing };
  Deno.writeTextFileSync(notes, `${JSON.stringify(skipped)}\n`, { append: true });
}

export function readSkipped(notes: string): Skipped[] {
  return read(notes).split("\n").filter(Boolean).map((line) => JSON.parse(line));
}
