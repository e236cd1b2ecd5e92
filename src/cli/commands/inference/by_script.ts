import { constants } from "node:os";
import { randomToken } from "../../../base/ids.ts";
import { printable } from "../../../base/text.ts";
import { BrokerError, orError } from "../../../errors/error.ts";
import { forWorkload } from "../../../inference/explain.ts";
import { combinedRefusal } from "../../../jobs/schedule/placement.ts";
import { dispatchInference } from "../../../tools/inference/dispatch_inference.ts";
import { getResult } from "../../../tools/inference/get_result.ts";
import { releaseNode } from "../../../tools/inference/release_node.ts";
import { reserveNode } from "../../../tools/inference/reserve_node.ts";
import { listNodes } from "../../../tools/nodes/list_nodes.ts";
import { clearProgress, Exit, printJson, progress, write } from "../../render/output.ts";
import type { Session } from "../../session.ts";

/** `gpubroker infer` for a script: the tools that an agent would call, one after another. */

/** The reservation is renewed while the command lives, so one that is killed frees its GPU this soon. */
const TTL_SEC = 120;
const ENDING_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;

interface Reserved {
  node_id: string;
  /** Returns the handle. */
  renew(): Promise<string>;
  handle: string;
}

async function reserveAnywhere(session: Session, workload: string, ttlSec: number): Promise<Reserved> {
  const { nodes } = await session.callForAll(listNodes, {}, "nodes");
  const refusals: BrokerError[] = [];
  const suitable = nodes.filter(({ workloads, error }) => error || workloads.includes(workload));
  for (const { id } of suitable.sort((a, b) => a.price - b.price || a.load - b.load)) {
    const input = { node_id: id, ttl_seconds: ttlSec, request_key: randomToken(24) };
    const renew = async (): Promise<string> => (await session.call(reserveNode, input)).handle;
    progress(`reserving a GPU of ${id}`);
    const handle = await orError(renew());
    if (!(handle instanceof BrokerError)) return { node_id: id, renew, handle };
    refusals.push(handle.code === "NO_FREE_GPU" ? forWorkload(handle) : handle);
  }
  if (refusals.length) throw combinedRefusal(refusals);
  throw new BrokerError("NO_FREE_GPU", `No plain host or rental has a GPU that fits ${workload}.`, {
    hint: "`gpubroker nodes` shows which workloads each node can run.",
  });
}

async function outputOf(
  session: Session,
  reserved: Reserved,
  task_id: string,
  signal: AbortSignal,
  ttlSec: number,
): Promise<string> {
  let [output, offset, renewedAt] = ["", 0, Date.now()];
  while (!signal.aborted) {
    const result = await session.call(getResult, { task_id, offset, wait_sec: 0.5 });
    if (result.error) throw BrokerError.from(result.error);
    if (result.status === "completed") {
      output += result.output;
      if (!result.next_offset) return output;
      offset = result.next_offset;
    } else if (Date.now() - renewedAt > ttlSec * 1000 / 4) {
      // If it cannot be renewed, the task has what is left of its time.
      await orError(reserved.renew());
      renewedAt = Date.now();
    }
  }
  throw new Exit(128 + constants.signals[signal.reason as "SIGINT"]);
}

export async function inferByScript(
  session: Session,
  workload: string,
  payload: unknown,
  longestTtlSec: number,
): Promise<void> {
  const ttlSec = Math.min(TTL_SEC, longestTtlSec);
  const reserved = await reserveAnywhere(session, workload, ttlSec);
  const { handle, node_id } = reserved;
  const interruption = new AbortController();
  const listeners = ENDING_SIGNALS.map((name) => ({ name, end: (): void => interruption.abort(name) }));
  for (const { name, end } of listeners) Deno.addSignalListener(name, end);
  try {
    progress(`running ${workload} on ${node_id}`);
    const { task_id } = await session.call(dispatchInference, { handle, workload, payload });
    const output = await outputOf(session, reserved, task_id, interruption.signal, ttlSec);
    clearProgress();
    if (session.json) printJson({ status: "completed", output, node_id });
    else write(Deno.stdout, printable(output.endsWith("\n") ? output : `${output}\n`));
  } finally {
    for (const { name, end } of listeners) Deno.removeSignalListener(name, end);
    await orError(session.call(releaseNode, { handle }));
  }
}
