import type { ProjectRef } from "../../policy/source.ts";
import type { Queries } from "../../store/db.ts";
import { type Attempt, OWNER_LIMIT, PROJECT_LIMIT, type Waiting } from "../attempt.ts";
import { type RecentUse, recentUse } from "./recent_use.ts";
import { countAttempts, IN_ORDER, POSITION, priorityOffset, tierOf } from "./rows.ts";

/** Who stands ahead of whom in the line. */

const MAX_SPEAKERS = 1000;
/** A checkout whose queue nobody has advanced for this long has no keeper, and its jobs hold up no others. */
const UNTENDED_MS = 30_000;

export type PlaceInLine = Pick<Attempt, "owner" | "position" | "seq">;

/** Priority comes first, then the owner with the least recent GPU time, then the order of submission. */
export function compareInLine(use: RecentUse, a: PlaceInLine, b: PlaceInLine): number {
  return tierOf(a.position) - tierOf(b.position) || (use.get(a.owner) ?? 0) - (use.get(b.owner) ?? 0) ||
    a.position - b.position || a.seq - b.seq;
}

/** Behind every job but those of low priority. */
export const END_OF_LINE = { position: priorityOffset({ priority: "low" }), seq: 0, sweepId: null, owner: "" };

/**
 * From 1, among the attempts of all projects that are in line. Other owners are taken to get one turn for each of this
 * owner's, because how long their jobs will run is not known.
 */
export async function numberInLine(db: Queries, attempt: Attempt): Promise<number> {
  const { owner, position, seq, request } = attempt;
  const [inLine, offset] = ["stage = 'waiting' AND is_parked = 0", priorityOffset(request)];
  const moreUrgent = await countAttempts(db, `${inLine} AND priority_offset < ?`, [offset]);
  const ofOwner = `${inLine} AND priority_offset = ? AND owner = ?`;
  const ownAhead = await countAttempts(db, `${ofOwner} AND ${POSITION} < ?`, [offset, owner, position]) +
    await countAttempts(db, `${ofOwner} AND ${POSITION} = ? AND seq < ?`, [offset, owner, position, seq]);
  const others = await db.query<PlaceInLine & { count: number }>(
    ["<", ">"].map((side) =>
      `SELECT owner, COUNT(*) AS count, MIN(${POSITION}) AS position, MIN(seq) AS seq FROM attempts
       WHERE ${inLine} AND priority_offset = ? AND owner ${side} ? GROUP BY owner`
    ).join(" UNION ALL "),
    [offset, owner, offset, owner],
  );
  const use: RecentUse = others.length ? await recentUse(db) : new Map();
  let ahead = moreUrgent + ownAhead;
  for (const other of others) ahead += Math.min(other.count, ownAhead + Number(compareInLine(use, other, attempt) < 0));
  return ahead + 1;
}

interface Speaker extends PlaceInLine {
  project: string;
  policy_path: string;
  phase: string;
}

/**
 * What the attempts further ahead in the line are waiting for, in every project. With `afterSeq`, only the newer ones.
 * `served` has the `seq` of those that have found their GPUs, although the store does not say so yet.
 */
export async function spokenFor(
  db: Queries,
  asker: ProjectRef & PlaceInLine & Pick<Attempt, "sweepId">,
  { afterSeq = 0, served }: { afterSeq?: number; served?: ReadonlyMap<number, unknown> } = {},
): Promise<Set<string>> {
  const { project, policyPath, owner, position, seq, sweepId } = asker;
  const [now, tendedAfter] = [Date.now(), Date.now() - UNTENDED_MS];
  // A sweep orders its own runs, so only one that is being started is ahead of the others.
  const speakers = await db.query<Speaker>(
    `SELECT project, policy_path, phase, owner, seq, ${POSITION} AS position FROM attempts
     WHERE in_line = 1 AND (owner <> ? OR (${POSITION}, seq) < (?, ?)) AND seq + 0 > ?
     AND (COALESCE(sweep_id, '') <> ? OR claimed_until > ?)
     AND (policy_path = ? OR created_at > ? OR policy_path IN (SELECT policy_path FROM tended_queues WHERE at > ?))
     ${IN_ORDER} LIMIT ?`,
    [owner, position, seq, afterSeq, sweepId ?? "none", now, policyPath, tendedAfter, tendedAfter, MAX_SPEAKERS],
  );
  const use: RecentUse = speakers.some((speaker) => speaker.owner !== owner) ? await recentUse(db) : new Map();
  return new Set(
    speakers.filter((speaker) => !served?.has(speaker.seq) && compareInLine(use, speaker, asker) < 0).flatMap(
      (speaker) => {
        const { wants }: Waiting = JSON.parse(speaker.phase);
        const sharesProject = speaker.project === project || speaker.policy_path === policyPath;
        const sharesLimit = { [PROJECT_LIMIT]: sharesProject, [OWNER_LIMIT]: sharesProject && speaker.owner === owner };
        return wants.filter((wanted) => sharesLimit[wanted as keyof typeof sharesLimit] ?? true);
      },
    ),
  );
}
