import { cluster } from "./cluster.ts";
import { diagnosis } from "./diagnosis.ts";
import { editLoop, preload } from "./edits.ts";
import { environments } from "./environments.ts";
import { following } from "./following.ts";
import { halving } from "./halving.ts";
import { fetch, manyHosts } from "./hosts.ts";
import { http, inference } from "./inference.ts";
import { manyUsers, remoteFetch, remoteLaunch } from "./lab.ts";
import { largeProject, launch, postgres } from "./launch.ts";
import type { Figure } from "./measure.ts";
import { models, modelsMemory } from "./models.ts";
import { dashboard, report } from "./morning.ts";
import { dependents, longLines } from "./queues.ts";
import { readers } from "./readers.ts";
import { rentalRequests, rentalStart } from "./rentals.ts";
import { start } from "./start.ts";
import { history, otherQueues, submission, utilization } from "./sweeps.ts";
import { workspaces } from "./workspaces.ts";

const BENCHMARKS: Record<string, () => Promise<Figure[]>> = {
  start,
  launch,
  editLoop,
  preload,
  postgres,
  largeProject,
  environments,
  manyHosts,
  fetch,
  workspaces,
  following,
  readers,
  diagnosis,
  http,
  inference,
  models,
  modelsMemory,
  submission,
  history,
  report,
  dashboard,
  utilization,
  otherQueues,
  dependents,
  longLines,
  halving,
  cluster,
  rentalStart,
  rentalRequests,
  remoteLaunch,
  remoteFetch,
  manyUsers,
};

function row({ what, ours, baseline, unit, atMost, atLeast }: Figure): string {
  const shown = (value: number): string => `${Number(value.toPrecision(3)).toLocaleString("en-US")} ${unit}`;
  const judged = baseline ? ours / baseline : ours;
  const bound = atMost ?? atLeast;
  const verdict = judged <= (atMost ?? Infinity) && judged >= (atLeast ?? 0) ? "met" : "MISSED";
  const target = bound === undefined ? "" : `${atMost ? "≤" : "≥"} ${bound}${baseline ? "×" : ` ${unit}`}, ${verdict}`;
  return `| ${what} | ${shown(ours)} | ${baseline ? shown(baseline) : ""} | ${
    baseline ? `${judged.toFixed(2)}×` : ""
  } | ${target} |`;
}

const unknown = Deno.args.find((name) => !(name in BENCHMARKS));
if (unknown) throw new Error(`There is no benchmark ${unknown}. There are: ${Object.keys(BENCHMARKS).join(", ")}`);
console.log("| What | gpubroker | Baseline | Ratio | Target |\n|---|--:|--:|--:|---|");
for (const name of Deno.args.length ? Deno.args : Object.keys(BENCHMARKS)) {
  for (const figure of await BENCHMARKS[name]()) console.log(row(figure));
}
