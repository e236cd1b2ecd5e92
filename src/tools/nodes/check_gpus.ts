import { z } from "zod";
import { sleep } from "../../base/async.ts";
import { mean, round } from "../../base/collections.ts";
import { liveReservations } from "../../inference/store.ts";
import { reservationKey } from "../../jobs/report/view.ts";
import { atStages } from "../../jobs/store.ts";
import { drainOf, drainText, listDrains } from "../../nodes/drains.ts";
import { surveyNode } from "../../nodes/gpus/availability.ts";
import { overuseOn, overuseText } from "../../nodes/gpus/shares.ts";
import { pageOf } from "../paging.ts";
import { cursor, hosts } from "../parameters.ts";
import { defineTool, type ToolContext } from "../tool.ts";
import { askEach, nodesNamed, simulatedMark, splitAnswers } from "./each_node.ts";

const SAMPLE_GAP_MS = 200;
const MAX_TYPES = 30;

/** By the id under which a job or a reservation of the project holds its GPUs. */
async function ownersOfHolders({ broker: { db, policy } }: ToolContext): Promise<Map<string | undefined, string>> {
  const ref = await policy.ref();
  const [jobs, reservations] = [await atStages(db, ref, ["placed"]), await liveReservations(db, [ref.project])];
  return new Map([
    ...jobs.map(({ jobId, owner }) => [jobId, owner] as const),
    ...reservations.map(({ id, owner }) => [id, owner] as const),
  ]);
}

export const checkGpus = defineTool({
  name: "check_gpus",
  description: "Every GPU with its memory, utilization and availability, and why it is not available. " +
    "A launch finds a free GPU by itself, so this is not needed first.",
  returns:
    "`gpus[]`: `host`, `gpu_index`, `uuid`, `name`, `utilization_avg_pct`, `memory_used_MiB`, `memory_total_MiB`, " +
    "`memory_free_MiB` (null if unknown), `availability` (`available`, `busy`, `reserved`, `unknown_unavailable`), `why`, " +
    "`job_id`, `owner` (for this project's work), `reservation_key`; `clusters[]`: `host`, `partition`, `pending_jobs` (everyone's), and `types[]` with " +
    "`name`, `vram_gb` (null if unknown), `gpu_count`, `gpus_free`; `errors[]`: `host`, `code`, `message`, `hint`",
  scope: "read",
  changes: false,
  input: z.strictObject({
    samples: z.int().positive().default(2).describe("Readings to average. Default 2"),
    threshold: z.int().nonnegative().default(10).describe("Utilization (%) worth a remark on a free GPU. Default 10"),
    hosts,
    cursor,
  }),
  async run({ samples, threshold, ...input }, context) {
    const { settings } = await context.policy();
    const named = await nodesNamed(context, input.hosts);
    const nodes = named.filter(({ runner }) => runner.capabilities.seesGpus);
    const ofClusters = askEach(context, named.filter(({ runner }) => runner.clusterView), async ({ id, runner }) => {
      const view = await runner.clusterView!();
      return [{ host: id, ...view, types: view.types.slice(0, MAX_TYPES) }];
    });
    const drains = await listDrains(context.broker.db);
    const owners = await ownersOfHolders(context);
    const answers = await askEach(context, nodes, async (node) => {
      const drain = drainOf(drains, node.id);
      const readings = [await node.gpus.fresh()];
      const sampleMs = readings[0].finishedAt - readings[0].beganAt + SAMPLE_GAP_MS;
      while (readings.length < samples && Date.now() + 2 * sampleMs < context.deadline) {
        await sleep(SAMPLE_GAP_MS);
        readings.push(await node.gpus.fresh());
      }
      const { gpus } = await surveyNode(node, settings, readings.at(-1)!);
      const overuse = gpus.some(({ holder }) => holder?.shares) ? await overuseOn(node, readings.at(-1)!) : [];
      return gpus.filter(({ allowed, fault }) => allowed || fault).map((gpu) => {
        const use = mean(readings.map(({ gpus }) => gpus.find(({ uuid }) => uuid === gpu.uuid)?.utilization ?? null));
        // An empty GPU can read 100%, so utilization alone never makes one busy.
        const remark = (use ?? 0) > threshold ? `utilization is above ${threshold}%, but nothing holds it` : null;
        const excess = overuse.filter((each) => each.gpu === gpu.uuid).slice(0, 2).map(overuseText);
        return {
          host: node.id,
          gpu_index: gpu.index,
          uuid: gpu.uuid,
          name: gpu.name,
          utilization_avg_pct: use && round(use, 1),
          memory_used_MiB: gpu.used,
          memory_total_MiB: gpu.total,
          memory_free_MiB: gpu.free,
          availability: gpu.availability,
          why: excess.length ? [gpu.why, excess.join(" ")].join(". ") : gpu.why ?? remark,
          job_id: gpu.holder?.job_id ?? null,
          owner: owners.get(gpu.holder?.job_id),
          reservation_key: gpu.holder ? reservationKey(node.id, gpu.index) : undefined,
          ...drain && gpu.availability === "available"
            ? { availability: "busy" as const, why: `its host ${drainText(drain)}` }
            : {},
          ...simulatedMark(node),
        };
      });
    });
    const { rows, errors } = splitAnswers(answers);
    const { items: gpus, next_cursor } = pageOf(rows, input.cursor);
    const { rows: clusters, errors: clusterErrors } = splitAnswers(await ofClusters);
    return { status: "ok", gpus, clusters, errors: [...errors, ...clusterErrors], next_cursor };
  },
});
