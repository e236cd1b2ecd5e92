import { relative } from "node:path";
import { isWithin } from "../../base/paths.ts";
import { formatBytes, formatDuration, numberText, usd } from "../../base/text.ts";
import { inShellWords } from "../../errors/shell_words.ts";
import { LOCAL_USER } from "../../identity/caller.ts";
import type { JobBrief, JobView } from "../../jobs/report/view.ts";
import { errorLines, type Line, type Style, styled, type Text } from "./output.ts";
import { type Cell, table } from "./table.ts";

const STATE_STYLES: Record<string, Style> = {
  succeeded: "green",
  available: "green",
  ready: "green",
  done: "green",
  running: "cyan",
  reserved: "cyan",
  failed: "red",
  process_gone_unknown_outcome: "red",
  unknown_unavailable: "red",
  cancelled: "dim",
  destroyed: "dim",
};

export function stateText(state: string): Text {
  return styled(STATE_STYLES[state] ?? "yellow", state);
}

export function lifecycleText({ job_lifecycle, stop_reason }: Pick<JobBrief, "job_lifecycle" | "stop_reason">): Text {
  return stop_reason === "pruned" ? styled("dim", stop_reason) : stateText(job_lifecycle);
}

export function metricsText(metrics: JobBrief["metrics"]): string {
  return Object.entries(metrics).map(([name, value]) => `${name}=${numberText(value)}`).join(" ");
}

export function argsText(args: string[]): string {
  return args.map((arg) => /^[\w@%+=:,./{}…-]+$/.test(arg) ? arg : JSON.stringify(arg)).join(" ");
}

export function placeText(
  { host, gpu_indices, simulated }: Pick<JobBrief, "host" | "gpu_indices" | "simulated">,
): string {
  return `${host ?? "-"}${gpu_indices.length ? ` GPU ${gpu_indices.join(",")}` : ""}${simulated ? " (simulated)" : ""}`;
}

export function waitingForText(what: string): string {
  return `waiting for ${inShellWords(what)}`;
}

/** Such as " on gpu01 GPU 0". Empty for a job that has no host. */
export function onPlaceText(job: Parameters<typeof placeText>[0]): string {
  return job.host === null ? "" : ` on ${placeText(job)}`;
}

export function nearPath(path: string): string {
  return isWithin(path, Deno.cwd()) ? relative(Deno.cwd(), path) : path;
}

export function sparkline(points: number[], range?: [number, number]): string {
  const [low, high] = range ?? [Math.min(...points), Math.max(...points)];
  const level = (value: number): number => Math.round((7 * (value / 2 - low / 2)) / (high / 2 - low / 2 || 1));
  return points.map((value) => "▁▂▃▄▅▆▇█"[Math.max(0, Math.min(7, level(value)))]).join("");
}

/** Goes before a state. Someone who works alone is not told that all is theirs. */
export function ownerText({ owner }: { owner: string }): string {
  return owner === LOCAL_USER ? "" : `of ${owner} `;
}

/** `title` heads the column of ids. */
export function jobsTable(jobs: JobBrief[], { title = "JOB", width }: { title?: string; width?: number } = {}): Line[] {
  const hasOwners = jobs.some(({ owner }) => owner !== LOCAL_USER);
  return table(
    [title, ...hasOwners ? ["OWNER"] : [], "STATE", "WHERE", "TIME", "WHAT"],
    jobRows(jobs, hasOwners),
    width,
  );
}

function jobRows(jobs: JobBrief[], hasOwners: boolean): Cell[][] {
  return jobs.map((job) => [
    job.job_id,
    ...hasOwners ? [job.owner] : [],
    job.reachable === false ? styled("yellow", `${job.job_lifecycle}?`) : lifecycleText(job),
    placeText(job),
    job.runtime_sec === null ? null : formatDuration(job.runtime_sec),
    [
      job.name && `[${job.name}]`,
      job.script,
      argsText(job.args),
      job.error_code,
      metricsText(job.metrics),
      job.waiting_for && `(${waitingForText(job.waiting_for)})`,
      job.note && `# ${job.note}`,
    ]
      .filter(Boolean).join("  "),
  ]);
}

