import {
  type CallToolResult,
  CLIENT_CAPABILITIES_META_KEY,
  CLIENT_INFO_META_KEY,
  type ClientCapabilities,
  type Implementation,
  inputRequired,
  type ListToolsResult,
  ProtocolError,
  ProtocolErrorCode,
  Server,
  type ServerContext,
} from "@modelcontextprotocol/server";
import { VERSION } from "../base/self.ts";
import { didYouMean } from "../base/suggest.ts";
import { quote } from "../base/text.ts";
import type { Broker } from "../broker/broker.ts";
import { type BrokerError, invalidArgument, toBrokerError } from "../errors/error.ts";
import type { Caller } from "../identity/caller.ts";
import { TOOLS } from "../tools/all.ts";
import { AnswerNeeded, call } from "../tools/call.ts";
import { inputSchemaOf } from "../tools/input_schema.ts";
import type { AnyTool, CallContext, Confirm, QuestionRoom } from "../tools/tool.ts";

/** Codex shows only the first 512 characters for certain, so those stand alone. */
const INSTRUCTIONS = `Runs Python on GPUs within limits that a human approved; use it instead of ssh. \
run_python_on_gpu picks a free GPU (queue: true waits for one); with wait_sec it returns the outcome, metrics and log \
tail. For longer jobs call wait_for_jobs until done, rather than polling. run_sweep starts many runs at once. Jobs \
outlive this session. Every error has a code, retryable and a hint: follow the hint. Only a human can approve a policy change.
Overnight: run one short job to check the code. Then submit all stages at once, each with the ids of the last in after and inputs, with \
max_restarts, resume_args and stall_sec on long ones, and early_stop_after on sweeps. Call wait_for_jobs on the last. \
If a stage failed, mend it and retry it, which revives the stages after it.
Scripts need no change: what a job writes in its working folder comes home under its output_dir, a job id in inputs \
passes those files on, and read_job_metrics has the curves. Pass a request_key to make a call safe to repeat.
Inference: list_nodes, reserve_node, dispatch_inference, get_result, release_node.
Renting costs money. With rent: true a job rents a GPU if none is free. By hand: search_offers, rent_node, destroy_node.`;

const LIST_CACHE = { ttlMs: 3_600_000, cacheScope: "public" } as const;
let listing: ListToolsResult | undefined;

function listTools(): ListToolsResult {
  return listing ??= {
    tools: TOOLS.map((tool) => ({
      name: tool.name,
      description: tool.description,
      inputSchema: inputSchemaOf(tool) as ListToolsResult["tools"][number]["inputSchema"],
      annotations: {
        readOnlyHint: tool.changes === false,
        destructiveHint: tool.destructive ?? false,
        openWorldHint: tool.scope === "rent",
      },
    })),
  };
}

export function errorResult({ body }: BrokerError): CallToolResult {
  return { isError: true, content: [{ type: "text", text: JSON.stringify(body) }], structuredContent: { ...body } };
}

/** In both protocol eras the SDK carries the question to the client and then calls the handler again with the answer. */
function confirmThrough(server: Server, { mcpReq }: ServerContext): Confirm | undefined {
  const declared = (mcpReq.envelope as Record<string, ClientCapabilities> | undefined)?.[CLIENT_CAPABILITIES_META_KEY];
  const elicitation = (declared ?? server.getClientCapabilities())?.elicitation;
  if (!elicitation || (elicitation.url && !elicitation.form)) return undefined;
  return (question) => {
    const response = mcpReq.inputResponses?.approval as { action?: string; content?: { code?: unknown } } | undefined;
    if (!response) return Promise.reject(new AnswerNeeded(question));
    return Promise.resolve(response.action === "accept" ? String(response.content?.code ?? "") : null);
  };
}

/** What these clients show of a question in a terminal of 80 by 24, by the name that they give. */
const QUESTION_ROOM = new Map<string | undefined, QuestionRoom>([
  ["claude-code", { rows: 4, columns: 74 }],
]);

function questionRoomOf(server: Server, { mcpReq }: ServerContext): QuestionRoom | undefined {
  const declared = (mcpReq.envelope as Record<string, Implementation> | undefined)?.[CLIENT_INFO_META_KEY];
  return QUESTION_ROOM.get((declared ?? server.getClientVersion())?.name);
}

/** Codex names it in each request, and Claude Code in the server's environment. The hook also learns it by itself. */
function conversationOf({ mcpReq }: ServerContext): string | undefined {
  const thread = mcpReq._meta?.threadId;
  return typeof thread === "string" ? thread : Deno.env.get("CLAUDE_CODE_SESSION_ID");
}

/** Calls a tool, in this process or through another broker. */
export type CallTool = (
  tool: AnyTool,
  input: unknown,
  context: Omit<CallContext, "broker" | "caller">,
) => Promise<Record<string, unknown>>;

/** `broker` gives a promise, so that a store that cannot be opened fails calls and not the server. */
export function callsAs(caller: Caller, broker: () => Promise<Broker>): CallTool {
  return async (tool, input, context) => await call(tool, input, { ...context, broker: await broker(), caller });
}

export interface ServerOptions {
  callTool: CallTool;
  /** The client is this process's parent, and can put a question to its human. Default: false. */
  isStdio?: boolean;
  onCall?(tool: string, result: string): void;
}

/** The low-level server, because the high-level one reports invalid arguments as plain text. */
export function createServer({ callTool, isStdio, onCall }: ServerOptions): Server {
  const server = new Server({ name: "gpubroker", version: VERSION }, {
    capabilities: { tools: {} },
    instructions: INSTRUCTIONS,
    cacheHints: { "tools/list": LIST_CACHE, "server/discover": LIST_CACHE },
  });
  server.setRequestHandler("tools/list", listTools);
  server.setRequestHandler("tools/call", async ({ params }, context) => {
    const tool = TOOLS.find(({ name }) => name === params.name);
    if (!tool) {
      const message = `There is no tool ${quote(params.name)}.${
        didYouMean(params.name, TOOLS.map(({ name }) => name))
      }`;
      throw new ProtocolError(
        ProtocolErrorCode.InvalidParams,
        message,
        invalidArgument(message, "tools/list names them.").body,
      );
    }
    try {
      const local = isStdio
        ? {
          confirm: confirmThrough(server, context),
          questionRoom: questionRoomOf(server, context),
          conversation: conversationOf(context),
        }
        : {};
      const output = await callTool(tool, params.arguments, { signal: context.mcpReq.signal, ...local });
      onCall?.(tool.name, "ok");
      const text = JSON.stringify(tool.text?.(output) ?? output);
      return {
        content: [{ type: "text", text }],
        structuredContent: output,
        ...(tool.meta ? { _meta: tool.meta } : {}),
      };
    } catch (cause) {
      if (cause instanceof AnswerNeeded) {
        const { message, label } = cause.question;
        const requestedSchema = {
          type: "object" as const,
          properties: { code: { type: "string" as const, title: label } },
          required: ["code"],
        };
        return inputRequired({ inputRequests: { approval: inputRequired.elicit({ message, requestedSchema }) } });
      }
      const error = toBrokerError(cause);
      onCall?.(tool.name, error.code);
      return errorResult(error);
    }
  });
  return server;
}
