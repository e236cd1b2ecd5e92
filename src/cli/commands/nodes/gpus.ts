import type { Command } from "commander";
import { LOCAL_USER } from "../../../identity/caller.ts";
import { checkGpus } from "../../../tools/nodes/check_gpus.ts";
import { toolFlags } from "../../flags.ts";
import { clusterLines } from "../../render/cluster_text.ts";
import { stateText } from "../../render/job_text.ts";
import { errorLines } from "../../render/output.ts";
import { mentionRentals } from "../../render/rental_text.ts";
import { table } from "../../render/table.ts";
import { withSession } from "../../session.ts";

export function memoryText(usedMib: number | null, totalMib: number | null): string {
  const gib = (mib: number | null, digits: number): string => mib === null ? "?" : (mib / 1024).toFixed(digits);
  return `${gib(usedMib, 1)}/${gib(totalMib, 0)} GiB`;
}

export function define(command: Command): void {
  const flags = toolFlags(command, checkGpus);
  withSession(command, async (session) => {
    await mentionRentals(session);
    session.report(await session.callForAll(checkGpus, flags(), "gpus"), ({ gpus, clusters, errors }) => [
      ...gpus.length === 0 && clusters.length ? [] : table(
        ["HOST", "GPU", "NAME", "USE", "MEMORY", "STATE", ""],
        gpus.map((gpu) => [
          gpu.host,
          gpu.gpu_index,
          gpu.name,
          gpu.utilization_avg_pct === null ? null : `${Math.round(gpu.utilization_avg_pct)}%`,
          memoryText(gpu.memory_used_MiB, gpu.memory_total_MiB),
          stateText(gpu.availability),
          [gpu.why, gpu.owner && gpu.owner !== LOCAL_USER && `for ${gpu.owner}`].filter(Boolean).join(" "),
        ]),
      ),
      ...clusterLines(clusters),
      ...errors.flatMap(errorLines),
    ]);
  });
}
