import { z } from "zod";
import { withNumberInLine } from "../../jobs/report/line.ts";
import { jobView } from "../../jobs/report/view.ts";
import { launchJob } from "../../jobs/submit/launch.ts";
import { refOf } from "../../policy/source.ts";
import { brokerVariables } from "../../policy/variables.ts";
import { nameWarnings, resolveAfter } from "../../sweeps/store.ts";
import {
  jobParameters,
  keyOfCall,
  LAUNCH_SUBJECTS,
  path,
  request_key,
  roleParameters,
  wait_sec,
  waitDeadline,
} from "../parameters.ts";
import { ownScope } from "../subjects.ts";
import { defineTool } from "../tool.ts";
import { awaitAttempt } from "./await_job.ts";

export const runPythonOnGpu = defineTool({
  name: "run_python_on_gpu",
  description:
    "Run a script, unchanged, on a free GPU, in a private copy of the project's code. The job outlives this server. " +
    "Files that it writes there come home under output_dir. Metrics are read from TensorBoard, Lightning's CSV, the log, " +
    "or JSON lines in $GPU_BROKER_METRICS. " +
    "With wait_sec, a short job's outcome, metrics and log tail come back in this one call.",
  returns: "A [job](#jobs), with `status` `launched` or `queued`",
  scope: "run",
  changes: true,
  startsWork: true,
  input: z.strictObject({
    ...jobParameters,
    queue: z.boolean().optional().describe("Wait in line for a GPU instead of failing with NO_FREE_GPU"),
    wait_sec: wait_sec.describe("Wait this long for the job to end. Default 0"),
    request_key,
    ...roleParameters,
    output_file: path.optional().describe("A .log path under output_roots"),
    async_mode: z.boolean().optional().describe("For gpu-mcp; makes the default role main"),
  }),
  subjects: LAUNCH_SUBJECTS,
  async run(input, context) {
    const { broker, caller, deadline, upload } = context;
    const policy = await context.policy();
    const key = await keyOfCall(context, "run_python_on_gpu");
    const after = await resolveAfter(broker.db, refOf(policy), input.after);
    const launched = await launchJob(broker, { ...input, after, upload }, {
      policy,
      owner: caller.user,
      isNamedUser: caller.isNamedUser,
      key,
      deadline,
      endWaitSec: input.wait_sec && Math.max(0, waitDeadline(context, input.wait_sec) - Date.now()) / 1000,
    });
    const attempt = input.wait_sec
      ? await awaitAttempt(context, launched, waitDeadline(context, input.wait_sec))
      : launched;
    const unset = brokerVariables(policy.settings).absent.map((name) =>
      `The policy forwards $${name}, which this broker does not have.`
    );
    const job = jobView(await withNumberInLine(broker.db, attempt));
    const warnings = [
      ...job.warnings ?? [],
      ...await nameWarnings(broker.db, await ownScope(context), input.name),
      ...policy.warnings.slice(0, 5),
      ...unset.slice(0, 5),
    ];
    const status = attempt.phase.lifecycle === "queued" ? "queued" : "launched";
    return { status, ...job, warnings: warnings.length ? warnings : undefined };
  },
});
