import { dirname } from "node:path";
import { round } from "../../base/collections.ts";
import { isoTime } from "../../base/ids.ts";
import { jsonSize, shorten } from "../../base/text.ts";
import type { ErrorBody } from "../../errors/error.ts";
import { pathOf, type Place } from "../../policy/place.ts";
import type { Conflict } from "../../workspace/sync/fetch.ts";
import { type Attempt, type Lifecycle, type Over, placementOf, type StopReason } from "../attempt.ts";
import { latestValues } from "../metrics/summary.ts";
import { needsOf, scriptOf } from "../request.ts";
import { costUsd, gpuSeconds } from "../usage.ts";
import { waitingForOf } from "./line.ts";
import { warningsOf } from "./warnings.ts";

export interface JobBrief {
  job_id: string;
  name?: string;
  note?: string;
  owner: string;
  /** Absent for the first. */
  attempt?: number;
  job_lifecycle: Lifecycle;
  host: string | null;
  gpu_indices: number[];
  script: string;
  args: string[];
  code_hash: string;
  commit: string | null;
  dirty: boolean | null;
  metrics: Record<string, number | null>;
  submitted_at: string;
  runtime_sec: number | null;
  sweep_id?: string;
  waiting_for?: string;
  exit_code?: number | null;
  error_code?: string;
  stop_reason?: StopReason;
  priority?: string;
  share_vram_gb?: number;
  cost_usd?: number;
  outputs?: Over["outputs"];
  reachable?: boolean;
  simulated?: true;
}

export interface JobView extends Omit<JobBrief, "exit_code" | "error_code"> {
  attempt_id: string;
  attempt: number;
  /** Of this attempt. */
  gpu_seconds: number;
  /** Of all its attempts. */
  cost_usd: number;
  node_count?: number;
  after?: string[];
  resume_args?: string[];
  /** How many names `metrics` has no room for. */
  more_metrics?: number;
  warnings?: string[];
  gpu_index: number | null;
  reservation_key: string | null;
  job_role: string;
  confinement: string | null;
  /** The key of the environment that it runs in. Null with a Python that the node had. */
  environment: string | null;
  output: { path: string };
  output_dir: string;
  next_poll_after: string | null;
  allowed_actions: string[];
  host_error?: ErrorBody;
  poll_interval_sec?: number;
  cadence_basis?: { source: string };
  left_behind?: string[];
  outcome?: {
    terminal_status: string;
    exit_code: number | null;
    signal: string | null;
    started_at: string | null;
    ended_at: string;
  };
  conflicts?: Conflict[];
  outputs_progress?: { done: number; total: number };
  outputs_error?: ErrorBody;
  log_tail?: string;
  error?: ErrorBody;
}

export function reservationKey(host: string, gpuIndex: number): string {
  return `${host.slice(host.lastIndexOf("@") + 1).toLowerCase()}.gpu${gpuIndex}`;
}

/** Where a place is for the caller: on this machine, unless it lies outside the project. */
export function shownPath(attempt: Attempt, place: Place): string {
  return pathOf(place, dirname(attempt.policyPath), placementOf(attempt)?.hostHome);
}

function abridgedArgs(args: string[], budget: number): string[] {
  if (jsonSize(args) <= budget) return args;
  const kept = args.map((arg) => shorten(arg, 80)).filter((arg) => (budget -= jsonSize(arg) + 1) > 0);
  return [...kept, "…"];
}

