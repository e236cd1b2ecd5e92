import { z } from "zod";
import { jsonLine } from "../../base/lines.ts";
import { utf8 } from "../../base/text.ts";
import { type ErrorBody, toBrokerError } from "../../errors/error.ts";
import type { ModelAnswer } from "../../inference/models/answer.ts";
import { askModelTool } from "../inference/ask_model.ts";
import { defineTool } from "../tool.ts";

/** Only `end` shows that an answer is whole. */
export type AnswerLine = { text: string } | { error: ErrorBody } | { end: true };

async function* linesOf(answer: ModelAnswer, signal: AbortSignal | undefined): AsyncGenerator<Uint8Array> {
  const decoder = new TextDecoder();
  try {
    for (let part = answer.whole ?? await answer.read(); part; part = await answer.read()) {
      yield jsonLine({ text: decoder.decode(part, { stream: true }) });
    }
    // An answer that was closed for its caller only looks as if it had ended.
    signal?.throwIfAborted();
    yield jsonLine({ end: true });
  } catch (error) {
    yield jsonLine({ error: toBrokerError(error).body });
  } finally {
    answer.close();
  }
}

/** `ask_model` for `gpubroker infer`, with the answer as lines of JSON, which can cross a network. */
export const relayModel = defineTool({
  name: askModelTool.name,
  description: askModelTool.description,
  returns: "The server's `status`, and its answer in `body`",
  scope: "run",
  changes: true,
  startsWork: true,
  usesReservation: true,
  isRepeated: true,
  input: askModelTool.input.extend({ payload: z.string() }),
  async run(input, context) {
    const { answer, ...rest } = await askModelTool.run({ ...input, payload: utf8(input.payload) }, context);
    return { ...rest, is_event_stream: answer.isEventStream, body: linesOf(answer, context.signal) };
  },
});