export function outputsText(
  { outputs, outputs_progress: transfer }: Pick<JobView, "outputs" | "outputs_progress">,
): string {
  return transfer ? `${outputs}: ${formatBytes(transfer.done)} of ${formatBytes(transfer.total)}` : outputs ?? "";
}

export function warningLines(warnings: string[] = []): Line[] {
  return warnings.map((warning) => styled("yellow", inShellWords(warning)));
}

/** What needs a person's attention. */
export function troubleLines(job: JobView): Line[] {
  const errors = [job.error, job.host_error, job.outputs_error].flatMap((error) => error ?? []);
  return [
    ...warningLines(job.warnings),
    ...(job.conflicts ?? []).map((
      { path, kept_as },
    ): Line => [styled("yellow", "conflict"), ` ${path} was kept; the job's version is ${kept_as}`]),
    ...[...new Map(errors.map((error) => [error.message, error])).values()].flatMap((error) => errorLines(error)),
  ];
}

export function jobLines(job: JobView, curves: [name: string, points: number[]][] = []): Line[] {
  const { outcome } = job;
  const rows: [string, Cell | false][] = [
    ["name", job.name],
    ["note", job.note],
    ["owner", job.owner !== LOCAL_USER && job.owner],
    ["script", `${job.script} ${argsText(job.args)}`],
    ["resume args", job.resume_args && argsText(job.resume_args)],
    ["where", job.host !== null && placeText(job)],
    ["machines", job.node_count],
    ["waiting for", job.waiting_for && inShellWords(job.waiting_for)],
    ["after", job.after?.join(", ")],
    ["priority", job.priority],
    ["share", job.share_vram_gb && `${job.share_vram_gb} GB`],
    ["stop reason", job.stop_reason],
    ["time", job.runtime_sec !== null && formatDuration(job.runtime_sec)],
    ["cost", job.cost_usd > 0 && usd(job.cost_usd)],
    ["exit", outcome && (outcome.signal ? `signal ${outcome.signal}` : outcome.exit_code?.toString())],
    ["code", `${job.code_hash.slice(0, 12)}${job.confinement ? `, confinement: ${job.confinement}` : ""}`],
    ["commit", job.commit && `${job.commit.slice(0, 12)}${job.dirty ? ", with changes" : ""}`],
    ["environment", job.environment],
    ["attempt", job.attempt > 1 && job.attempt],
    ["left behind", job.left_behind?.join(", ")],
    ["log", nearPath(job.output.path)],
    ["outputs", `${nearPath(job.output_dir)}${job.outputs ? ` (${outputsText(job)})` : ""}`],
    ...Object.entries(job.metrics).map(([name, value]): [string, string] => {
      const points = curves.find(([curve]) => curve === name)?.[1] ?? [];
      return [name, `${numberText(value).padEnd(9)} ${points.length > 1 ? sparkline(points) : ""}`.trimEnd()];
    }),
    ["…", job.more_metrics && `${job.more_metrics} more; \`gpubroker metrics\` has all`],
  ];
  const shown = rows.flatMap(([label, value]) => value ? [[styled("dim", label), value]] : []);
  return [
    [styled("bold", job.job_id), " ", stateText(job.job_lifecycle)],
    ...table(null, shown, Infinity),
    ...troubleLines(job),
  ];
}

/** Each run's arguments without those that all runs have in the same place. A flag stays with its value. */
export function differingArgs(runs: string[][]): string[][] {
  const differs = (at: number): boolean => runs.some((args) => args[at] !== runs[0][at]);
  const isKept = (arg: string, at: number): boolean => differs(at) || (/^-[^=]*$/.test(arg) && differs(at + 1));
  const kept = runs.map((args) => args.filter(isKept));
  return kept.some(({ length }) => length > 0) ? kept : runs;
}
