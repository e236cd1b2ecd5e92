import type { Command } from "commander";
import { splitValues } from "../../../sweeps/expand.ts";
import { countsText } from "../../../sweeps/view.ts";
import { runSweep } from "../../../tools/jobs/run_sweep.ts";
import { parseAssignment, toolFlags } from "../../flags.ts";
import { warningLines } from "../../render/job_text.ts";
import { note } from "../../render/output.ts";
import { sweepLines } from "../../render/sweep_text.ts";
import { withSession } from "../../session.ts";
import { launchInput, mentionWorkingFolder } from "./launch_words.ts";

type Grid = Record<string, string[]>;

function addAxis(text: string, grid: Grid = Object.create(null)): Grid {
  const [key, values] = parseAssignment(text);
  const axis = grid[key] ??= [];
  for (const value of splitValues(values)) axis.push(value);
  return grid;
}

type Space = Record<string, string | string[]>;

function addToSpace(text: string, space: Space = Object.create(null)): Space {
  const [key, values] = parseAssignment(text);
  // A mistyped range must be refused, and not taken for a list of one.
  space[key] = /^(log|uniform|int):|^\w+:[-+.\d][^,]*:[^,]*$|^[-+.\de]+:[-+.\de]+$/i.test(values)
    ? values
    : splitValues(values);
  return space;
}

export function define(command: Command): void {
  command.argument("[script]", "a .py or .sh file under script_roots, or one of allowed_commands").argument(
    "[args...]",
    "for every run; put -- before them",
  )
    .option(
      "--grid <key=a,b>",
      "an axis. --lr=1,2 gives `--lr 1`; lr=1,2 gives `lr=1`, unless an argument holds {lr} (repeatable)",
      addAxis,
    )
    .option(
      "--space <key=range>",
      "random search: lr=log:1e-5:1e-2, p=uniform:0:0.5, depth=int:2:12 or opt=adam,sgd. Keys are as in --grid (repeatable)",
      addToSpace,
    )
    .option("--runs <json>", 'instead of --grid: a list of argument lists, such as [["a"], ["b"]]')
    .option("--detach", "return at once, which is the default");
  const flags = toolFlags(command, runSweep, { omit: ["script_path", "args", "grid", "space", "runs", "queue"] });
  withSession(command, async (session) => {
    const { grid, space, runs } = command.opts();
    const parseRuns = (): unknown => {
      try {
        return runs && JSON.parse(runs);
      } catch {
        command.error("error: --runs must be JSON");
      }
    };
    mentionWorkingFolder(session);
    const sweep = await session.call(runSweep, {
      ...launchInput(command, flags()),
      grid,
      space,
      runs: parseRuns(),
    });
    if (!session.json && sweep.state !== "active") note(...await sweepLines(session, sweep));
    else if (!session.json) {
      note(...warningLines(sweep.warnings), `${countsText(sweep)}. \`gpubroker wait ${sweep.sweep_id}\` follows it.`);
    }
    session.report(sweep, () => [sweep.sweep_id]);
  });
}
