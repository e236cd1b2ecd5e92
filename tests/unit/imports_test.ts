import assert from "node:assert/strict";
import { dirname, join, relative } from "node:path";
import { HELPER_SOURCES } from "../../src/onhost/sources.ts";
import { filesBelow, PYTHON, read, REPO, run } from "../rig/util.ts";

const LAYERS = [
  "cli",
  "http",
  "mcp clients ui",
  "remote",
  "tools",
  "broker",
  "notify",
  "overview",
  "sweeps inference cloud",
  "jobs",
  "workspace",
  "nodes",
  "policy identity",
  "store",
  "errors onhost",
  "base",
];
const ONLY_IN: [RegExp, RegExp][] = [
  [/^@modelcontextprotocol/, /^(mcp|http)\//],
  [/^(commander|@clack)/, /^cli\//],
  [/^smol-toml/, /^policy\/toml\.ts$/],
];
const SRC = join(REPO, "src");

function faultOf(file: string, specifier: string): string | null {
  if (!specifier.startsWith(".")) {
    return ONLY_IN.some(([name, place]) => name.test(specifier) && !place.test(file)) ? "out of place" : null;
  }
  const [from, to] = [file, join(dirname(file), specifier)].map((path) => path.split("/")[0]);
  const depth = (folder: string) => LAYERS.findIndex((layer) => layer.split(" ").includes(folder));
  return from === to || to === ".." || (depth(from) >= 0 && depth(to) > depth(from)) ? null : "not downward";
}

Deno.test("imports point down the layers, never up or sideways", () => {
  assert.equal(faultOf("nodes/a.ts", "../jobs/b.ts"), "not downward");
  assert.equal(faultOf("cloud/a.ts", "../inference/b.ts"), "not downward");
  assert.equal(faultOf("tools/a.ts", "@modelcontextprotocol/server"), "out of place");
  const imports = filesBelow(SRC).filter((path) => path.endsWith(".ts")).flatMap((path) =>
    [...read(path).matchAll(/(?:from |import\()"([^"]+)"/g)].map(([, specifier]) => [relative(SRC, path), specifier])
  );
  assert.ok(imports.length > 100);
  assert.deepEqual(imports.filter(([file, specifier]) => faultOf(file, specifier)), []);
});

/** The files left after dropping, again and again, each that imports none of the rest or is imported by none. */
function inCircles(imports: Map<string, string[]>): string[] {
  const left = new Map(imports);
  for (let before = -1; before !== left.size;) {
    before = left.size;
    const imported = new Set([...left.values()].flat());
    for (const [file, targets] of left) {
      if (!imported.has(file) || !targets.some((target) => left.has(target))) left.delete(file);
    }
  }
  return [...left.keys()];
}

Deno.test("no files import each other in a circle, even for types", () => {
  assert.deepEqual(inCircles(new Map([["a", ["b"]], ["b", ["c"]], ["c", ["b", "d"]], ["d", []]])), ["b", "c"]);
  const targetsOf = (path: string) =>
    [...read(path).matchAll(/from "(\.[^"]+)"/g)].map(([, specifier]) => join(dirname(path), specifier));
  const files = filesBelow(SRC).filter((path) => path.endsWith(".ts"));
  assert.deepEqual(inCircles(new Map(files.map((path) => [path, targetsOf(path)]))), []);
});

Deno.test("keepers and servers preload all that a broker imports on first use", () => {
  const lazyImportsOf = (file: string) =>
    [...read(join(SRC, file)).matchAll(/import\("([^"]+)"\)/g)]
      .map(([, specifier]) => specifier.startsWith(".") ? join(dirname(file), specifier) : specifier);
  // These folders' imports are done with once a process has started.
  const files = filesBelow(SRC).map((path) => relative(SRC, path)).filter((file) =>
    /^(?!cli|clients|store).*\.ts$/.test(file)
  );
  assert.deepEqual(new Set(lazyImportsOf("cli/preload.ts")), new Set(files.flatMap(lazyImportsOf)));
});

Deno.test("every file of the helper is embedded", () => {
  const files = filesBelow(join(SRC, "onhost")).map((path) => relative(join(SRC, "onhost"), path));
  const sentOtherwise = ["boot.py", "environment/imports.py", "rental_timer.py", "selftest.py"];
  assert.deepEqual(
    Object.keys(HELPER_SOURCES).sort(),
    files.filter((file) => /\.(py|sh)$/.test(file) && !sentOtherwise.includes(file)).sort(),
  );
});

Deno.test("attempts are queried only in jobs/store, and only nodes and the policy know of Slurm", () => {
  const having = (pattern: RegExp) =>
    filesBelow(SRC).filter((path) => path.endsWith(".ts") && pattern.test(read(path))).map((path) =>
      relative(SRC, path)
    );
  const foldersOf = (files: string[], depth: number) =>
    [...new Set(files.map((file) => file.split("/").slice(0, depth).join("/")))].sort();
  assert.deepEqual(foldersOf(having(/(FROM|UPDATE|JOIN) attempts|"attempts"|\/rows\.ts"/), 2), ["jobs/store"]);
  assert.deepEqual(foldersOf(having(/slurm/i), 1), ["nodes", "onhost", "policy"]);
});

Deno.test("the typed map of operations and the helper's table have the same names", async () => {
  const declared = [...read(join(SRC, "nodes/channel/operations.ts")).matchAll(/^ {2}(\w+)\(/gm)].map(([, name]) =>
    name
  );
  const listing = "from onhost import ops; print(*ops.QUICK, *ops.SLOW)";
  const served = (await run([PYTHON, "-B", "-c", listing], { cwd: SRC })).trim().split(" ");
  assert.deepEqual(declared.sort(), served.sort());
});
