import { shorten } from "../../base/text.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import type { Built } from "../../nodes/channel/replies/environment.ts";
import { runChore } from "../../nodes/chore.ts";
import { fail, type Finding, pass, skip } from "../../nodes/finding.ts";
import type { Node } from "../../nodes/node.ts";
import type { Policy } from "../../policy/parse.ts";
import { policyVariables } from "../../policy/variables.ts";
import { NodeEnvironment } from "../../workspace/environment/build.ts";
import { findPython } from "../../workspace/interpreter.ts";
import type { StageServices } from "../../workspace/stage.ts";
import { type Check, check } from "./check.ts";
import type { EntryScript } from "./imports.ts";
import findMissing from "../../onhost/environment/imports.py" with { type: "text" };

/** Checks that a node has the packages that the project's scripts import. */

export interface Project {
  services: StageServices;
  policy: Policy;
  scripts: EntryScript[];
  /** Taken once for all nodes, and only if one needs it. */
  snapshot(): Promise<{ id: string }>;
  /** Builds the environment where it is missing, and is told how far that is. */
  build?: (progress: string) => void;
}

export interface Interpreter {
  python: string;
  environments?: string[];
}

const MAX_NAMED = 6;

async function checkImports(
  node: Node,
  { policy }: Project,
  interpreter: Interpreter,
  scripts: EntryScript[],
): Promise<Finding> {
  const { preload, environment } = policy.settings;
  // With an environment for each script, not all of them need have what is preloaded.
  const preloaded = environment?.file === "script" ? [] : preload.map((module) => module.split(".")[0]);
  const importers = [...scripts, { path: "the policy's preload", imports: preloaded }];
  const names = [...new Set(importers.flatMap(({ imports }) => imports))];
  if (names.length === 0) return skip("no script under script_roots imports a package");
  const { plain, secrets } = policyVariables(policy.settings, node.id);
  const chore = {
    ...interpreter,
    argv: [interpreter.python, "-c", findMissing, ...names],
    cwd: "/",
    env: plain,
    modules: node.runner.modules,
  };
  const { outcome, log } = await runChore(node, chore, secrets);
  const lastLine = log.trim().split("\n").at(-1)!;
  if (outcome.exit_code !== 0) return fail(`${interpreter.python} failed: ${shorten(lastLine, 300)}`);
  const missing: string[] = JSON.parse(lastLine);
  if (missing.length === 0) return pass("the scripts' imports resolve");
  const named = missing.slice(0, MAX_NAMED).map((name) =>
    `${name} (${importers.find(({ imports }) => imports.includes(name))!.path})`
  );
  const next = interpreter.environments
    ? "Add the packages to what [environment] names."
    : "Install the packages there, or have hosts build the policy's [environment].";
  return fail(`${interpreter.python} lacks ${named.join(", ")}${missing.length > MAX_NAMED ? ", …" : ""}. ${next}`, {
    code: "PYTHON_MODULE_MISSING",
    missing: missing.join(" "),
  });
}

/** The environment if it is built, and otherwise what there is to say of it. */
async function findBuilt(environment: NodeEnvironment, { build }: Project): Promise<Built | Finding> {
  const state = build ? await environment.finish(Infinity, build) : await environment.state();
  if (state.state === "ready") return state;
  if (state.state === "building") return skip(`waiting for ${environment.progressText(state)}`);
  const failure = environment.failureSince(state, 0);
  if (failure) throw failure;
  return skip("not built yet; the first job builds it, and so does `gpubroker doctor --build`");
}

/** The scripts by the environment that they run in. The key null stands for a Python that the node has. */
async function byEnvironment(node: Node, project: Project): Promise<[NodeEnvironment | null, EntryScript[]][]> {
  const { services, policy, scripts } = project;
  const settings = policy.settings.environment;
  if (!settings) return [[null, scripts]];
  const { id: snapshotId } = await project.snapshot();
  const of = (entry: string | null): Promise<NodeEnvironment | null> =>
    NodeEnvironment.of(services, policy, node, { settings, snapshotId, entry });
  if (settings.file !== "script" || scripts.length === 0) return [[await of(null), scripts]];
  const found = await Promise.all(scripts.map(({ path, hasHeader }) => hasHeader ? of(path) : null));
  return [...Map.groupBy(scripts.keys(), (index) => found[index]?.key).values()]
    .map((indices) => [found[indices[0]], indices.map((index) => scripts[index])]);
}

/** `interpreter` is one that jobs get, if the node has it yet. */
export async function checkInterpreter(
  node: Node,
  project: Project,
  isShared: boolean,
): Promise<{ checks: Check[]; interpreter?: Interpreter }> {
  const result: { checks: Check[]; interpreter?: Interpreter } = { checks: [] };
  const add = async (name: string, find: () => Finding | Promise<Finding>): Promise<void> => {
    result.checks.push(await check(name, node.id, find));
  };
  const addImports = (interpreter: Interpreter, scripts: EntryScript[]): Promise<void> => {
    result.interpreter ??= interpreter;
    return add("imports", () => checkImports(node, project, interpreter, scripts));
  };
  const groups = await orError(byEnvironment(node, project));
  if (groups instanceof BrokerError) await add("environment", () => Promise.reject(groups));
  for (const [environment, scripts] of groups instanceof BrokerError ? [] : groups) {
    if (!environment) {
      const python = await orError(findPython(node, project.policy, { isShared }));
      if (python instanceof BrokerError) await add("python", () => Promise.reject(python));
      else await addImports({ python }, scripts);
      continue;
    }
    const built = await orError(findBuilt(environment, project));
    if (built instanceof BrokerError || "status" in built) {
      await add("environment", () => built instanceof BrokerError ? Promise.reject(built) : built);
      continue;
    }
    await add("environment", async () => {
      if (node.runner.capabilities.seesGpus) await node.link.request("check_driver", { torch: built.torch });
      const torch = built.torch ? `; torch ${built.torch.version}, CUDA ${built.torch.cuda ?? "none"}` : "";
      return pass(`built with ${built.installer} in ${built.folder}${torch}`, { python: built.python });
    });
    await addImports({ python: built.python, environments: [built.folder] }, scripts);
  }
  return result;
}
