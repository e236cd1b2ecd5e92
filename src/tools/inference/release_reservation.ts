import { z } from "zod";
import { quote } from "../../base/text.ts";
import { BrokerError, errorBody } from "../../errors/error.ts";
import { reservationsNamed } from "../../inference/listing.ts";
import { modelNames } from "../../inference/models/model.ts";
import { release } from "../../inference/release.ts";
import { recordFailure, type Reservation } from "../../inference/store.ts";
import { dropEndedHolds } from "../../jobs/schedule/limits.ts";
import { id } from "../parameters.ts";
import { defineTool, type ToolContext } from "../tool.ts";

interface Released {
  reservation_id: string;
  node_id: string | null;
  /** "ending" still has its GPUs, and "starting" has none yet. */
  status: "released" | "ending" | "starting";
}

async function releaseOne(
  { broker, deadline }: ToolContext,
  { id, target, expiresAt }: Reservation,
): Promise<Released> {
  const known = { reservation_id: id, node_id: target?.id ?? null };
  if (!target) return { ...known, status: "starting" };
  if (expiresAt === null) return { ...known, status: "released" };
  const ended = errorBody("RESERVATION_EXPIRED", "Someone released the model while it was loading.", {
    hint: "The next request starts it again.",
  });
  await recordFailure(broker.db, id, ended);
  const isFree = await release(broker, broker.fleet.node(target), id, deadline);
  return { ...known, status: isFree ? "released" : "ending" };
}

/** Unlike release_node, it needs no handle. */
export const releaseReservation = defineTool({
  name: "release",
  description: "End a reservation, or every replica of a model.",
  returns: "`reservations[]`: `reservation_id`, `node_id`, `status`",
  scope: "run",
  changes: true,
  input: z.strictObject({ reservation_id: id }),
  subjects: { reservation_id: { kinds: ["reservation"], use: "change" } },
  async run({ reservation_id: named }, context) {
    const found = await reservationsNamed(context.broker, named);
    if (found.length === 0 && !modelNames(await context.policy()).includes(named)) {
      throw new BrokerError("JOB_NOT_FOUND", `This project has no reservation or model ${quote(named)}.`, {
        hint: "`gpubroker reservations` shows the ids.",
      });
    }
    // A model's name stands only for the replicas that it has now. One may have ended by itself, unseen.
    if (found[0]?.workload === named) await dropEndedHolds(context.broker, found[0].project);
    const meant = (await reservationsNamed(context.broker, named))
      .filter(({ workload, expiresAt, isStarting }) => workload !== named || expiresAt !== null || isStarting);
    return { reservations: await Promise.all(meant.map((reservation) => releaseOne(context, reservation))) };
  },
});
