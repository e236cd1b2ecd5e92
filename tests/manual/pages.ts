/** Reads the manual's pages: their code blocks, links and headings. */
import { join } from "node:path";
import { list, read, REPO } from "../rig/util.ts";

export interface Block {
  /** Such as docs/jobs.md:5. */
  where: string;
  language: string;
  text: string;
  /** From a comment on the line above, such as `<!-- not run: REASON -->`. */
  mark?: "not run" | "output not compared";
}

export interface Page {
  path: string;
  blocks: Block[];
  /** The text outside the code blocks. */
  prose: string;
}

const BLOCK = /^( *)```(.*)\n([^]*?)^\1```$/gm;
const MARK = /<!-- (not run|output not compared): \S.* -->\n$/;

function readPage(path: string): Page {
  const source = read(join(REPO, path));
  const blocks = [...source.matchAll(BLOCK)].map(({ 1: indent, 2: language, 3: text, index }) => {
    const above = source.slice(0, index);
    return {
      where: `${path}:${above.split("\n").length}`,
      language,
      text: text.replace(new RegExp(`^${indent}`, "gm"), ""),
      mark: MARK.exec(above)?.[1] as Block["mark"],
    };
  });
  return { path, blocks, prose: source.replace(BLOCK, "") };
}

const inDocs = list(join(REPO, "docs")).filter((name) => name.endsWith(".md")).map((name) => `docs/${name}`);
export const PAGES = ["README.md", "CONTRIBUTING.md", ...inDocs].map(readPage);

export function blocksIn(...languages: string[]): Block[] {
  return PAGES.flatMap(({ blocks }) => blocks).filter(({ language }) => languages.includes(language));
}

export function linksOf({ prose }: Page): string[] {
  const targets = [...prose.replace(/`[^`]*`/g, "").matchAll(/\]\(([^)\s]+)\)/g)].map(([, target]) => target);
  return targets.filter((target) => !/^https?:/.test(target));
}

/** The anchors that GitHub gives the page's headings. */
export function anchorsOf({ prose }: Page): string[] {
  return [...prose.matchAll(/^#+ (.*)/gm)].map(([, title]) =>
    title.toLowerCase().replace(/[^\p{L}\p{N} _-]/gu, "").replaceAll(" ", "-")
  );
}

export interface Step {
  block: Block;
  command: string;
  /** The lines of output that a `console` block shows after the command. */
  shown: string[];
}

export function stepsOf(block: Block): Step[] {
  const steps: Step[] = [];
  for (const line of block.text.replaceAll("\\\n", "").split("\n").filter((line) => line.trim())) {
    if (block.language === "sh") steps.push({ block, command: line, shown: [] });
    else if (line.startsWith("$ ")) steps.push({ block, command: line.slice(2), shown: [] });
    else steps.at(-1)!.shown.push(line);
  }
  return steps;
}
