import { type Command, InvalidArgumentError } from "commander";
import { dirname, join, relative } from "node:path";
import { statOf } from "../../../base/paths.ts";
import { stateFolder } from "../../../base/state_folder.ts";
import { quote } from "../../../base/text.ts";
import { clientFiles, type ClientName, CLIENTS, oldHookFiles, setupOfPolicy } from "../../../clients/configure.ts";
import { proposePolicy } from "../../../clients/propose.ts";
import { verifiedDestinations } from "../../../nodes/inventory.ts";
import { locatePolicy, policyFileOf } from "../../../policy/locate.ts";
import { parsePolicy } from "../../../policy/parse.ts";
import { isInside } from "../../../policy/place.ts";
import { decodePolicy, readPolicyBytes } from "../../../policy/read.ts";
import { checkRoots, sharedFolderWarning } from "../../../policy/roots.ts";
import { DESTINATION } from "../../../policy/schema.ts";
import { inMainCheckout } from "../../../policy/worktree.ts";
import { findLink, folderNamed, saveLink } from "../../../remote/link.ts";
import { print, printJson, styled } from "../../render/output.ts";
import { agentSteps, checkIsProject, type Initialized, withIgnored, writeChanged } from "./init_files.ts";
import { joinServer } from "./init_server.ts";

async function initialize(
  options: { config?: string; client: ClientName[]; node: string[] },
): Promise<Initialized> {
  const path = locatePolicy(options.config ?? ".", Deno.cwd())!;
  checkIsProject(dirname(path));
  const isNew = !statOf(policyFileOf(path), { follow: false });
  const nodes = [options.node, verifiedDestinations(), ["localhost"]].find((list) => list.length)!;
  const { text, reasons } = isNew
    ? await proposePolicy(dirname(path), nodes)
    : { text: decodePolicy(readPolicyBytes(policyFileOf(path))), reasons: [] };
  const policy = parsePolicy({ path, mainPath: inMainCheckout(path), text, hash: "" });
  checkRoots(policy, stateFolder());
  const files = [
    ...(isNew ? [{ path, text }] : []),
    withIgnored(policy),
    ...options.client.flatMap((client) => clientFiles(client, setupOfPolicy(policy))),
  ];

  const { script_roots, write_roots, output_roots } = policy.settings;
  for (const root of [...script_roots, ...write_roots, ...output_roots].filter(isInside)) {
    Deno.mkdirSync(join(policy.root, root), { recursive: true });
  }
  const unlisted = options.node.filter((node) => !policy.settings.nodes.includes(node));
  return {
    written: writeChanged(policy.root, files),
    notes: [
      ...(isNew
        ? [`nodes: ${policy.settings.nodes.join(", ")}`]
        : [`${relative(policy.root, path)} was kept as it is`]),
      ...reasons,
      ...[sharedFolderWarning(policy)].filter((warning) => warning !== null),
    ],
    next: [
      ...unlisted.map((node) => `Add ${quote(node)} to nodes in ${path}.`),
      ...oldHookFiles(policy.root).map((file) => `Remove the gpu_mcp_policy_hook entries from ${file}.`),
      "Read the policy, then run `gpubroker approve-policy`.",
      ...agentSteps(options.client),
    ],
  };
}

function collect(isValid: (value: string) => boolean, expected: string): (text: string, earlier: string[]) => string[] {
  return (text, earlier) => {
    if (!text.split(",").every(isValid)) throw new InvalidArgumentError(expected);
    return [...new Set([...earlier, ...text.split(",")])];
  };
}

export function define(command: Command): void {
  const names = Object.keys(CLIENTS);
  command
    .option(
      "--client <name>",
      `${names.join(", ")} (repeatable)`,
      collect((name) => names.includes(name), `Choose from ${names.join(", ")}.`),
      [],
    )
    .option(
      "--node <host>",
      "default: the hosts that bootstrap verified, else localhost on Linux (repeatable)",
      collect((host) => DESTINATION.test(host), "It must be a host name."),
      [],
    )
    .option(
      "--server <url>",
      "work through that broker, with the token in GPU_BROKER_TOKEN, instead of by a policy here",
    )
    .option("--no-server", "go back to a policy here")
    .option("--config <file>", "the policy to write or keep; default: in this folder")
    .option("--json", "print one JSON value")
    .action(async () => {
      const { config, client, node, server: given } = command.optsWithGlobals();
      const here = folderNamed(config ?? ".", Deno.cwd());
      if (given === false) saveLink(here, null);
      const link = given === undefined
        ? findLink(config, Deno.cwd())
        : given !== false && { server: given, root: here };
      if (link && node.length) command.error("error: --node is for a policy here, and a server has its own");
      const { written, notes, next } = await (link ? joinServer(link, client) : initialize({ config, client, node }));
      if (given === false) notes.unshift("This folder no longer works through a server.");
      if (given === false && !client.length) next.push("For each agent that did, run `gpubroker init --client NAME`.");
      if (command.opts().json) return printJson({ written, notes, next });
      print(
        ...(written.length
          ? written.map((path) => [styled("green", "wrote "), path])
          : ["Everything was already in place."]),
        ...notes.map((line) => styled("dim", `  ${line}`)),
        styled("bold", "Next:"),
        ...next.map((line) => `  ${line}`),
      );
    });
}
