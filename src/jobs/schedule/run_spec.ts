import { basename, join } from "node:path";
import { keyOf } from "../../base/hash.ts";
import { paced } from "../../base/pace.ts";
import type { GpuCandidate } from "../../nodes/runners/offer.ts";
import type { JobFiles, RunSpec } from "../../nodes/runners/run.ts";
import type { Policy } from "../../policy/parse.ts";
import { isInside, pathOf, type Place } from "../../policy/place.ts";
import { policyVariables } from "../../policy/variables.ts";
import { confinedSpec, type StagedProject } from "../../workspace/stage.ts";
import type { Attempt } from "../attempt.ts";
import {
  checkpointSignalOf,
  DEFAULT_GRACE_SEC,
  graceOf,
  type JobRequest,
  mayLeaveSilentHost,
  needsOf,
} from "../request.ts";
import { longestGrace } from "../submit/conduct.ts";
import { metricsFileOf } from "../submit/request.ts";
import type { Carried, CarriedFiles } from "./carried.ts";

/** How long a Python that was started ahead waits for the next job. */
const [WAIT_MS, WAIT_WITH_PRELOAD_MS] = [120_000, 600_000];

/** Tells a project's own leases from others', without showing its path to every user of the host. */
export function projectKey(project: string): string {
  return keyOf(project, 16);
}

/** Whether the log is written where it belongs. If not, it stays in the run's directory and is fetched. */
export function logsInPlace(log: Place, workspace: string | null): boolean {
  return workspace === null || !isInside(log);
}

function commandLine({ entry, torchrun, gpuCount, nodeCount }: JobRequest, python: string): string[] {
  const file = entry.file.replace(/^-/, "./-");
  if (entry.shell) return [...entry.shell, file];
  if (entry.isCommand && !entry.module) return [entry.file];
  const ranks = `--nproc_per_node=${Math.max(gpuCount, 1)}`;
  // Across machines, torchrun finds its rendezvous in the environment.
  const launcher = torchrun ? ["-m", "torch.distributed.run", ...nodeCount ? [] : ["--standalone"], ranks] : [];
  return [python, ...launcher, ...(entry.module ? ["-m", entry.module.name] : [file])];
}

/** JAX and CuPy read a cap from these, and the guard sets PyTorch's. TensorFlow at least takes only what it uses. */
function shareVariables(shareGb: number, { vram_gb }: GpuCandidate): Record<string, string> {
  const fraction = Math.min(1, shareGb / vram_gb);
  return {
    GPU_BROKER_VRAM_FRACTION: String(fraction),
    XLA_PYTHON_CLIENT_MEM_FRACTION: fraction.toFixed(4),
    CUPY_GPU_MEMORY_LIMIT: `${(100 * fraction).toFixed(2)}%`,
    TF_FORCE_GPU_ALLOW_GROWTH: "true",
  };
}

/** A long grace does not stretch the policy's max_job_sec, so the job then gets its signal sooner. */
function timeLimits({ settings }: Policy, request: JobRequest): Pick<RunSpec, "time_limit_sec" | "grace_sec"> {
  const most = settings.max_job_sec;
  if (most === undefined) return { time_limit_sec: request.timeLimitSec, grace_sec: graceOf(request) };
  const grace = Math.min(graceOf(request), longestGrace(most));
  return { time_limit_sec: Math.min(request.timeLimitSec ?? most, most + DEFAULT_GRACE_SEC - grace), grace_sec: grace };
}

export function jobSpec(
  policy: Policy,
  { jobId, number, project, request, sweepId }: Attempt,
  staged: StagedProject,
  { nodeId, runId, candidates, carried }: {
    nodeId: string;
    runId: string;
    candidates: RunSpec["gpu_candidates"];
    carried: CarriedFiles;
  },
): RunSpec {
  const onHost = (place: Place): string => pathOf(place, staged.base, staged.home);
  const outputDir = onHost(request.outputDir);
  const { preload } = policy.settings;
  const { plain } = policyVariables(policy.settings, nodeId);
  const { shareVramGb, minVramGb, aboveVramGb = 0 } = needsOf(request);
  const env: Record<string, string> = {
    ...plain,
    ...request.env,
    ...shareVramGb ? shareVariables(shareVramGb, candidates[0]) : {},
    GPU_BROKER_JOB_ID: jobId,
    GPU_BROKER_ATTEMPT: String(number),
    GPU_BROKER_OUTPUT_DIR: outputDir,
  };
  const base = request.entry.module?.base ?? ".";
  // A project that is imported by its folder's name, whose base is "..", is found without the path.
  if (base !== "." && base !== "..") {
    env.PYTHONPATH = [join(staged.tree, base), env.PYTHONPATH].filter(Boolean).join(":");
  }
  const command = commandLine(request, staged.python);
  const argvWith = (args: string[]): string[] => [
    ...command,
    ...args.map((arg) => arg.replaceAll("{output_dir}", () => outputDir)),
  ];
  const resumeArgv = request.resumeArgs && argvWith([...request.args, ...request.resumeArgs]);
  const filesOf = ({ outputDir, own, deleted, keptBy }: Carried): JobFiles => ({
    output_dir: onHost(outputDir),
    own,
    deleted,
    kept_by: keptBy,
  });
  return {
    ...confinedSpec(policy, staged),
    id: runId,
    kind: "job",
    attempt: number,
    label: { job_id: jobId, project_key: projectKey(project), name: basename(request.entry.file) },
    argv: (carried.earlier?.hasRun && resumeArgv) || argvWith(request.args),
    resume_argv: resumeArgv,
    env,
    cache_env: plain,
    command: [staged.python, "python", "python3"].includes(command[0]) ? undefined : command[0],
    folder: {
      job: jobId,
      owner: runId,
      layout: staged.key,
      project: keyOf([staged.base, staged.tree.replace(jobId, "")], 16),
      base: staged.base,
      inputs: carried.inputs.map(filesOf),
      earlier: carried.earlier && filesOf(carried.earlier),
      copies_data: Boolean(request.entry.shell),
      exclude: policy.settings.fetch_exclude,
    },
    gpu_count: request.gpuCount,
    gpu_candidates: candidates,
    gpu_wishes: { minVramGb: minVramGb ?? 0, aboveVramGb, names: policy.settings.allowed_gpu_names },
    node_count: request.nodeCount,
    series: sweepId
      ? {
        key: keyOf([sweepId, request.variableMarks, policy.hash], 16),
        meetsLimit: (request.onTimeLimit ?? "fail") !== "fail",
      }
      : undefined,
    share_vram_gb: shareVramGb,
    waiting: { preload, idle_sec: paced(preload.length ? WAIT_WITH_PRELOAD_MS : WAIT_MS) / 1000 },
    ...timeLimits(policy, request),
    checkpoint_signal: checkpointSignalOf(request),
    stall_sec: request.stallSec,
    may_be_left: mayLeaveSilentHost(request) || undefined,
    output_dir: outputDir,
    files: logsInPlace(request.log, staged.workspace)
      ? { log: onHost(request.log), metrics: onHost(metricsFileOf(request.log)) }
      : {},
  };
}
