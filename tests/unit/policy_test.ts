import assert from "node:assert/strict";
import { join } from "node:path";
import { diffPolicies } from "../../src/policy/diff.ts";
import { parsePolicy } from "../../src/policy/parse.ts";
import { decodePolicy } from "../../src/policy/read.ts";
import { checkRoots } from "../../src/policy/roots.ts";
import { read, REPO } from "../rig/util.ts";

const ROOT = "/nonexistent/my project";
const BASE =
  `schema_version = 1\nnodes = ["me@gpu01"]\nscript_roots = ["jobs"]\nwrite_roots = ["my results"]\noutput_roots = ["logs"]\n`;

function load(content: string | Uint8Array, root = ROOT) {
  const file = {
    path: join(root, "gpubroker.toml"),
    hash: "",
    bytes: typeof content === "string" ? new TextEncoder().encode(content) : content,
  };
  const policy = parsePolicy({ ...file, text: decodePolicy(file) });
  checkRoots(policy, "/nonexistent/state/gpubroker");
  return policy;
}

const sameMeaning: [string, string | Uint8Array][] = [
  ["a byte-order mark", `\ufeff${BASE}`],
  ["CRLF", BASE.replaceAll("\n", "\r\n")],
  ["UTF-16", new Uint8Array(Buffer.from(`\ufeff${BASE}`, "utf16le"))],
  ["a Latin-1 comment", new Uint8Array(Buffer.from(`# caf\xe9\n${BASE}`, "latin1"))],
  ["trailing slashes and dots", BASE.replace('"jobs"', '"./jobs/"').replace('"logs"', '"logs//"')],
  ["absolute paths", BASE.replace("my results", `${ROOT}/my results/`)],
  ["a repo_root and a default spelled out", `${BASE}repo_root = "${ROOT}/"\nallow_network = false\n`],
];
for (const [name, content] of sameMeaning) {
  Deno.test(`a policy reads the same with ${name}`, () =>
    assert.deepEqual(diffPolicies(load(BASE), load(content)), []));
}

Deno.test("~ is the host's home, unless it leads into the project", () => {
  const root = join(Deno.env.get("HOME")!, "no-such-project");
  assert.deepEqual(
    load(BASE.replace('"my results"', '"~/no-such-project/out/", "~/scratch/"'), root).settings.write_roots,
    ["out", "~/scratch"],
  );
});

const broken: [string, string, RegExp][] = [
  ["a syntax error", `${BASE}max_gpus = = 2`, /gpubroker.toml:6: /],
  ["a misspelt key", `${BASE}\nmax_gpu = 2`, /:7: max_gpu is not a known key. Did you mean max_gpus\?/],
  ["a key below a table", `${BASE}[hosts."me@gpu01"]\nmax_gpus = 2`, /:7: .*belongs above the first \[table\]/],
  ["a string for a list", BASE.replace('["jobs"]', '"jobs"'), /:3: script_roots must be a list/],
  ["a missing key", BASE.replace(/output_roots.*/, ""), /output_roots is missing/],
  ["a host that is an option", BASE.replace("me@gpu01", "-oProxyCommand=x"), /:2: nodes.0 must be a host name/],
  ["an override for an unlisted host", `${BASE}[hosts.gpu01]\nshared = true`, /:6: .*Did you mean me@gpu01/],
  ["no node at all", BASE.replace('"me@gpu01"', ""), /:2: nodes names no host/],
  ["another repo_root", `${BASE}repo_root = "/elsewhere"`, /:6: repo_root must be this file's folder/],
  ["a script root outside the project", BASE.replace('"jobs"', '"../jobs"'), /:3: .*outside the project/],
  ["a write root around the policy", BASE.replace("my results", "."), /:4: .*contains the policy file/],
  ["a write root around a script root", BASE.replace("my results", "jobs"), /contains the script root/],
  ["a cache root around ~/.ssh", `${BASE}cache_roots = ["~"]`, /:6: .*contains ~\/.ssh/],
  ["an output root around the state", BASE.replace('"logs"', '"/nonexistent/state"'), /gpubroker's state/],
  ["a variable in a root", BASE.replace("my results", "$SCRATCH/out"), /only ~\/ is expanded/],
  [
    "a negative budget",
    `${BASE}[cloud]\nmax_price_per_hour = 1\nmax_total_usd = -5\nmax_hours = 1\nimages = ["a"]`,
    /:8: cloud.max_total_usd must/,
  ],
];
for (const [name, content, says] of broken) {
  Deno.test(`a policy with ${name} is refused with its line and cause`, () => {
    assert.throws(() => load(content), { code: "POLICY_INVALID", message: says });
  });
}

Deno.test("the template is valid, with all its examples switched on too", () => {
  const template = read(join(REPO, "policy.template.toml"));
  assert.deepEqual(load(template).settings.nodes, ["localhost"]);
  const { settings } = load(template.replace(/^# (\w+ = |\[)/gm, "$1"));
  assert.deepEqual([settings.cloud?.max_instances, settings.slurm.campus.max_submitted, settings.max_gpus], [1, 50, 4]);
});

const edits: [before: string, after: string, diff: string[]][] = [
  ["", "allow_network = true", ["Newly allowed: allow_network = true (was false)"]],
  ["max_gpus = 2", "", ["Newly allowed: max_gpus = (unset) (was 2)"]],
  ["max_gpus = 2", "max_gpus = 1", ["No longer allowed: max_gpus = 1 (was 2)"]],
  ["", 'allowed_gpu_names = ["H100"]', ['No longer allowed: allowed_gpu_names = ["H100"] (was [])']],
  ['data_roots = ["a/b"]', 'data_roots = ["a"]', ['Newly allowed: data_roots "a"']],
  ['allowed_env = ["A", "B"]', 'allowed_env = ["B", "C"]', [
    'Newly allowed: allowed_env "C"',
    'No longer allowed: allowed_env "A"',
  ]],
  ["", '[env]\nX = "\\u202e"', ['Changed: env.X = "\\u{202e}" (was unset)']],
];
for (const [before, after, diff] of edits) {
  Deno.test(`the diff from ${JSON.stringify(before)} to ${JSON.stringify(after)}`, () => {
    assert.deepEqual(diffPolicies(load(BASE + before), load(BASE + after)), diff);
  });
}
