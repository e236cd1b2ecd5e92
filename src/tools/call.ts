import type { z } from "zod";
import { eitherSignal } from "../base/async.ts";
import { didYouMean } from "../base/suggest.ts";
import { jsonSize, quote, shorten } from "../base/text.ts";
import { handOver } from "../broker/keeper/reconcile.ts";
import { noteResult } from "../broker/notices.ts";
import { BrokerError, invalidArgument, toBrokerError } from "../errors/error.ts";
import { SCOPES } from "../identity/caller.ts";
import { withheldFrom } from "../identity/ownership.ts";
import type { Policy } from "../policy/parse.ts";
import { recordAudit } from "../store/audit.ts";
import { StoreFault } from "../store/db.ts";
import { appendEvents } from "../store/events.ts";
import { ownUpload } from "../workspace/snapshot/uploads.ts";
import { authorize } from "./subjects.ts";
import type { AnyTool, CallContext, Tool } from "./tool.ts";

export const MAX_RESULT_BYTES = 32 * 1024;
export const DEFAULT_TIMEOUT_SEC = 45;
/** Left for building and sending the answer. */
const REPLY_MARGIN_MS = 150;

/** An agent that is refused with one of these is stuck, which is worth an event and so a notification. */
const ONLY_A_HUMAN_LIFTS = ["POLICY_NOT_APPROVED", "BUDGET_EXCEEDED"];

/** Names and ids. All else, such as a script's arguments, a payload or a handle, may hold a secret. */
// deno-fmt-ignore
const AUDITED_FIELDS = [
  "action", "job_id", "sweep_id", "script_path", "module", "host", "gpu_count", "node_id", "offer_id", "pid", "signal",
  "ttl_seconds", "hours", "image", "workload", "status", "state", "code_hash", "cost_usd", "force", "name", "scope", "approval",
  "rent", "route", "reservation_id", "user", "project", "upload_id",
];

/** Not a failure: the call is made again once the human has answered. */
export class AnswerNeeded extends Error {
  constructor(readonly question: { message: string; label: string }) {
    super("a human must answer first");
  }
}

/** No process and no database takes a NUL or half of a surrogate pair. */
function checkText(value: unknown, name: string): void {
  if (typeof value === "string" && (value.includes("\0") || !value.isWellFormed())) {
    throw invalidArgument(`${name} holds a NUL or invalid Unicode.`, "Send valid text; put binary data in a file.");
  }
  if (value && typeof value === "object") { for (const entry of Object.entries(value).flat()) checkText(entry, name); }
}

export function validate<Schema extends z.ZodObject>(
  tool: Pick<Tool<Schema>, "name" | "input">,
  raw: unknown,
): z.output<Schema> {
  // Clients send null for what they leave out. Only a payload may really be null.
  const isObject = typeof raw === "object" && !Array.isArray(raw);
  const given = Object.entries(isObject ? raw ?? {} : {}).filter(([key, value]) =>
    key === "payload" || (value ?? null) !== null
  );
  const input = Object.fromEntries(given);
  const parsed = tool.input.safeParse(isObject || raw === undefined ? input : raw);
  const known = Object.keys(tool.input.shape);
  if (!parsed.success) {
    const faults = parsed.error.issues.slice(0, 5).map((issue) => {
      if (issue.code === "unrecognized_keys") {
        return `${quote(issue.keys[0])} is not a parameter.${didYouMean(issue.keys[0], known)}`;
      }
      const name = shorten(issue.path.join("."), 100) || "arguments";
      return issue.path.length === 1 && !(name in input) ? `${name} is required.` : `${name}: ${issue.message}.`;
    });
    throw invalidArgument(faults.join(" "), `${tool.name} takes: ${known.join(", ") || "no parameters"}.`);
  }
  for (const [name, value] of given) if (name !== "payload") checkText(value, name);
  return parsed.data;
}

function checkCaller(
  tool: AnyTool,
  { changes, rents }: { changes: boolean; rents: boolean },
  { caller }: CallContext,
): void {
  if (tool.humanOnly && caller.via !== "cli") {
    throw new BrokerError("APPROVAL_REQUIRED", `Only a human can call ${tool.name}.`, {
      hint: "Ask them to use the command line on the broker's machine.",
    });
  }
  if (tool.localOnly && caller.via === "http") {
    throw new BrokerError("POLICY_DENIED", `${tool.name} is not available over HTTP.`, {
      hint: "Use the command line on the broker's machine, or a stdio server.",
    });
  }
  const needed = rents ? "rent" : changes ? tool.scope : "read";
  if (SCOPES.indexOf(caller.scope) < SCOPES.indexOf(needed)) {
    throw new BrokerError(
      "POLICY_DENIED",
      `${tool.name} needs the scope "${needed}", and this token has "${caller.scope}".`,
      {
        hint: `A human makes one with \`gpubroker token create NAME --scope ${needed}\`.`,
      },
    );
  }
}

