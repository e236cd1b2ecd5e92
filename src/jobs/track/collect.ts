import { formatBytes, shorten } from "../../base/text.ts";
import type { BrokerError } from "../../errors/error.ts";
import type { Collected, LeftOut } from "../../nodes/channel/replies/files.ts";
import type { Node } from "../../nodes/node.ts";
import type { OwnFiles } from "../../nodes/runners/run.ts";
import type { Db } from "../../store/db.ts";
import { noRoom } from "../../workspace/sync/room.ts";
import { type Attempt, type Placement, placementOf } from "../attempt.ts";
import { saveOwnFiles } from "../own_files.ts";
import { latestAttempt } from "../store.ts";

export interface Collection {
  /** Folders in the output folder that hold no file, and that a fetch therefore does not make. */
  emptyFolders: string[];
  warnings: string[];
  /** Once the job has ended: exactly its own files. */
  finalFiles?: OwnFiles;
  /** Why some of them are not in the output folder yet. */
  failure?: BrokerError;
}

const MAX_NAMED = 3;

/** Names the first few entries that did not come home, each with its reason. */
export function leftOutText(entries: LeftOut[], count = entries.length): string {
  const named = entries.slice(0, MAX_NAMED).map(({ path, reason }) => {
    const shown = path.length > 80 ? `${path.slice(0, 60)}…${path.slice(-19)}` : path;
    return `${shown.toWellFormed()} (${reason})`;
  });
  return `${named.join(", ")}${count > named.length ? ` and ${count - named.length} more` : ""} did not come home.`;
}

export const MEND_AND_FETCH = "Mend that there, and run `gpubroker fetch`.";

/** When a node requeues a job, the next attempt goes on in the same folder. */
async function momentOf(db: Db, attempt: Attempt): Promise<"running" | "requeue" | "end"> {
  if (attempt.phase.stage !== "over") return "running";
  const latest = (await latestAttempt(db, attempt.jobId))!;
  const isShared = latest.number > attempt.number &&
    placementOf(latest)?.folder?.owner === placementOf(attempt)!.folder!.owner;
  return isShared ? "requeue" : "end";
}

function warningsOf(collected: Collected, { target, tree }: Placement): string[] {
  const { kept, clashes = [], unreadable = [], old_checkpoints = [] } = collected;
  const named = (paths: string[]): string => paths.map((path) => shorten(path, 60).toWellFormed()).join(", ");
  // A receipt of an earlier version has no reasons.
  const left = collected.left ?? unreadable.map((path) => ({ path: path || ".", reason: "unreadable" }));
  const whereLeft = ` ${
    target.kind === "rental" ? "Until the rental ends" : "For seven days"
  } it stays on ${target.id} in ${tree}. ${MEND_AND_FETCH}`;
  return [
    old_checkpoints.length > 0 &&
    `The job read ${named(old_checkpoints)} from your checkout. If it should not have started from that, move it away.`,
    kept &&
    `${formatBytes(kept.bytes)} that fetch_exclude names stay on ${target.id} for seven days, in ${kept.folder}.`,
    clashes.length > 0 &&
    `The job wrote ${
      named(clashes)
    } in both its working folder and its output folder. The first is in working_folder/.`,
    left.length > 0 && leftOutText(left, collected.left_count) + (unreadable.length ? whereLeft : ""),
  ].filter((warning) => typeof warning === "string");
}

/** Has the host put the job's own files in its output folder. Null if the working folder is gone without that. */
export async function collectOwnFiles(
  db: Db,
  node: Node,
  attempt: Attempt,
  { again = false },
): Promise<Collection | null> {
  const placement = placementOf(attempt)!;
  if (!placement.folder || attempt.phase.stage === "waiting" || !attempt.phase.started) {
    return { emptyFolders: [], warnings: [] };
  }
  const moment = await momentOf(db, attempt);
  const reported = moment === "end" && !again ? node.ends.take(placement.runId, "collected") : null;
  const collected = reported ?? await node.link.request("collect", { id: placement.runId, moment, again });
  if (!collected) return null;
  // Recorded before any of the files is fetched, so that none can be at home and not on the list.
  const files = { own: collected.own, deleted: collected.deleted ?? {} };
  await saveOwnFiles(db, attempt, files, { isFinal: false });
  const emptyFolders = Object.keys(collected.own).filter((path) => path.endsWith("/"));
  const fullDisk = placement.workspace
    ? `the disk of ${node.id} is full, which \`gpubroker clean\` may mend`
    : `the disk of ${attempt.request.outputDir} is too full`;
  return {
    finalFiles: moment === "end" ? files : undefined,
    emptyFolders: moment === "running" ? [] : emptyFolders,
    warnings: warningsOf(collected, placement),
    failure: collected.without_room ? noRoom(...collected.without_room, fullDisk) : undefined,
  };
}
