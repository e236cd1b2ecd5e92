import { statOf } from "../base/paths.ts";
import { stateFolder } from "../base/state_folder.ts";
import { claimNotice, type Conversation, type NewsSource, noteResult, takeNews } from "../broker/notices.ts";
import { approvalsOf } from "../policy/approvals.ts";
import { locatePolicy, policyFileOf } from "../policy/locate.ts";
import { inMainCheckout } from "../policy/worktree.ts";
import { findLink, remoteFolder } from "../remote/link.ts";
import type { Db } from "../store/db.ts";

interface HookInput {
  hook_event_name?: string;
  session_id?: string;
  /** Only Codex sends this. */
  turn_id?: string;
  transcript_path?: string | null;
  cwd?: string;
  tool_name?: string;
  tool_input?: { action?: string; command?: string };
  tool_response?: unknown;
}

export interface HookAnswer {
  status: number;
  stdout?: string;
  stderr?: string;
}

const SILENCE: HookAnswer = { status: 0 };

/** With WebCrypto, because loading node:crypto doubles the hook's time. */
async function hashOfFile(path: string): Promise<string> {
  return new Uint8Array(await crypto.subtle.digest("SHA-256", Deno.readFileSync(path))).toHex();
}

async function policyDrift(db: Db, conversation: Conversation): Promise<string[]> {
  const { policyPath } = conversation;
  const mainPath = inMainCheckout(policyPath);
  const hashes = (await approvalsOf(db, policyPath, mainPath)).map(({ hash }) => hash);
  const [approved, file] = [hashes.at(0), policyFileOf(policyPath, mainPath)];
  const current = statOf(file)?.isFile ? await hashOfFile(file) : "unreadable";
  if (hashes.includes(current) || !await claimNotice(db, conversation, `drift ${approved} ${current}`)) return [];
  return [
    `The GPU policy ${
      approved ? "has changed since it was approved" : "has not been approved"
    }, so no new GPU work can start. ` +
    "Call preview_policy_reload, or ask the human to run `gpubroker approve-policy`.",
  ];
}

function noteToolUse(
  db: Db,
  conversation: Conversation,
  { tool_name = "", tool_input, tool_response }: HookInput,
): Promise<void> | void {
  const startedWork = /__(run_python_on_gpu|run_sweep)$/.test(tool_name) ||
    (tool_name.endsWith("__manage_gpu_job") && /retry/i.test(`${tool_input?.action}`)) ||
    /gpubroker\s(.*\s)?(run|sweep|retry)\s/.test(`${tool_input?.command}`);
  if (startedWork || /__(manage_gpu_job|wait_for_jobs)$/.test(tool_name)) {
    return noteResult(db, conversation, tool_response, { startedWork });
  }
}

/** The news with which the agent is to go on after its turn. It waits for some, unless Codex can be woken later. */
async function newsAfterTurn(
  db: Db,
  conversation: Conversation,
  input: HookInput,
  newsOf?: NewsSource,
): Promise<string[]> {
  if (Deno.env.get("GPU_BROKER_HOOK_WAIT") === "off") return [];
  const parent = Deno.ppid;
  const { news, isWatching } = await takeNews(db, conversation, newsOf);
  if (news.length || !isWatching) return news;
  if (input.turn_id && input.transcript_path) {
    const { startWaker } = await import("./codex_queue.ts");
    if (await startWaker(db, conversation, input.transcript_path)) return [];
  }
  const { awaitNews, openWatch } = await import("./wait.ts");
  return await awaitNews(await openWatch(conversation), conversation, () => Deno.ppid === parent);
}

/** Gemini CLI's project settings cannot forbid a command, so its BeforeTool hook does. */
async function judgeShellCommand({ tool_name, tool_input }: HookInput): Promise<HookAnswer> {
  if (tool_name !== "run_shell_command") return SILENCE;
  const reason = (await import("./forbidden.ts")).refusalOf(`${tool_input?.command}`);
  return reason ? { status: 0, stdout: JSON.stringify({ decision: "deny", reason }) } : SILENCE;
}

/** The lifecycle hook. In Codex and Claude Code it only ever adds information. */
export async function answerHook(text: string): Promise<HookAnswer> {
  const input: HookInput = JSON.parse(text);
  const { hook_event_name: event, session_id: id } = input;
  if (event === "BeforeTool") return await judgeShellCommand(input);
  const cwd = input.cwd ?? Deno.cwd();
  const link = findLink(undefined, cwd);
  const policyPath = link?.root ?? locatePolicy(undefined, cwd);
  if (!policyPath || !id || !["PreToolUse", "PostToolUse", "Stop"].includes(event!)) return SILENCE;
  const { openStore } = await import("../store/open.ts");
  const db = await (link ? openStore(remoteFolder(), "") : openStore(stateFolder()));
  const newsOf = link ? (await import("../remote/news.ts")).newsFrom(link.server) : undefined;
  const conversation = { id, policyPath, server: link?.server };
  if (event === "Stop") {
    const reason = (await newsAfterTurn(db, conversation, input, newsOf)).join("\n");
    if (!reason) return SILENCE;
    // Claude Code runs this hook in the background, and wakes the agent on status 2.
    return input.turn_id
      ? { status: 0, stdout: JSON.stringify({ decision: "block", reason }) }
      : { status: 2, stderr: reason };
  }
  if (event === "PostToolUse") await noteToolUse(db, conversation, input);
  const isQuiet = Deno.env.get("GPU_MCP_HOOK_REMINDER_MODE") === "off";
  const drift = link ? [] : await policyDrift(db, conversation);
  const news = [...drift, ...(isQuiet ? [] : (await takeNews(db, conversation, newsOf)).news)];
  const hookSpecificOutput = { hookEventName: event, additionalContext: news.join("\n") };
  return news.length ? { status: 0, stdout: JSON.stringify({ hookSpecificOutput }) } : SILENCE;
}
