import assert from "node:assert/strict";
import { join } from "node:path";
import { parse, stringify } from "smol-toml";
import { diffPolicies } from "../../src/policy/diff.ts";
import { parsePolicy } from "../../src/policy/parse.ts";
import { decodePolicy } from "../../src/policy/read.ts";
import { checkRoots } from "../../src/policy/roots.ts";
import { SECTIONS, settingsSchema } from "../../src/policy/schema.ts";
import { type Any, read, REPO } from "../rig/util.ts";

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
  ["allow_network = true", "", ["No longer allowed: allow_network (now false)"]],
  ["", "max_gpus = 1", ["Now limited: max_gpus = 1 (was unset)"]],
  ["max_gpus = 2", "", ["Newly allowed: max_gpus without limit (was 2)"]],
  ["max_gpus = 2", "max_gpus = 1", ["Now limited: max_gpus = 1 (was 2)"]],
  ["", 'allowed_gpu_names = ["H100"]', ['Now limited: allowed_gpu_names = ["H100"] (was [])']],
  ['data_roots = ["a/b"]', 'data_roots = ["a"]', ['Newly allowed: data_roots "a"']],
  ['allowed_env = ["A", "B"]', 'allowed_env = ["B", "C"]', [
    'Newly allowed: allowed_env "C"',
    'No longer allowed: allowed_env "A"',
  ]],
  ['allowed_env = ["WANDB_MODE"]', 'allowed_env = ["WANDB_*"]', ['Newly allowed: allowed_env "WANDB_*"']],
  ['[slurm."a.b"]\nlogin = "x"', "", ['No longer allowed: all of [slurm."a.b"]']],
  ["", '[workloads.env]\nscript = "jobs/a.py"', ['Newly allowed: workloads.env.script = "jobs/a.py" (was unset)']],
  ["", '[env]\nX = "\\u202e"', ['Changed: env.X = "\\u{202e}" (was unset)']],
  ["[env]\nmax_steps = 2", "[env]\nmax_steps = 1", ['Changed: env.max_steps = "1" (was "2")']],
];
for (const [before, after, diff] of edits) {
  Deno.test(`the diff from ${JSON.stringify(before)} to ${JSON.stringify(after)}`, () => {
    assert.deepEqual(diffPolicies(load(BASE + before), load(BASE + after)), diff);
  });
}

const [WIDER, WITHDRAWN, LIMITED, CHANGED] = ["Newly allowed", "No longer allowed", "Now limited", "Changed"];
const WITH_TABLES = `${BASE}
environment = { file = "pyproject.toml" }
hosts = { "me@gpu01" = {} }
workloads = { w = { serve = ["a", "{port}"] }, s = { script = "jobs/a.py" } }
slurm = { c = { login = "a" } }
users = { alice = {} }
notify = { url = "https://ntfy.example/one" }
cloud = { max_price_per_hour = 1, max_total_usd = 1, max_hours = 1, images = ["a"] }`;
const TABLE_NAMES: Record<string, string> = { hosts: "me@gpu01", workloads: "w", slurm: "c", users: "alice" };

