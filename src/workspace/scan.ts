import { quote } from "../base/text.ts";
import { BrokerError, invalidArgument } from "../errors/error.ts";
import type { Channel } from "../nodes/channel/channel.ts";
import type { ScanFindings } from "../nodes/channel/replies/files.ts";
import type { Node } from "../nodes/node.ts";
import type { Policy } from "../policy/parse.ts";
import { loadBlobs } from "./snapshot/store.ts";
import type { StagedProject, StageServices } from "./stage.ts";

/** A larger script is scanned once the snapshot has brought it. */
const MAX_SENT_BYTES = 64 * 1024;

/** The interpreter that the last script on each connection was scanned with. */
const lastPython = new WeakMap<Channel, string>();

async function findingsFor(
  node: Node,
  args: { python: string; hash: string; key?: string },
  read?: () => Promise<Uint8Array>,
): Promise<ScanFindings> {
  const { memo } = await node.link.channel();
  const scan = async (): Promise<ScanFindings> =>
    await node.link.request("scan", { ...args, modules: node.runner.modules }, { body: await read?.() });
  return await memo.get(`scan ${args.python} ${args.hash}`, scan) as ScanFindings;
}

/** Has the script scanned while its snapshot is still on the way, on the guess that the interpreter is the last one. */
export async function scanAhead(
  services: StageServices,
  node: Node,
  snapshotId: string,
  script: string,
): Promise<void> {
  const python = lastPython.get(await node.link.channel());
  const file = python && (await services.snapshots.manifest(snapshotId)).files.find(([path]) => path === script);
  if (!file || file[3] === 0 || file[3] > MAX_SENT_BYTES) return;
  const read = async (): Promise<Uint8Array> => (await loadBlobs(services.db, [file]))[0];
  await findingsFor(node, { python, hash: file[1] }, read);
}

/** The static layer of the guard, for the entry script alone. */
export async function scanScript(
  services: StageServices,
  node: Node,
  { policy, snapshotId, staged, script }: { policy: Policy; snapshotId: string; staged: StagedProject; script: string },
): Promise<void> {
  const hash = (await services.snapshots.manifest(snapshotId)).files.find(([path]) => path === script)?.[1];
  if (!hash) {
    throw invalidArgument(
      `${quote(script)} is not part of the project's code.`,
      "Move it out of a worktree or an environment.",
    );
  }
  lastPython.set(await node.link.channel(), staged.python);
  const findings = await findingsFor(node, { python: staged.python, hash, key: staged.key });
  if (findings.syntax_error) {
    const { line, message } = findings.syntax_error;
    throw new BrokerError("GUARD_VIOLATION", `${script}:${line}: syntax error: ${message}`, {
      hint: `Correct the script. It was checked with ${staged.python} on ${node.id}.`,
    });
  }
  if (findings.shell_outs.length && !policy.settings.allow_subprocesses) {
    const evidence = findings.shell_outs.map(({ line, call }) => `${script}:${line}: ${call}`);
    throw new BrokerError("GUARD_VIOLATION", `${evidence[0]} starts a subprocess (policy key: allow_subprocesses).`, {
      hint: "Do it in Python instead, or ask a human to set allow_subprocesses = true in the policy and approve it.",
      evidence,
    });
  }
}
