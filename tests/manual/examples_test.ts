/** The manual's links and examples, read from the pages themselves. CONTRIBUTING.md says how to mark a block. */
import assert from "node:assert/strict";
import { dirname, join } from "node:path";
import { messageOf } from "../../src/errors/error.ts";
import { TOOLS } from "../../src/tools/all.ts";
import { validate } from "../../src/tools/call.ts";
import { test } from "../rig/needs.ts";
import { exists, REPO } from "../rig/util.ts";
import { World } from "../rig/world.ts";
import { anchorsOf, type Block, blocksIn, linksOf, PAGES, stepsOf } from "./pages.ts";
import { gpubrokerCallsIn, policyWarningsOf, usageErrorOf } from "./parse_only.ts";
import { runPage } from "./run_page.ts";
import { STARTS } from "./stand_in.ts";

/** Pages whose blocks carry no marks. Their links and command lines are checked all the same. */
const NEVER_RUN: Record<string, string> = {
  "docs/commands.md": "it is generated, and its examples name jobs, hosts and offers that do not exist",
  "docs/benchmarks.md": "the benchmarks take hours",
  "docs/architecture.md": "its block is a drawing",
};
/** Each launch costs about a second of CPU, so only `deno task test:manual` runs these pages. They are always parsed. */
const LEFT_OUT_FOR_TIME = Deno.env.get("GPU_BROKER_TEST_WHOLE_MANUAL") ? [] : [
  "README.md",
  "docs/clients.md",
  "docs/files.md",
  "docs/from-gpu-mcp.md",
  "docs/metrics.md",
  "docs/queue.md",
  "docs/restarts.md",
  "docs/sharing.md",
  "docs/troubleshooting.md",
  "docs/uninstalling.md",
];
const LANGUAGES = ["sh", "console", "toml", "mcp", "text", "python"];

/** Runs `check` on every block, so that one run names all the faults. */
function faultsIn(blocks: Block[], check: (text: string) => void): string[] {
  assert.ok(blocks.length > 0, "no such block was found");
  return blocks.flatMap(({ where, text }) => {
    try {
      check(text);
      return [];
    } catch (error) {
      return [`${where}: ${messageOf(error)}`];
    }
  });
}

test("every link in the manual leads to a file and a heading", [], () => {
  const broken = PAGES.flatMap((page) =>
    linksOf(page).filter((link) => {
      const [file, anchor] = link.split("#");
      const path = file ? join(dirname(page.path), file) : page.path;
      if (!anchor) return !exists(join(REPO, path));
      return !PAGES.some((other) => other.path === path && anchorsOf(other).includes(anchor));
    }).map((link) => `${page.path}: ${link}`)
  );
  assert.deepEqual(broken, []);
});

test("the manual's index lists every page", [], () => {
  const index = PAGES.find(({ path }) => path === "docs/README.md")!;
  const listed = ["README.md", index.path, ...linksOf(index).map((link) => join("docs", link))];
  assert.deepEqual(PAGES.map(({ path }) => path).filter((path) => !listed.includes(path)), []);
});

test("every block in the manual says what it is, so that none escapes its check", [], () => {
  const blocks = PAGES.filter(({ path }) => !NEVER_RUN[path]).flatMap(({ blocks }) => blocks);
  const isUnchecked = ({ language, text }: Block) =>
    !LANGUAGES.includes(language) || (language === "text" && /^(\$ |gpubroker )/m.test(text));
  assert.deepEqual(blocks.filter(isUnchecked).map(({ where }) => where), []);
});

test("every policy in the manual is valid", [], () => {
  assert.throws(() => policyWarningsOf("max_gpu = 1"), /not a known key/);
  assert.deepEqual(faultsIn(blocksIn("toml"), (text) => assert.deepEqual(policyWarningsOf(text), [])), []);
});

test("every tool call in the manual has valid parameters", [], () => {
  const faults = faultsIn(blocksIn("mcp"), (text) => {
    for (const call of text.trim().split(/\n(?=\w)/)) {
      const [, name, input] = /^(\w+) (.*)/s.exec(call)!;
      validate(TOOLS.find((tool) => tool.name === name) ?? assert.fail(`there is no ${name}`), JSON.parse(input));
    }
  });
  assert.deepEqual(faults, []);
});

test("every command line in the manual is accepted by the parser", [], async (t) => {
  await t.step("which refuses a wrong command, flag or value", async () => {
    for (const line of ["submit a.py", "run --gpus 2 a.py", "run --priority top a.py", "token create a --expires x"]) {
      assert.ok(await usageErrorOf(line.split(" ")), line);
    }
  });

  await t.step("in blocks, unless the page shows that it is refused", async () => {
    const steps = blocksIn("sh", "console").flatMap(stepsOf);
    const calls = steps.flatMap((step) => gpubrokerCallsIn(step.command).map((args) => ({ ...step, args })));
    assert.ok(calls.length > 100, `only ${calls.length} were found`);
    for (const { block, args, shown } of calls) {
      const expected = shown.find((line) => line.startsWith("error: "));
      assert.equal((await usageErrorOf(args))?.message, expected, `${block.where}: gpubroker ${args.join(" ")}`);
    }
  });

  await t.step("in sentences, where a value may be left out, or be a placeholder such as NAME", async () => {
    const isLeftOut = /^commander\.(missingArgument|optionMissingArgument|help)$/;
    for (const { path, prose } of PAGES.filter(({ path }) => path !== "docs/commands.md")) {
      // gpubroker starts the relay by itself, and the parser does not know it.
      const spans = [...prose.matchAll(/`(gpubroker (?!relay)[a-z][^`]*)`/g)].map(([, span]) => span);
      for (const args of spans.flatMap((span) => gpubrokerCallsIn(span.replace(/\s+/g, " ")))) {
        const error = await usageErrorOf(args);
        if (!error || isLeftOut.test(error.code)) continue;
        assert.match(error.message, /argument '[A-Z]+' is invalid/, `${path}: ${args.join(" ")}: ${error.message}`);
      }
    }
  });
});

test("the manual's commands work as written", [], async (t) => {
  // Enough GPUs for the jobs that earlier pages have left running.
  await using world = new World({ gpus: 16 });
  for (const { path, blocks } of PAGES) {
    if (NEVER_RUN[path] || LEFT_OUT_FOR_TIME.includes(path)) continue;
    const runnable = blocks.filter(({ language, mark }) => ["sh", "console"].includes(language) && mark !== "not run");
    if (runnable.length) await t.step(path, () => runPage(world, runnable.flatMap(stepsOf), STARTS[path]));
  }
});
