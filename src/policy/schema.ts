import { normalize } from "node:path";
import { z } from "zod";
import { PROVIDER_NAMES } from "../base/providers.ts";

export const MAX_NODES = 1000;
const YEAR_SEC = 366 * 86_400;

const text = z.string().trim().min(1, "must not be blank").regex(/^\P{Cc}*$/u, "must not hold control characters");
const paths = z.array(text);
const count = z.int().positive();
const amount = z.number().positive();
const command = z.array(z.string().regex(/^[^\0]*$/, "must not hold a NUL")).min(1);
const name = z.string().regex(/^\w[\w.-]*$/, "must hold only letters, digits, dots, dashes and underscores");
export const USER_NAME = /^\w[\w.@-]{0,63}$/;
const owner = z.string().refine(
  (written) => written === "*" || USER_NAME.test(written.replace(/^token:/, "")),
  'must be a user\'s name, "token:NAME" or "*"',
);
export const variableName = z.string().regex(/^[A-Za-z_]\w*$/, "is not the name of an environment variable");

/** What ssh reads as a host, and never as an option. */
export const DESTINATION =
  /^(ssh:\/\/)?(\w[\w.@+\\-]*@)?(\w[\w.+-]*|[\da-f:]*:[\da-f:]*:[\da-f:.]+|(?<=^ssh:.*)\w[\w.-]*:\d+)$/i;
const destination = text.regex(DESTINATION, "must be a host name, user@host or an alias from the ssh config");

const workload = z.strictObject({
  script: text.optional(),
  serve: command.optional(),
  ready_path: text.startsWith("/").default("/health"),
  path: text.startsWith("/").default("/"),
  min_vram_gb: amount.optional(),
  gpu_count: count.max(1024).default(1),
  idle_sec: count.max(YEAR_SEC).default(300),
  max_replicas: count.max(MAX_NODES).default(1),
  max_requests: count.max(512).default(64),
}).refine(({ script, serve }) => !script !== !serve, "needs either script or serve")
  .refine(
    ({ serve }) => !serve || serve.some((word) => word.includes("{port}")),
    "serve must pass {port} to the server",
  );

const variables = z.record(variableName, z.union([z.string(), z.number()], "must be a string").transform(String));

const ENVIRONMENT_FILE = /^script$|(^|\/)(uv\.lock|pyproject\.toml|setup\.py|[^/]+\.(txt|in|ya?ml))$/;
const environment = z.strictObject({
  file: text.overwrite(normalize)
    .regex(
      ENVIRONMENT_FILE,
      'must be a uv.lock, pyproject.toml, setup.py, requirements.txt or environment.yml, or "script"',
    )
    .regex(/^(?![/~]|\.\.\/)/, "must be a path in the project, from its top"),
  extras: z.array(name).default([]),
  python_version: z.string().regex(/^3\.\d+(\.\d+)?$/, 'must be a version such as "3.12"').optional(),
  torch_backend: z.string().regex(/^(auto|cpu|cu\d{2,3})$/, 'must be "auto", "cpu" or a CUDA version such as "cu126"')
    .optional(),
}).refine(({ file, extras }) => extras.length === 0 || /\.(lock|toml|py)$/.test(file), {
  path: ["extras"],
  error: "can be chosen only for a uv.lock, pyproject.toml or setup.py",
}).refine(({ file, torch_backend }) => !torch_backend || !file.endsWith("uv.lock"), {
  path: ["torch_backend"],
  error: "must be left out, since the lock decides torch's build (choose one with extras)",
}).refine(({ file, python_version }) => !python_version || !/\.ya?ml$/.test(file), {
  path: ["python_version"],
  error: "must be left out, since an environment.yml names its own Python",
});

/** Keys that a host and a cluster both have. */
const ofEveryLogin = {
  connect_timeout_sec: count.max(3600).optional(),
  confinement: z.literal("python", 'must be "python", or be left out').optional(),
};

/** What a provider's own table under `[cloud]` may override. */
export const SECTION_OF_A_PROVIDER = z.strictObject({
  images: z.array(text).min(1).optional(),
  python: text.optional(),
  disk_gb: amount.optional(),
});

export const NOTIFY_FORMATS = ["ntfy", "slack", "discord", "json"] as const;
export const NOTIFY_EVENTS = ["failed", "succeeded", "sweep_done", "attention", "budget"] as const;

