import { join } from "node:path";
import { entriesOf, readTextIfExists, removeIfExists, statOf, writeAtomic } from "../../base/paths.ts";
import { errorBody } from "../../errors/error.ts";
import type { Policy } from "../../policy/parse.ts";
import { isInside } from "../../policy/place.ts";
import { fetchedRoots } from "../../workspace/stage.ts";
import type { Attempt, Placement } from "../attempt.ts";
import type { JobContext } from "../context.ts";
import { getAttempt, saveChange } from "../store.ts";
import type { Trigger } from "../transition.ts";

/**
 * A launch is also noted in a file among the project's logs, before its host hears of it. A store that is put back from a
 * backup has the attempt as waiting. The note then leads to the run, so that it is followed and not started again.
 */

const FOLDER = ".gpubroker-launches";
const KEPT_MS = 90 * 86_400_000;

interface LaunchNote {
  /** Tells the attempt from one with the same number that was submitted after the restore. */
  preparedAt: number;
  node: string;
  /** Without the login, which only the policy may give. */
  placement: Omit<Placement, "target">;
}

/** Replicas share the project's folder. The state folder is for a project whose logs are all on its hosts. */
function folderOf({ stateFolder }: JobContext, { root, settings }: Policy): string {
  const logs = settings.output_roots.find(isInside);
  return join(logs ? join(root, logs) : stateFolder, FOLDER);
}

export function launchNoteOf(context: JobContext, policy: Policy, { jobId, number }: Attempt): string {
  return join(folderOf(context, policy), `${jobId}.${number}.json`);
}

function readNote(path: string): LaunchNote | null {
  try {
    return statOf(path) && JSON.parse(readTextIfExists(path) ?? "null");
  } catch {
    // A power cut can leave it empty. The job's log then tells that it has run.
    return null;
  }
}

/** A launch goes on without its note, because the note matters only after a restore. */
export function noteLaunch(
  context: JobContext,
  { jobId, request }: Attempt,
  { target, ...placement }: Placement,
): void {
  const note: LaunchNote = { preparedAt: request.preparedAt, node: target.id, placement };
  try {
    writeAtomic(placement.launchNote!, JSON.stringify(note), 0o600);
  } catch (error) {
    context.report(`note the launch of ${jobId}`, error);
  }
}

/** For a run that its host has refused or forbidden. Call it before the attempt goes back to the queue. */
export function dropLaunchNote({ launchNote, runId }: Placement): void {
  if (launchNote && readNote(launchNote)?.placement.runId === runId) removeIfExists(launchNote);
}

/** Binds a waiting attempt to the run that its note names. False if it has no note, and so has never been launched. */
export async function recoverLaunch(context: JobContext, policy: Policy, attempt: Attempt): Promise<boolean> {
  const launchNote = launchNoteOf(context, policy, attempt);
  if (readNote(launchNote)?.preparedAt !== attempt.request.preparedAt) return false;
  const targets = await context.targets(policy, attempt.request.access);
  return await context.db.transaction(async (tx) => {
    // Both are read again, because another process may be launching the attempt right now.
    const [current, note] = [await getAttempt(tx, attempt.id), readNote(launchNote)];
    if (current?.phase.stage !== "waiting") return true;
    if (!note) return false;
    const target = targets.find(({ id }) => id === note.node);
    const message = `The job has run before, on ${note.node}, although the store has it as queued.`;
    const hint = "The store was put back from an older copy. Read the job's log, and retry it if it did not finish.";
    const known = { roots: fetchedRoots(policy), launchNote, isRecovered: true } as const;
    const trigger: Trigger = target
      ? { kind: "place", placement: { ...note.placement, ...known, target } }
      : { kind: "refuse", error: errorBody("WORKLOAD_INTERRUPTED", message, { hint }) };
    await saveChange(tx, current, { trigger });
    return true;
  });
}

export function pruneLaunchNotes(context: JobContext, policy: Policy): void {
  const folder = folderOf(context, policy);
  for (const { name } of entriesOf(folder)) {
    const writtenAt = statOf(join(folder, name))?.mtime?.getTime() ?? Date.now();
    if (Date.now() - writtenAt > KEPT_MS) removeIfExists(join(folder, name));
  }
}
