import { startDetached } from "../base/detached.ts";
import { runProgram } from "../base/program.ts";
import { stateFolder } from "../base/state_folder.ts";
import { fromUtf8 } from "../base/text.ts";
import { claimNotice, type Conversation, hasNotice, keepUndelivered } from "../broker/notices.ts";
import type { Queries } from "../store/db.ts";
import { awaitNews, openWatch } from "./wait.ts";

interface CodexProcess {
  pid: number;
  program: string;
  args: string[];
}

/** What the hook hands to the waker. */
type Errand = Omit<CodexProcess, "args"> & { conversation: Conversation };

const QUEUE_FAILED = "codex queue failed";
/** A shell and a launcher may stand between Codex and the hook. */
const MAX_ANCESTORS = 4;
const HEADLESS_COMMANDS = ["exec", "e", "review"];

/** The Codex that runs this hook, which need not be the one on the PATH. */
async function findCodex(): Promise<CodexProcess | null> {
  let pid = Deno.ppid;
  for (let count = 0; count < MAX_ANCESTORS && pid > 1; count++) {
    const listed = await runProgram("ps", ["-ww", "-o", "ppid=", "-o", "args=", "-p", `${pid}`]);
    const [, parent, commandLine = ""] = /^\s*(\d+) +(.*)/.exec(listed?.stdout ?? "") ?? [];
    const [, program, args = ""] = /^((?:\/.*?\/)?codex)(?: (.*))?$/.exec(commandLine) ?? [];
    if (program) return { pid, program, args: args.split(" ") };
    pid = Number(parent);
  }
  return null;
}

/** A transcript's first line says which front end began the conversation. */
function beganInTerminal(transcript: string): boolean {
  using file = Deno.openSync(transcript);
  const start = new Uint8Array(16_384);
  return fromUtf8(start.subarray(0, file.readSync(start) ?? 0)).split("\n")[0].includes('"source":"cli"');
}

/** The Codex to queue a message for. Null for one that has no queue, or that exits when its turn ends. */
async function wakeableCodex(transcript: string): Promise<CodexProcess | null> {
  const codex = beganInTerminal(transcript) ? await findCodex() : null;
  // `codex exec resume` continues a conversation that began in a terminal.
  if (!codex || codex.args.some((word) => HEADLESS_COMMANDS.includes(word))) return null;
  // An older Codex takes "queue" for a prompt, and prints its general help.
  const help = await runProgram(codex.program, ["queue", "--help"]);
  return help?.stdout.includes("--thread") ? codex : null;
}

/** Leaves the waiting to a detached process, so that Codex can end its turn. False if this Codex cannot be woken. */
export async function startWaker(db: Queries, conversation: Conversation, transcript: string): Promise<boolean> {
  const isThreadId = /^\w[\w-]*$/.test(conversation.id);
  if (!isThreadId || await hasNotice(db, conversation, QUEUE_FAILED)) return false;
  const codex = await wakeableCodex(transcript).catch(() => null);
  if (!codex) return false;
  const errand: Errand = { conversation, pid: codex.pid, program: codex.program };
  startDetached("wake-codex", { GPU_BROKER_HOME: stateFolder(), GPU_BROKER_WAKER: JSON.stringify(errand) });
  return true;
}

function isRunning(pid: number): boolean {
  try {
    Deno.kill(pid, 0);
    return true;
  } catch {
    return false;
  }
}

/** The hidden command that the waker runs. Codex shows the message as the user's own, so it is fixed wording and ids. */
export async function wakeCodex(): Promise<void> {
  const { conversation, pid, program }: Errand = JSON.parse(Deno.env.get("GPU_BROKER_WAKER") ?? "{}");
  if (!conversation) return;
  const watch = await openWatch(conversation);
  const news = await awaitNews(watch, conversation, () => isRunning(pid));
  if (news.length === 0) return;
  const args = ["queue", "--thread", conversation.id, "--message", news.join("\n")];
  const queued = await runProgram(program, args).catch(() => null);
  if (queued?.code === 0) return;
  // The hook tells it at the next chance, and from then on holds this conversation's turns open.
  await claimNotice(watch.db, conversation, QUEUE_FAILED);
  await keepUndelivered(watch.db, conversation, news);
}
