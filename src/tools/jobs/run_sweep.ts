import { z } from "zod";
import { waitFor } from "../../jobs/report/wait.ts";
import { sweepState } from "../../jobs/store.ts";
import { refOf } from "../../policy/source.ts";
import { MAX_RUNS } from "../../sweeps/expand.ts";
import { nameWarnings, resolveAfter } from "../../sweeps/store.ts";
import { startSweep } from "../../sweeps/sweep.ts";
import { sweepView } from "../../sweeps/view.ts";
import { type Bounds, list, table, text } from "../bounded.ts";
import {
  argumentList,
  jobParameters,
  keyOfCall,
  LAUNCH_SUBJECTS,
  request_key,
  roleParameters,
  wait_sec,
  waitDeadline,
  word,
} from "../parameters.ts";
import { ownScope } from "../subjects.ts";
import { defineTool } from "../tool.ts";

const value = z.unknown().refine(
  (given) => ["string", "number", "boolean"].includes(typeof given),
  "must be a string, a number or a boolean",
);

const AS_MANY_AS_RUNS: Bounds = { most: MAX_RUNS, tooMany: { what: "runs", hint: "Split them into several sweeps." } };
const choices = list(value, AS_MANY_AS_RUNS);
/** Published without a type, because some clients refuse a schema that has two. */
const rangeOrList = z.unknown().refine(
  (given) => typeof given === "string" ? given.length <= 200 : choices.safeParse(given).success,
  "must be a range, or a list of strings, numbers or booleans",
) as z.ZodType<string | unknown[]>;
const KEYS: Bounds = { most: 1000, tooMany: { what: "keys in the grid", hint: "Put what never varies in a file." } };

export const runSweep = defineTool({
  name: "run_sweep",
  description:
    "Queue up to 10,000 runs of one script from one snapshot, each with its own output folder, ranked by a metric. " +
    "Use the sweep_id with wait_for_jobs and manage_gpu_job. It pauses if the first runs all fail alike.",
  returns: "A [sweep](#sweeps)",
  scope: "run",
  changes: true,
  startsWork: true,
  input: z.strictObject({
    grid: table(text(4096).min(1), choices, KEYS).optional().describe(
      'Every combination. {"--lr": [1, 2]} gives --lr 1; {"lr": [1, 2]} gives lr=1; or put {lr} in args',
    ),
    runs: list(argumentList, AS_MANY_AS_RUNS).optional().describe("Instead of grid: each run's arguments"),
    space: table(text(4096).min(1), rangeOrList, { most: 100 }).optional().describe(
      'Random search, with keys as in grid. Each is a list, "log:1e-5:1e-2", "uniform:0:0.5" or "int:2:12"',
    ),
    samples: z.int().positive().optional().describe("How many to draw from space"),
    seed: z.int().optional().describe("Of the draws. Default: random"),
    early_stop_after: z.number().positive().optional().describe(
      "Prune all but the best quarter at this step, and at 4 and 16 times it, and so on. Try a tenth of a run",
    ),
    average_over: text(4096).min(1).optional().describe("A grid key, such as seed. Means over it are ranked"),
    max_parallel: z.int().positive().optional().describe("Default: as many as there are free GPUs"),
    metric: z.string().min(1).max(64).optional().describe("The name of the metric that ranks the runs"),
    rank_by: word(["last", "best"]).optional().describe("Which of a run's values counts. Default last"),
    goal: word(["min", "max"]).optional().describe("Default min"),
    ...jobParameters,
    queue: z.boolean().optional().describe("No effect: runs always queue"),
    wait_sec: wait_sec.describe("Wait this long for it to end. Default 0"),
    request_key,
    ...roleParameters,
  }),
  subjects: LAUNCH_SUBJECTS,
  async run(input, context) {
    const { broker, caller, signal, upload } = context;
    const policy = await context.policy();
    const after = await resolveAfter(broker.db, refOf(policy), input.after);
    const sweep = await startSweep(broker, { ...input, after, upload }, {
      policy,
      owner: caller.user,
      key: await keyOfCall(context, "run_sweep"),
    });
    await waitFor(broker, { deadline: waitDeadline(context, input.wait_sec), signal }, async () => (
      { value: null, isDone: await sweepState(broker.db, sweep.id) !== "active", active: [] }
    ));
    const view = await sweepView(broker.db, sweep);
    const warnings = [...view.warnings ?? [], ...await nameWarnings(broker.db, await ownScope(context), input.name)];
    return { ...view, warnings: warnings.length ? warnings : undefined };
  },
});
