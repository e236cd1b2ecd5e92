import { numberText, plural, usd } from "../../base/text.ts";
import { inShellWords } from "../../errors/shell_words.ts";
import {
  bestValueText,
  countsSummary,
  fieldText,
  gpuHoursText,
  localTimeText,
  projectLabel,
} from "../../overview/words.ts";
import type { BestRun } from "../../overview/best.ts";
import type { FailureGroup, Report } from "../../overview/report.ts";
import { type Line, styled } from "./output.ts";
import { clip } from "./table.ts";

const MAX_ENTRIES = 6;
const MAX_WIDTH = 300;

function indented(text: string): Line {
  return clip(`    ${text.replace(/\s+/g, " ")}`, MAX_WIDTH);
}

function section<Entry>(title: string, entries: Entry[], linesOf: (entry: Entry) => Line[]): Line[] {
  if (entries.length === 0) return [];
  const more = entries.length - MAX_ENTRIES;
  return [
    "",
    styled("bold", title),
    ...entries.slice(0, MAX_ENTRIES).flatMap(linesOf),
    ...more > 0 ? [styled("dim", `  and ${more} more, which --html shows`)] : [],
  ];
}

function bestLines(run: BestRun): Line[] {
  const { job_id, name, note, job_lifecycle, average_over, baseline, changed } = run;
  const label = [
    average_over && "over runs such as",
    job_id,
    name && `[${name}]`,
    job_lifecycle !== "succeeded" && `(${job_lifecycle})`,
  ];
  const first = baseline ? `; the first, ${baseline.job_id}, had ${numberText(baseline.value)}` : "";
  return [
    ["  ", styled("green", bestValueText(run).replace(/\s+/g, " ")), `  ${label.filter(Boolean).join(" ")}`],
    indented(`best of ${fieldText(run)}${first}`),
    ...changed.length ? [indented(`with ${changed.join(", ")}`)] : [],
    ...note ? [indented(`# ${note}`)] : [],
  ];
}

function failureLines({ code, count, job_ids, message, hint }: FailureGroup): Line[] {
  return [
    ["  ", styled("red", code), `  ${count > 1 ? `${plural(count, "job")}, the last ` : ""}${job_ids[0]}`],
    indented(message),
    indented(`Next: ${inShellWords(hint)}`),
  ];
}

export function reportLines(report: Report): Line[] {
  const { project, since, gpu_hours, cost_usd, attention, best, failures } = report;
  return [
    [
      styled("bold", projectLabel(project)),
      styled("dim", `${report.owner ? `, the work of ${report.owner},` : ""} since ${localTimeText(since)}`),
    ],
    countsSummary(report),
    `${gpuHoursText(gpu_hours)} GPU hours, ${usd(cost_usd)} on rentals`,
    ...attention.length ? [] : [styled("green", "Nothing needs you.")],
    ...section("Needs you", attention, ({ message, hint }) => [
      styled("yellow", `  ${message.replace(/\s+/g, " ")}`),
      indented(`Next: ${inShellWords(hint)}`),
    ]),
    ...section("Best", best, bestLines),
    ...section(
      "Warnings",
      report.warnings,
      (warning) => [styled("yellow", `  ${inShellWords(warning).replace(/\s+/g, " ")}`)],
    ),
    ...section("Failures", failures, failureLines),
  ];
}
