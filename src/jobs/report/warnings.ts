import { formatDuration, plural, printable, shorten } from "../../base/text.ts";
import { overuseText } from "../../nodes/gpus/shares.ts";
import { type Attempt, placementOf } from "../attempt.ts";
import { isMoved } from "../request.ts";
import { decideAfter } from "../restart/decide.ts";

const LONG_IDLE_SEC = 600;

function aboutOrigin({ request }: Attempt): string[] {
  const { restart, maxRestarts, movedFrom } = request;
  if (restart) {
    return [`This attempt is restart ${restart.count} of ${maxRestarts}, after ${restart.cause} on ${restart.from}.`];
  }
  if (!isMoved(request)) return [];
  return [`The run failed on ${movedFrom!.at(-1)}, and this attempt began with any files that it wrote there.`];
}

function aboutSignal({ request: { nodeCount, checkpointSignal = "TERM" } }: Attempt): string[] {
  if (!nodeCount || checkpointSignal === "TERM") return [];
  return [
    `At a preemption, the cluster sends TERM before ${checkpointSignal} to a job across machines. Save on TERM too.`,
  ];
}

function aboutStart(attempt: Attempt): string[] {
  const { phase, request: { entry } } = attempt;
  const started = phase.stage === "waiting" ? null : phase.started;
  const withheld = started?.withheld_files?.map((path) => shorten(path, 60)).join(", ");
  const outdated = placementOf(attempt)?.outdatedInput;
  return [
    started?.missing_files &&
    `This attempt started without ${
      plural(started.missing_files, "file")
    } of the last one, which had not come home and are not on this host.`,
    withheld &&
    `The job did not get its inputs' ${withheld}. Either fetch_exclude has kept that on another host, or the code has a file of that name.`,
    started?.preload_fault &&
    `The job started without the policy's preload, because ${shorten(printable(started.preload_fault), 200)}.`,
    started?.preload_warning && shorten(printable(started.preload_warning), 300),
    placementOf(attempt)?.hasNewerInputs &&
    "An input has run again since the last attempt began, and this one has its new files.",
    outdated &&
    `An earlier stage has run again since ${outdated} did, so this job has new files of one and old files of the other. Retry ${outdated} first.`,
    placementOf(attempt)?.hasCpuTorch && "The environment's torch has no CUDA, so it cannot use the job's GPU.",
    started?.confinement === "python" && (entry.shell || entry.isCommand) &&
    "This host has no Landlock, or the policy does without it, so the guard confines only the job's Python processes.",
  ].flatMap((warning) => warning || []);
}

function aboutGpus({ phase }: Attempt): string[] {
  if (phase.stage === "waiting") return [];
  // An old reading says nothing about a job whose host cannot be asked.
  const idleSince = phase.stage === "placed" && !phase.unreachable ? phase.idleSince : undefined;
  const idleSec = Date.now() / 1000 - (idleSince ?? Infinity);
  return [
    idleSec > LONG_IDLE_SEC &&
    `The job's GPU has been idle for ${
      formatDuration(idleSec)
    }. If it hangs, stop it. stall_sec ends such jobs by itself.`,
    phase.overuse && overuseText(phase.overuse),
  ].flatMap((warning) => warning || []);
}

function aboutEnding({ phase, request }: Attempt): string[] {
  if (phase.stage !== "over") return [];
  const decision = decideAfter(request, phase, Date.now());
  // A restart for a larger GPU is taken back if there is none.
  const lacksLarger = phase.error?.code === "INSUFFICIENT_VRAM" && "no node that it may use has a larger GPU";
  const why = decision.kind === "done" ? decision.why : lacksLarger;
  return [why && `The job was not restarted, because ${why}.`, phase.warning, ...phase.outputWarnings ?? []]
    .flatMap((warning) => warning || []);
}

/** For a job's latest attempt. */
export function warningsOf(attempt: Attempt): string[] {
  return [
    ...(attempt.unsaved ? [`This is not on record yet. ${attempt.unsaved.message}`] : []),
    ...aboutOrigin(attempt),
    ...attempt.request.warnings ?? [],
    ...aboutSignal(attempt),
    ...aboutStart(attempt),
    ...aboutGpus(attempt),
    ...aboutEnding(attempt),
    ...attempt.metrics.warnings ?? [],
  ];
}
