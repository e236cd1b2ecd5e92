/** The text of docs/commands.md, read from the same definitions that parse the command line. */
import type { Command, Option } from "commander";
import { COMMANDS } from "../src/cli/command_table.ts";
import { buildProgram } from "../src/cli/main.ts";

/** Nearly every command has these, so the page's introduction explains them once. */
const COMMON_FLAGS = ["--config", "--json"];

/** Keeps help text from being read as Markdown, or as the end of a table's cell. */
function escaped(text: string): string {
  return text.replace(/`[^`]*`|[*<]/g, (found) => found.length === 1 ? `\\${found}` : found).replaceAll("|", "\\|");
}

function row(name: string, sentences: string[]): string {
  const meaning = sentences.filter(Boolean).map((sentence) => sentence.replace(/\.$/, "")).join(". ");
  return `| \`${name.replaceAll("|", "\\|")}\` | ${escaped(meaning)} |`;
}

function flagRow({ flags, description, argChoices, defaultValue }: Option): string {
  const choices = argChoices ? `One of ${argChoices.map((choice) => `\`${choice}\``).join(", ")}` : "";
  const hasDefault = typeof defaultValue === "string" || typeof defaultValue === "number";
  return row(flags, [description.trim(), choices, hasDefault ? `Default: \`${defaultValue}\`` : ""]);
}

/** The usage line, and a table of the arguments and flags. */
function usageOf(command: Command): string[] {
  const flags = command.options.filter(({ hidden }) => !hidden);
  const isCommon = ({ long = "" }: Option): boolean => COMMON_FLAGS.includes(long);
  const described = command.registeredArguments.filter(({ description }) => description);
  const rows = [
    ...described.map((argument) => row(argument.name(), [argument.description])),
    ...flags.filter((flag) => !isCommon(flag)).map(flagRow),
  ];
  const common = flags.filter(isCommon).map(({ long }) => `\`${long}\``).join(" and ");
  const usage = `Usage: \`${command.createHelp().commandUsage(command)}\`.`;
  const paragraphs = [common ? `${usage} It takes ${common}.` : usage];
  if (rows.length) paragraphs.push(["| Argument or flag | Meaning |", "|---|---|", ...rows].join("\n"));
  return paragraphs;
}

function summaryOf(command: Command): string {
  return `${escaped(command.description().replace(/\.$/, ""))}.`;
}

function commandSection(command: Command, example: string): string[] {
  const opening = [`### ${command.name()}`, summaryOf(command), `\`\`\`sh\ngpubroker ${example}\n\`\`\``];
  if (command.commands.length === 0) return [...opening, ...usageOf(command)];
  const parts = command.commands.flatMap((part) => [
    `#### ${command.name()} ${part.name()}`,
    summaryOf(part),
    ...usageOf(part),
  ]);
  return [...opening, ...parts];
}

export async function commandReference(): Promise<string> {
  const program = await buildProgram(() => true);
  const index = ["| For | Commands |", "|---|---|"];
  const sections: string[] = [];
  for (const [group, commands] of Object.entries(COMMANDS)) {
    const title = group.replace(/:$/, "");
    index.push(`| ${title} | ${Object.keys(commands).map((name) => `[\`${name}\`](#${name})`).join(", ")} |`);
    sections.push(`## ${title}`);
    for (const command of program.commands.filter((command) => command.name() in commands)) {
      sections.push(...commandSection(command, commands[command.name()].example));
    }
  }
  return `\n${[index.join("\n"), ...sections].join("\n\n")}\n`;
}
