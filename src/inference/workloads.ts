import { errorBody } from "../errors/error.ts";
import { findScript } from "../jobs/submit/entry.ts";
import type { RunSpec } from "../nodes/runners/run.ts";
import type { Policy } from "../policy/parse.ts";
import type { Settings } from "../policy/schema.ts";
import { treeOnDisk } from "../workspace/snapshot/code_tree.ts";

const MAX_LEFT_BEHIND = 200;

/** By workload, for those that are scripts: the file, relative to the project. */
export function workloadScripts(policy: Policy): Map<string, string> {
  return new Map(
    Object.entries(policy.settings.workloads).flatMap(([name, { script }]) =>
      script ? [[name, findScript(policy, treeOnDisk(policy.root), script)]] : []
    ),
  );
}

export function workloadsFitting({ workloads }: Settings, vramGb: number): string[] {
  return Object.keys(workloads).filter((name) => (workloads[name].min_vram_gb ?? 0) <= vramGb);
}

/** What the task loop may run. It comes from the approved policy alone: a payload never becomes a command. */
export function workloadTable(
  policy: Policy,
  pythonOf: (workload: string) => string,
  { vramGb, leftBehind }: { vramGb: number; leftBehind: string[] },
): NonNullable<RunSpec["workloads"]> {
  const scripts = workloadScripts(policy);
  const left_behind = leftBehind.slice(0, MAX_LEFT_BEHIND);
  return Object.fromEntries(
    Object.entries(policy.settings.workloads).map(
      ([name, { serve, ready_path, path, max_requests, min_vram_gb = 0 }]) => {
        if (min_vram_gb > vramGb) {
          const { code, message, hint } = errorBody(
            "INSUFFICIENT_VRAM",
            `the workload ${name} needs a GPU of ${min_vram_gb} GB`,
            {
              hint: "Reserve a node whose workloads, in list_nodes, include it.",
            },
          );
          return [name, { refusal: { code, message, hint } }];
        }
        const python = pythonOf(name);
        if (!serve) return [name, { argv: [python, `./${scripts.get(name)}`], left_behind }];
        return [name, {
          argv: serve.map((word) => word.replaceAll("{python}", () => python)),
          ready_path,
          path,
          max_requests,
          left_behind,
        }];
      },
    ),
  );
}
