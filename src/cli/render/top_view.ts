import { sum } from "../../base/collections.ts";
import { plural, usd } from "../../base/text.ts";
import type { RentalView } from "../../cloud/view.ts";
import type { JobBrief } from "../../jobs/report/view.ts";
import type { checkGpus } from "../../tools/nodes/check_gpus.ts";
import { memoryText } from "../commands/nodes/gpus.ts";
import { clusterLines } from "./cluster_text.ts";
import { jobsTable, sparkline, stateText } from "./job_text.ts";
import { type Line, styled } from "./output.ts";
import { rentalLines } from "./rental_text.ts";
import { type Cell, clip, table } from "./table.ts";
import { type JobDetail, jobDetailLines, type Size } from "./top_job.ts";

export type HostReading = Pick<Awaited<ReturnType<typeof checkGpus.run>>, "gpus" | "clusters" | "errors">;

export interface Dashboard {
  /** Null until a host's first answer. */
  hosts: Map<string, HostReading | null>;
  /** Utilization by GPU uuid, oldest first. */
  history: Map<string, number[]>;
  jobs: JobBrief[];
  queue: JobBrief[];
  queued: number;
  rentals: RentalView[];
  trouble?: string;
  /** The id of the job that the keys act on. */
  selected?: string;
  /** Set while the selected job's page is shown. */
  detail?: JobDetail;
  /** The job that `y` would stop. */
  stopping?: JobBrief;
  /** What became of the last stop. */
  said?: string;
}

const ROWS_ABOVE_SELECTED = 2;

const shortId = (text: string): string => text.replace(/job-\d{8}T\d{6}Z-/g, "");

function gpuLines({ hosts, history }: Dashboard, columns: number): Line[] {
  const samples = columns >= 140 ? 30 : 8;
  const rows = [...hosts].flatMap(([host, reading]): Cell[][] =>
    (reading?.gpus ?? []).map((gpu) => [
      host,
      gpu.gpu_index,
      columns >= 140 ? gpu.name : gpu.name.replace(/NVIDIA |GeForce |Tesla /g, "").slice(0, 10),
      gpu.utilization_avg_pct === null ? null : `${Math.round(gpu.utilization_avg_pct)}%`,
      styled("cyan", sparkline((history.get(gpu.uuid) ?? []).slice(-samples), [0, 100]).padStart(samples)),
      memoryText(gpu.memory_used_MiB, gpu.memory_total_MiB),
      gpu.availability === "available"
        ? stateText("available")
        : styled(gpu.job_id ? "cyan" : "yellow", shortId(gpu.why ?? "").replace("held by ", "")),
    ])
  );
  const silent = [...hosts].flatMap(([host, reading]): Line[] =>
    reading
      ? reading.errors.map(({ code, message }) => styled("red", `${code} ${message.replace(/\s+/g, " ")}`))
      : [styled("dim", `${host}: connecting`)]
  );
  const [header, ...lines] = table(["HOST", "#", "GPU", "USE", "HISTORY", "MEMORY", "HOLDER"], rows, columns);
  return rows.length ? [header, ...silent, ...lines] : silent;
}

function jobSection(title: string, all: JobBrief[], { selected }: Dashboard, columns: number): Line[] {
  // The list starts near the selected job, which would otherwise be cut off in a long one.
  const jobs = all.slice(Math.max(0, all.findIndex(({ job_id }) => job_id === selected) - ROWS_ABOVE_SELECTED));
  // On a narrow screen the metrics matter more than the arguments.
  const shown = jobs.map((job) => ({
    ...job,
    job_id: `${job.job_id === selected ? ">" : " "} ${shortId(job.job_id)}`,
    ...(columns >= 140 ? {} : { args: [], script: job.script.split("/").at(-1)! }),
  }));
  return jobs.length ? jobsTable(shown, { title: `  ${title}`, width: columns }) : [];
}

/** Gives each section a line in turn until the screen is full, so that a long one cannot crowd the others out. */
function shareRows(sections: Line[][], rows: number): Line[] {
  const heights = sections.map(() => 0);
  for (let left = rows - sections.length, isGrowing = true; isGrowing;) {
    isGrowing = false;
    for (const [index, { length }] of sections.entries()) {
      if (left <= 0 || heights[index] === length) continue;
      [heights[index], left, isGrowing] = [heights[index] + 1, left - 1, true];
    }
  }
  return sections.flatMap((lines, index) => {
    const height = heights[index];
    return [
      "",
      ...(height === lines.length
        ? lines
        : [...lines.slice(0, Math.max(0, height - 1)), styled("dim", `… ${lines.length - height + 1} more`)]),
    ];
  });
}

function overviewLines(board: Dashboard, { columns, rows }: Size): Line[] {
  const gpus = [...board.hosts.values()].flatMap((reading) => reading?.gpus ?? []);
  const clusters = [...board.hosts.values()].flatMap((reading) => reading?.clusters ?? []);
  const types = clusters.flatMap(({ types }) => types);
  const total = gpus.length + sum(types.map(({ gpu_count }) => gpu_count));
  const free = gpus.filter(({ availability }) => availability === "available").length +
    sum(types.map(({ gpus_free }) => gpus_free));
  const hourly = sum(board.rentals.map(({ cost_per_hour }) => cost_per_hour));
  const facts = [
    `${free} of ${plural(total, "GPU")} free`,
    `${board.jobs.filter(({ job_lifecycle }) => job_lifecycle === "running").length} running`,
    `${board.queued} queued`,
    ...(hourly ? [`${usd(hourly)} an hour`] : []),
  ];
  const sections = [
    board.trouble ? [styled("red", board.trouble.replace(/\s+/g, " "))] : [],
    gpuLines(board, columns),
    clusterLines(clusters, columns),
    jobSection("JOB", board.jobs, board, columns),
    jobSection("QUEUE", board.queue, board, columns),
    board.rentals.flatMap(rentalLines),
  ].filter(({ length }) => length);
  const title = [styled("bold", "gpubroker"), `  ${facts.join(", ")}`];
  return [title, ...shareRows(sections, rows - 1)];
}

function footer({ stopping, said, detail }: Dashboard): Line {
  if (stopping) return styled("yellow", `Stop ${shortId(stopping.job_id)}? y stops it, any other key does not`);
  if (said) return styled("yellow", shortId(said));
  return styled(
    "dim",
    detail ? "m next metric  s stop  Esc back  q quit" : "↑↓ select  Enter log and curve  s stop  q quit",
  );
}

export function drawDashboard(board: Dashboard, { columns, rows }: Size): Line[] {
  const room = { columns, rows: Math.max(0, rows - 1) };
  const lines = board.detail ? jobDetailLines(board.detail, room) : overviewLines(board, room);
  const body = Array.from({ length: room.rows }, (_, row) => lines[row] ?? "");
  return [...body, footer(board)].map((line) => clip(line, columns));
}