export const SECTIONS = {
  environment,
  notify: z.strictObject({
    url: text.regex(
      /^(\$\w+|\$\{\w+\}|https?:\/\/\S+)$/,
      'must be a variable such as "$NTFY_URL", or an https address',
    ),
    format: z.enum(NOTIFY_FORMATS, `must be one of ${NOTIFY_FORMATS.join(", ")}`).default("ntfy"),
    on: z.array(z.enum(NOTIFY_EVENTS, `must be one of ${NOTIFY_EVENTS.join(", ")}`))
      .default(["failed", "sweep_done", "attention", "budget"]),
  }),
  hosts: z.strictObject({
    python: text.optional(),
    shared: z.boolean().optional(),
    state_dir: text.optional(),
    gpu_indices: z.array(z.int().nonnegative()).optional(),
    env: variables.optional(),
    ...ofEveryLogin,
  }),
  users: z.strictObject({ max_gpus: z.int().nonnegative().optional(), max_usd: z.number().nonnegative().optional() }),
  workloads: workload,
  slurm: z.strictObject({
    login: destination,
    ...ofEveryLogin,
    partition: text.optional(),
    sbatch_args: z.array(text).default([]),
    modules: z.array(text).default([]),
    python: text.optional(),
    state_dir: text.optional(),
    env: variables.optional(),
    gpu_vram_gb: z.record(text, amount).optional(),
    max_submitted: count.default(50),
  }),
  cloud: z.strictObject({
    max_price_per_hour: amount,
    max_total_usd: amount,
    max_hours: amount.max(YEAR_SEC / 3600),
    images: z.array(text).min(1),
    setup: command.optional(),
    python: text.optional(),
    max_instances: count.default(1),
    disk_gb: amount.default(40),
    idle_minutes: amount.default(15),
    keep_stopped_hours: z.number().nonnegative().default(72),
    providers: z.array(z.enum(PROVIDER_NAMES, `must be one of ${PROVIDER_NAMES.join(", ")}`)).min(1).default(["vast"]),
    runpod: SECTION_OF_A_PROVIDER.optional(),
  }),
};

export const settingsSchema = z.strictObject({
  schema_version: z.literal(1, "must be 1"),
  project: text.optional(),
  repo_root: text.optional(),
  nodes: z.array(destination).default([]),
  script_roots: paths.min(1),
  write_roots: paths.min(1),
  output_roots: paths.min(1),
  data_roots: paths.default([]),
  cache_roots: paths.default(["~/.cache", "~/.nv", "~/.triton", "~/.config/wandb", "~/.local/share/wandb"]),
  allowed_gpu_names: z.array(text).default([]),
  min_free_memory_mib: z.int().nonnegative().default(0),
  busy_memory_mib: z.int().nonnegative().default(1024),
  sync_timeout_sec: count.max(YEAR_SEC).default(45),
  allow_network: z.boolean().default(false),
  allow_subprocesses: z.boolean().default(false),
  accept_uploads: z.boolean().default(false),
  allowed_env: z.array(text).default([]),
  allowed_commands: z.array(text.regex(/^\S+$/, "must be one word, without arguments")).default([]),
  fetch_exclude: z.array(text).default([]),
  preload: z.array(text.regex(/^[A-Za-z_]\w*(\.\w+)*$/, 'must be the name of a module, such as "torch"')).default([]),
  python: text.optional(),
  max_gpus: count.optional(),
  max_job_sec: count.max(YEAR_SEC).optional(),
  env: variables.default({}),
  environment: SECTIONS.environment.optional(),
  hosts: z.record(z.string(), SECTIONS.hosts).default({}),
  workloads: z.record(name, SECTIONS.workloads).default({}),
  users: z.record(owner, SECTIONS.users).default({}),
  slurm: z.record(name, SECTIONS.slurm).default({}),
  cloud: SECTIONS.cloud.optional(),
  notify: SECTIONS.notify.optional(),
});

export type Settings = z.output<typeof settingsSchema>;
export type EnvironmentSettings = NonNullable<Settings["environment"]>;
export type CloudSettings = NonNullable<Settings["cloud"]>;
export type NotifySettings = NonNullable<Settings["notify"]>;
export type SlurmSettings = Settings["slurm"][string];
export type WorkloadSettings = Settings["workloads"][string];
