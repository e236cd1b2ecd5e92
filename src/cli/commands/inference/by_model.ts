import { LineReader } from "../../../base/lines.ts";
import { printable } from "../../../base/text.ts";
import { BrokerError } from "../../../errors/error.ts";
import { explain } from "../../../inference/explain.ts";
import { OPENAI_ROUTES } from "../../../inference/models/forward.ts";
import { type AnswerLine, relayModel } from "../../../tools/shell/relay_model.ts";
import { clearProgress, printJson, write } from "../../render/output.ts";
import type { Session } from "../../session.ts";

/** `gpubroker infer` for a workload with `serve`. The model stays warm afterwards, as for an OpenAI client. */

export interface Question {
  workload: string;
  /** The workload's own. */
  path: string;
  payload: unknown;
  /** The payload is plain text. */
  isPrompt: boolean;
}

const [CHAT, , EMBEDDINGS] = OPENAI_ROUTES;

function requestOf({ workload, path, payload, isPrompt }: Question): { route: string; body: unknown } {
  const route = path === "/" && (isPrompt || Object(payload).messages) ? CHAT : path;
  const named = OPENAI_ROUTES.includes(route) ? { model: workload } : {};
  if (!isPrompt) return { route, body: payload?.constructor === Object ? { ...named, ...payload } : payload };
  if (route === EMBEDDINGS) return { route, body: { ...named, input: payload } };
  const asked = route === CHAT ? { messages: [{ role: "user", content: payload }] } : { prompt: payload };
  return { route, body: { ...named, ...asked, stream: true } };
}

function eventOf(line: string): ReturnType<typeof JSON.parse> {
  try {
    return line.startsWith("data:") ? JSON.parse(line.slice("data:".length)) : null;
  } catch {
    return null;
  }
}

/** What whole events add to the first choice. A server's own error event is thrown. */
function textIn(events: string): string {
  return events.split("\n").map(eventOf).map((event) => {
    if (event?.error) throw serverError("event", JSON.stringify(event.error));
    const choice = event?.choices ? event.choices.find(({ index }: { index?: number }) => !index) : event;
    const text = (choice?.delta ?? choice)?.content ?? choice?.text;
    return typeof text === "string" ? text : "";
  }).join("");
}

function serverError(kind: "http" | "event", log: string, status: number | null = null): BrokerError {
  return BrokerError.from(
    explain({ status: "failed", kind, log, returncode: status, argv: [], left_behind: [] }),
  );
}

async function* piecesOf(body: AsyncIterable<Uint8Array>): AsyncGenerator<string> {
  await using reader = new LineReader(body);
  for (let line; (line = await reader.line<AnswerLine>());) {
    if ("end" in line) return;
    if ("error" in line) throw BrokerError.from(line.error);
    yield line.text;
  }
  throw new BrokerError("SERVER_UNREACHABLE", "The answer was cut off on its way from the broker.", {
    hint: "Ask again.",
  });
}

export async function inferByModel(session: Session, question: Question): Promise<void> {
  const { route, body: asked } = requestOf(question);
  const input = { workload: question.workload, route, payload: JSON.stringify(asked) };
  const { body, is_event_stream, status, node_id, reservation_id } = await session.call(relayModel, input);
  clearProgress();
  if (status >= 300) throw serverError("http", (await Array.fromAsync(piecesOf(body))).join(""), status);
  let shown = "";
  try {
    for await (const piece of piecesOf(body)) {
      const text = is_event_stream ? textIn(piece) : piece;
      if (!session.json) write(Deno.stdout, printable(text));
      shown = session.json ? shown + text : text || shown;
    }
  } finally {
    if (!session.json && shown && !shown.endsWith("\n")) write(Deno.stdout, "\n");
  }
  if (session.json) printJson({ status: "completed", output: shown, node_id, reservation_id });
}