/** Each key with another value than it has above, and how that edit and its undoing read. */
// deno-fmt-ignore
const KEYS: [key: string, value: unknown, there: string, back: string][] = [
  ["project", "other", WIDER, WIDER],
  ["nodes", ["me@gpu01", "gpu02"], WIDER, WITHDRAWN],
  ["script_roots", ["jobs", "more"], WIDER, WITHDRAWN],
  ["write_roots", ["my results", "more"], WIDER, WITHDRAWN],
  ["output_roots", ["logs", "more"], WIDER, WITHDRAWN],
  ["data_roots", ["more"], WIDER, WITHDRAWN],
  ["cache_roots", [], WITHDRAWN, WIDER],
  ["allowed_gpu_names", ["H100"], LIMITED, WIDER],
  ["min_free_memory_mib", 100, LIMITED, WIDER],
  ["busy_memory_mib", 100, LIMITED, WIDER],
  ["sync_timeout_sec", 5, CHANGED, CHANGED],
  ["allow_network", true, WIDER, WITHDRAWN],
  ["allow_subprocesses", true, WIDER, WITHDRAWN],
  ["accept_uploads", true, WIDER, WITHDRAWN],
  ["users.max_gpus", 1, LIMITED, WIDER],
  ["users.max_usd", 0, LIMITED, WIDER],
  ["allowed_env", ["A"], WIDER, WITHDRAWN],
  ["allowed_commands", ["pytest"], WIDER, WITHDRAWN],
  ["fetch_exclude", ["*.optim"], CHANGED, CHANGED],
  ["preload", ["torch"], CHANGED, CHANGED],
  ["python", "python3.12", CHANGED, CHANGED],
  ["max_gpus", 1, LIMITED, WIDER],
  ["max_job_sec", 60, LIMITED, WIDER],
  ["env", { A: "1" }, CHANGED, CHANGED],
  ["environment.file", "uv.lock", WIDER, WIDER],
  ["environment.extras", ["dev"], CHANGED, CHANGED],
  ["environment.python_version", "3.12", CHANGED, CHANGED],
  ["environment.torch_backend", "cpu", CHANGED, CHANGED],
  ["hosts.python", "python3.12", CHANGED, CHANGED],
  ["hosts.connect_timeout_sec", 30, CHANGED, CHANGED],
  ["hosts.confinement", "python", WIDER, LIMITED],
  ["hosts.shared", true, CHANGED, CHANGED],
  ["hosts.state_dir", "/scratch", CHANGED, CHANGED],
  ["hosts.gpu_indices", [0], LIMITED, WIDER],
  ["hosts.env", { max_steps: "1" }, CHANGED, CHANGED],
  ["workloads.script", "jobs/b.py", WIDER, WIDER],
  ["workloads.serve", ["b", "{port}"], WIDER, WIDER],
  ["workloads.ready_path", "/ready", CHANGED, CHANGED],
  ["workloads.path", "/v1", CHANGED, CHANGED],
  ["workloads.min_vram_gb", 8, CHANGED, CHANGED],
  ["workloads.gpu_count", 2, WIDER, LIMITED],
  ["workloads.idle_sec", 60, LIMITED, WIDER],
  ["workloads.max_replicas", 2, WIDER, LIMITED],
  ["workloads.max_requests", 4, LIMITED, WIDER],
  ["slurm.connect_timeout_sec", 30, CHANGED, CHANGED],
  ["slurm.confinement", "python", WIDER, LIMITED],
  ["slurm.login", "b", WIDER, WIDER],
  ["slurm.partition", "gpu", CHANGED, CHANGED],
  ["slurm.sbatch_args", ["--qos=low"], CHANGED, CHANGED],
  ["slurm.modules", ["cuda"], CHANGED, CHANGED],
  ["slurm.python", "python3.12", CHANGED, CHANGED],
  ["slurm.state_dir", "/scratch", CHANGED, CHANGED],
  ["slurm.env", { A: "1" }, CHANGED, CHANGED],
  ["slurm.gpu_vram_gb", { a100: 80 }, CHANGED, CHANGED],
  ["slurm.max_submitted", 5, LIMITED, WIDER],
  ["notify.url", "https://ntfy.example/two", WIDER, WIDER],
  ["notify.format", "slack", CHANGED, CHANGED],
  ["notify.on", ["failed"], CHANGED, CHANGED],
  ["cloud.max_price_per_hour", 2, WIDER, LIMITED],
  ["cloud.max_total_usd", 2, WIDER, LIMITED],
  ["cloud.max_hours", 2, WIDER, LIMITED],
  ["cloud.images", ["a", "b"], WIDER, WITHDRAWN],
  ["cloud.setup", ["make"], WIDER, CHANGED],
  ["cloud.python", "python3.12", CHANGED, CHANGED],
  ["cloud.max_instances", 2, WIDER, LIMITED],
  ["cloud.disk_gb", 80, WIDER, LIMITED],
  ["cloud.idle_minutes", 5, LIMITED, WIDER],
  ["cloud.keep_stopped_hours", 1, LIMITED, WIDER],
  ["cloud.providers", ["vast", "runpod"], WIDER, WITHDRAWN],
  ["cloud.runpod", { images: ["a", "b"] }, WIDER, WITHDRAWN],
];

function kindsOf(before: string, after: string): string[] {
  return [...new Set(diffPolicies(load(before), load(after)).map((line) => line.split(":")[0]))];
}

Deno.test("an edit of any key reads right in both directions", () => {
  const ofTables = Object.entries(SECTIONS).flatMap(([table, { shape }]) =>
    Object.keys(shape).map((key) => `${table}.${key}`)
  );
  const plain = Object.keys(settingsSchema.shape).filter((key) => !(key in SECTIONS));
  const withOneValue = ["schema_version", "repo_root"];
  assert.deepEqual([...withOneValue, ...KEYS.map(([key]) => key)].sort(), [...plain, ...ofTables].sort());
  for (const [key, value, there, back] of KEYS) {
    const settings: Any = parse(WITH_TABLES);
    const [table, inner] = key.split(".");
    const name = inner === "script" ? "s" : TABLE_NAMES[table];
    if (inner) (name ? settings[table][name] : settings[table])[inner] = value;
    else settings[key] = value;
    const edited = stringify(settings);
    assert.deepEqual([key, kindsOf(WITH_TABLES, edited), kindsOf(edited, WITH_TABLES)], [key, [there], [back]]);
  }
});

Deno.test("a limit that goes with its table or its host does not read as lifted", () => {
  assert.deepEqual(kindsOf(BASE, WITH_TABLES), [WIDER, CHANGED]);
  assert.deepEqual(kindsOf(WITH_TABLES, BASE), [WITHDRAWN, CHANGED]);
  const twoHosts = `${BASE.replace('"me@gpu01"', '"me@gpu01", "gpu02"')}[hosts.gpu02]\ngpu_indices = [0]`;
  assert.deepEqual(diffPolicies(load(twoHosts), load(BASE)), [
    'No longer allowed: nodes "gpu02"',
    "Changed: [hosts.gpu02] is removed",
  ]);
});