export function jobBrief(attempt: Attempt): JobBrief {
  const { phase, request } = attempt;
  const started = phase.stage === "waiting" ? null : phase.started;
  const target = placementOf(attempt)?.target;
  const endedAt = phase.stage === "over" ? phase.endedAt : Date.now() / 1000;
  return {
    job_id: attempt.jobId,
    name: request.name,
    note: request.note && shorten(request.note, 120),
    owner: attempt.owner,
    attempt: attempt.number > 1 ? attempt.number : undefined,
    job_lifecycle: phase.lifecycle,
    host: target?.id ?? request.host,
    gpu_indices: started?.gpus.map(({ index }) => index) ?? [],
    script: scriptOf(request),
    args: abridgedArgs(request.args, 600),
    code_hash: request.codeHash,
    commit: request.commit ?? null,
    dirty: request.commit ? request.dirty ?? null : null,
    metrics: latestValues(attempt.metrics),
    submitted_at: isoTime(attempt.createdAt),
    runtime_sec: started && Math.max(0, Math.round(endedAt - started.started_at)),
    sweep_id: attempt.sweepId ?? undefined,
    priority: request.priority,
    share_vram_gb: needsOf(request).shareVramGb,
    cost_usd: round(costUsd(attempt), 6) || undefined,
    ...(phase.stage === "over"
      ? {
        exit_code: phase.exitCode,
        error_code: phase.error?.code,
        stop_reason: phase.stopReason,
        outputs: phase.outputs,
      }
      : { waiting_for: waitingForOf(attempt) }),
    ...(phase.stage === "placed" && phase.unreachable ? { reachable: false } : {}),
    ...(target?.kind === "demo" ? { simulated: true } : {}),
  };
}

function overFields(phase: Over): Partial<JobView> {
  return {
    outcome: {
      terminal_status: phase.terminalStatus,
      exit_code: phase.exitCode,
      signal: phase.signal === null ? null : String(phase.signal),
      started_at: phase.started && isoTime(phase.started.started_at * 1000),
      ended_at: isoTime(phase.endedAt * 1000),
    },
    conflicts: phase.conflicts?.slice(0, 10),
    outputs_progress: phase.transfer,
    outputs_error: phase.outputsError,
    log_tail: phase.logTail,
    error: phase.error,
  };
}

export function jobView(attempt: Attempt): JobView {
  const { phase, request, cadence } = attempt;
  const { exit_code: _, error_code: __, ...brief } = jobBrief(attempt);
  const warnings = warningsOf(attempt);
  const gpuIndex = brief.gpu_indices[0] ?? null;
  const placement = placementOf(attempt);
  const leftBehind = placement?.leftBehind;
  const usesEnvironment = !placement || placement.hasEnvironment;
  const unreachable = phase.stage === "placed" ? phase.unreachable : undefined;
  return {
    ...brief,
    args: abridgedArgs(request.args, 4000),
    note: request.note,
    attempt_id: attempt.id,
    attempt: attempt.number,
    gpu_seconds: Math.round(gpuSeconds(attempt)),
    cost_usd: brief.cost_usd ?? 0,
    node_count: request.nodeCount,
    after: request.after && abridgedArgs(request.after, 400),
    resume_args: request.resumeArgs && abridgedArgs(request.resumeArgs, 200),
    more_metrics: attempt.metrics.series.length - Object.keys(brief.metrics).length || undefined,
    warnings: warnings.length ? warnings : undefined,
    gpu_index: gpuIndex,
    reservation_key: brief.host && gpuIndex !== null ? reservationKey(brief.host, gpuIndex) : null,
    job_role: request.role,
    confinement: (phase.stage !== "waiting" && phase.started?.confinement) || null,
    environment: usesEnvironment ? request.environment?.key ?? null : null,
    output: { path: shownPath(attempt, request.log) },
    output_dir: shownPath(attempt, request.outputDir),
    left_behind: leftBehind?.length ? leftBehind : undefined,
    ...(phase.stage === "over"
      ? { next_poll_after: null, allowed_actions: ["status", "retry", "finish"], ...overFields(phase) }
      : {
        next_poll_after: isoTime(cadence.dueAt),
        poll_interval_sec: cadence.intervalSec,
        cadence_basis: { source: cadence.source },
        allowed_actions: ["status", "stop", "update_cadence"],
        reachable: !unreachable,
        host_error: unreachable ?? (phase.stage === "placed" ? phase.trouble : undefined),
      }),
  };
}
