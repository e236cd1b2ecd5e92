import { TIMED_OUT, within } from "../../base/async.ts";
import { shorten } from "../../base/text.ts";
import { BrokerError, orError } from "../../errors/error.ts";
import { unreachable } from "../../nodes/channel/channel.ts";
import { type Drain, drainOf } from "../../nodes/drains.ts";
import type { Node } from "../../nodes/node.ts";
import { findTarget } from "../../nodes/target.ts";
import { fitting } from "../paging.ts";
import type { ToolContext } from "../tool.ts";

export interface HostError {
  host: string;
  code: string;
  message: string;
  hint: string;
}

export async function nodesNamed(context: ToolContext, names?: string[]): Promise<Node[]> {
  const all = await context.broker.targets(await context.policy());
  const chosen = names?.length ? [...new Set(names.map((name) => findTarget(all, name)))] : all;
  return chosen.map((target) => context.broker.fleet.node(target));
}

/** Asks all nodes at once. One that fails or is slow gives an error of its own, and does not fail the call. */
export function askEach<T>(
  { deadline }: ToolContext,
  nodes: Node[],
  ask: (node: Node) => Promise<T>,
): Promise<[Node, T | BrokerError][]> {
  return Promise.all(nodes.map(async (node): Promise<[Node, T | BrokerError]> => {
    if (node.target.notReady) return [node, BrokerError.from(node.target.notReady)];
    const answer = await within(orError(ask(node)), deadline);
    if (answer !== TIMED_OUT) return [node, answer];
    return [node, node.gpus.silence ?? unreachable(node.id, "no answer within sync_timeout_sec. It may only be slow.")];
  }));
}

/** The rows of the nodes that answered, and the errors of the others. */
export function splitAnswers<Row>(answers: [Node, Row[] | BrokerError][]): { rows: Row[]; errors: HostError[] } {
  const errors = answers.flatMap(([{ id: host }, answer]) =>
    answer instanceof BrokerError
      ? { host, code: answer.code, message: shorten(answer.message, 300), hint: answer.body.hint }
      : []
  );
  return {
    rows: answers.flatMap(([, answer]) => answer instanceof BrokerError ? [] : answer),
    errors: fitting(errors, 5000),
  };
}

/** No GPU of a drained node is free. */
export function drainedMark(drains: Drain[], { id }: Node): { drained?: true; gpus_free?: number } {
  return drainOf(drains, id) ? { drained: true, gpus_free: 0 } : {};
}

export function simulatedMark({ target }: Node): { simulated?: true } {
  return target.kind === "demo" ? { simulated: true } : {};
}
