import type { z } from "zod";
import type { Broker } from "../broker/broker.ts";
import type { Caller, Scope } from "../identity/caller.ts";
import type { Use } from "../identity/ownership.ts";
import type { Policy } from "../policy/parse.ts";
import type { Snapshot } from "../workspace/snapshot/store.ts";

/** Puts a question to the human behind the client, and gives what they typed, or null if they declined. */
export type Confirm = (question: { message: string; label: string }) => Promise<string | null>;

/** How much of a question a client shows. It cuts off the rest. */
export interface QuestionRoom {
  rows: number;
  columns: number;
}

export interface CallContext {
  broker: Broker;
  caller: Caller;
  signal?: AbortSignal;
  /** Absent when there is no way to ask. */
  confirm?: Confirm;
  /** Absent when the client is not known to cut questions short. */
  questionRoom?: QuestionRoom;
  /** The agent's conversation, where its client names it. */
  conversation?: string;
  /** A program makes this call again and again by itself, so it never tries a refused login again. */
  isRepeated?: boolean;
  /** A success goes into the audit log just after the call has returned, so that its answer does not wait for that. */
  auditsLater?: boolean;
  /** The code that the caller has sent for this call. */
  uploadId?: string;
  /** Shows a person how a long call is going. */
  onProgress?(text: string): void;
}

export interface ToolContext extends CallContext {
  /** Epoch ms by which the call must answer. */
  deadline: number;
  /** The approved policy. For a call that starts work, it is also the file as it is now. */
  policy(): Promise<Policy>;
  /** The code that `uploadId` names. */
  upload?: Snapshot;
  /** The input as the caller gave it, before names became ids. */
  asked: object;
}

/** The limit on the result of a tool that only people's front ends call. */
export const PERSON_RESULT_BYTES = 16 * 1024 * 1024;

type ByInput<Input> = boolean | ((input: Input) => boolean);

/** "work" is a job or a sweep, and "input" one of a launch's inputs. */
export type SubjectKind = "work" | "input" | "rental" | "reservation";

/** What a parameter names, and what the call does with that. */
export interface SubjectRule<Input> {
  /** Tried in this order. Default: work. */
  kinds?: SubjectKind[];
  use: Use | ((input: Input) => Use);
}

/** A result that goes on after its fields. The caller reads `body` to its end, or leaves the loop over it. */
export interface Streamed {
  body: AsyncIterable<Uint8Array>;
}

/** The CLI, the MCP server and the docs all read this one value. */
export interface Tool<Schema extends z.ZodObject = z.ZodObject, Output extends object = object> {
  name: string;
  description: string;
  /** The result's fields, for the reference. */
  returns: string;
  /** The least that a token needs. */
  scope: Scope;
  /** Whether the call goes into the audit log. One that changes nothing needs only the read scope. */
  changes: ByInput<z.output<Schema>>;
  /** Refused while the policy awaits approval. Default: false. */
  startsWork?: ByInput<z.output<Schema>>;
  /** The work goes to a reservation that is running, so the policy's roots need no new check. Default: false. */
  usesReservation?: boolean;
  /** Clients should ask a human first. Default: false. */
  destructive?: boolean;
  /** Refused over HTTP. Default: false. */
  localOnly?: boolean;
  /** Only the command line may call it, and no server lists it. Default: false. */
  humanOnly?: boolean;
  /** Callers repeat it in a loop, so it never tries a refused login again. Default: false. */
  isRepeated?: boolean;
  /** Default: 32 KiB, which suits an agent. */
  maxResultBytes?: number;
  input: Schema;
  /** The parameters that name something with an owner. `call` refuses what is not the caller's to use. */
  subjects?: { [Field in keyof z.output<Schema>]?: SubjectRule<z.output<Schema>> };
  /** Names the subject that the caller has left out, before its owner is checked. */
  complete?(input: z.output<Schema>, context: CallContext): Promise<z.output<Schema>>;
  run(input: z.output<Schema>, context: ToolContext): Promise<Output>;
  /** What MCP shows as text, where that is not the result itself. */
  text?(output: Output): unknown;
  meta?: Record<string, unknown>;
}

// deno-lint-ignore no-explicit-any
export type AnyTool = Tool<any, any>;

export function defineTool<Schema extends z.ZodObject, Output extends object>(
  tool: Tool<Schema, Output>,
): Tool<Schema, Output> {
  return tool;
}