function auditedFields(source: unknown): Record<string, unknown> {
  const fields = Object(source) as Record<string, unknown>;
  const plain = AUDITED_FIELDS.filter((key) => ["string", "number", "boolean"].includes(typeof fields[key]));
  return Object.fromEntries(
    plain.map((key) => [key, typeof fields[key] === "string" ? shorten(fields[key], 200) : fields[key]]),
  );
}

/** What has been done cannot be undone by failing to log it, so that is only reported. */
function audit(
  { broker, caller }: CallContext,
  approved: Policy | null,
  event: { action: string; result: string; sources: unknown[] },
): Promise<void> {
  return recordAudit(broker.db, {
    project: approved?.project ?? broker.policy.path,
    caller: caller.name,
    action: event.action,
    policy_hash: approved?.hash ?? null,
    result: event.result,
    details: Object.assign(
      { via: caller.via, user: caller.isNamedUser ? caller.user : undefined },
      ...event.sources.map(auditedFields),
    ),
  }).catch((error) => broker.report("audit", error));
}

/** For a call that has returned a stream, and is in the log as "ok", when that stream then fails. */
export async function auditCut(tool: AnyTool, known: object, context: CallContext, error: BrokerError): Promise<void> {
  const approved = await context.broker.policy.approved().catch(() => null);
  await audit(context, approved, { action: tool.name, result: error.code, sources: [known] });
}

/** The one way in, for every front end: validate, scope, policy gate, ownership, run, audit, size cap. Throws a `BrokerError`. */
export async function call<Schema extends z.ZodObject, Output extends object>(
  tool: Tool<Schema, Output>,
  raw: unknown,
  context: CallContext,
): Promise<Output> {
  const { broker, caller } = context;
  const began = Date.now();
  let approved: Policy | null = null;
  try {
    approved = await broker.policy.approved();
    caller.tokenEnded?.throwIfAborted();
    const input = validate(tool, raw);
    const holds = (test: typeof tool.startsWork): boolean => typeof test === "function" ? test(input) : test ?? false;
    checkCaller(tool, { changes: holds(tool.changes), rents: Boolean(input.rent) }, context);
    let gated = approved;
    if (tool.usesReservation) gated = broker.policy.ifCurrent(approved);
    else if (holds(tool.startsWork)) gated = await broker.policy.forNewWork();
    if (caller.via !== "cli" && !tool.isRepeated && !context.isRepeated) broker.fleet.allowLogins();
    const checked = await authorize(tool, await tool.complete?.(input, context) ?? input, context);
    const { uploadId } = context;
    const upload = uploadId && holds(tool.startsWork)
      ? await ownUpload(broker, gated!, caller.user, uploadId)
      : undefined;
    const whole = await tool.run(checked, {
      ...context,
      upload,
      asked: input,
      signal: eitherSignal(context.signal, caller.tokenEnded),
      deadline: began + (gated?.settings.sync_timeout_sec ?? DEFAULT_TIMEOUT_SEC) * 1000 - REPLY_MARGIN_MS,
      policy: () => gated ? Promise.resolve(gated) : broker.policy.forReading(),
    });
    const output = caller.isNamedUser ? withheldFrom(caller, whole) : whole;
    if (holds(tool.changes)) {
      const event = { action: tool.name, result: "ok", sources: [raw, output] };
      if (context.auditsLater) setImmediate(() => audit(context, approved, event));
      else await audit(context, approved, event);
    }
    // A stream is ended by whoever passes it on.
    if (!("body" in output || "answer" in output)) caller.tokenEnded?.throwIfAborted();
    if (context.conversation && broker.policy.path) {
      const conversation = { id: context.conversation, policyPath: broker.policy.path };
      await noteResult(broker.db, conversation, output, { startedWork: holds(tool.startsWork) }).catch((error) =>
        broker.report("hook", error)
      );
    }
    const { maxResultBytes = MAX_RESULT_BYTES } = tool;
    if (jsonSize(output) <= maxResultBytes) return broker.demo ? { ...output, simulated: true } : output;
    throw new BrokerError("LIMIT_EXCEEDED", `The result would be larger than ${maxResultBytes / 1024} KiB.`, {
      hint: "Ask for less at a time.",
    });
  } catch (cause) {
    if (cause instanceof AnswerNeeded) throw cause;
    const error = toBrokerError(caller.tokenEnded?.aborted ? caller.tokenEnded.reason : cause);
    if (!(error instanceof StoreFault)) {
      await audit(context, approved, { action: tool.name, result: error.code, sources: [raw] });
    }
    if (approved && caller.via !== "cli" && caller.via !== "ui" && ONLY_A_HUMAN_LIFTS.includes(error.code)) {
      const event = {
        project: approved.project,
        owner: caller.user,
        subject: approved.path,
        kind: `refused.${error.code}`,
      };
      await broker.db.transaction((tx) => appendEvents(tx, [event])).catch((fault) => broker.report("event", fault));
    }
    throw error;
  } finally {
    await handOver(broker);
  }
}
