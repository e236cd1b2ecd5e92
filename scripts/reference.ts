/** Writes the generated pages under docs/. With `--check`, fails if they are out of date instead. */
import { readTextIfExists } from "../src/base/paths.ts";
import { CODES } from "../src/errors/codes.ts";
import { TOOLS } from "../src/tools/all.ts";
import { inputSchemaOf } from "../src/tools/input_schema.ts";
import type { AnyTool } from "../src/tools/tool.ts";
import { commandReference } from "./command_reference.ts";

const MARK = "<!-- Below this line, `deno task docs` writes the page from the source. -->\n";

function toolSection(tool: AnyTool): string {
  const { properties, required = [] } = inputSchemaOf(tool);
  const rows = Object.entries(properties).map(([name, { type = "any", enum: choices, description = "" }]) =>
    `| \`${name}\`${required.includes(name) ? " (required)" : ""} | ${
      choices?.map((choice) => `\`${choice}\``).join(", ") ?? type
    } | ${description} |\n`
  );
  const where = tool.localOnly ? "Not available over HTTP." : `Token scope: \`${tool.changes ? tool.scope : "read"}\`.`;
  const table = rows.length ? `| Parameter | Type | Notes |\n|---|---|---|\n${rows.join("")}\n` : "";
  return `\n### ${tool.name}\n\n${tool.description} ${where}\n\n${table}Result: ${tool.returns}.\n`;
}

const codeRows = Object.entries(CODES).map(([code, { retryable, meaning }]) =>
  `| \`${code}\` | ${retryable ? "yes" : "no"} | ${meaning} |\n`
);
const PAGES = {
  "docs/commands.md": await commandReference(),
  "docs/tools.md": TOOLS.map(toolSection).join(""),
  "docs/errors.md": `\n| Code | Retryable | Meaning |\n|---|---|---|\n${codeRows.join("")}`,
};

for (const [path, generated] of Object.entries(PAGES)) {
  const current = readTextIfExists(path) ?? "";
  const wanted = current.split(MARK)[0] + MARK + generated;
  if (!Deno.args.includes("--check")) Deno.writeTextFileSync(path, wanted);
  else if (current !== wanted) throw new Error(`${path} is out of date. Run \`deno task docs\`.`);
}
