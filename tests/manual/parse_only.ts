/** Asks the product's own parsers about an example, without running it. */
import { type Command, CommanderError } from "commander";
import { parse, stringify } from "smol-toml";
import { buildProgram } from "../../src/cli/main.ts";
import { commandsIn } from "../../src/clients/shell_commands.ts";
import { parsePolicy } from "../../src/policy/parse.ts";

/** The arguments of each `gpubroker` in a shell script. */
export function gpubrokerCallsIn(script: string): string[][] {
  return commandsIn(script)
    .map((words) => words.slice(words.findIndex((word) => !/^\w+=/.test(word))))
    .filter(([program]) => program === "gpubroker")
    .map((words) => words.slice(1));
}

function disarm(command: Command): void {
  command.configureOutput({ writeOut() {}, writeErr() {} });
  if (command.commands.length === 0) command.action(() => {});
  command.commands.forEach(disarm);
}

/** Null if the command line is accepted. */
export async function usageErrorOf(args: string[]): Promise<CommanderError | null> {
  const program = await buildProgram((name) => name === args[0]);
  disarm(program);
  try {
    await program.parseAsync(args, { from: "user" });
    return null;
  } catch (error) {
    if (!(error instanceof CommanderError)) throw error;
    return error.exitCode === 0 ? null : error;
  }
}

/** Most examples are a part of a policy, so the required keys are added. Throws if it is invalid. */
export function policyWarningsOf(example: string): string[] {
  const settings = parse(example);
  const text = stringify({
    schema_version: 1,
    nodes: ["localhost", ...Object.keys(settings.hosts ?? {})],
    script_roots: ["."],
    write_roots: ["results"],
    output_roots: ["logs"],
    ...settings,
  });
  return parsePolicy({ path: "/home/me/project/gpubroker.toml", text, hash: "" }).warnings;
}
