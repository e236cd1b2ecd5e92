import type { Command } from "commander";
import { Notifier, sleep } from "../../../base/async.ts";
import { Tasks } from "../../../base/tasks.ts";
import { BrokerError, invalidArgument, orError } from "../../../errors/error.ts";
import { viewCurves } from "../../../tools/dashboard/view_curves.ts";
import { viewJob } from "../../../tools/dashboard/view_job.ts";
import { readJobLog } from "../../../tools/jobs/read_job_log.ts";
import { checkGpus } from "../../../tools/nodes/check_gpus.ts";
import { viewBoard } from "../../../tools/shell/views.ts";
import { render, terminalSize, write } from "../../render/output.ts";
import type { JobDetail } from "../../render/top_job.ts";
import { type Dashboard, drawDashboard } from "../../render/top_view.ts";
import { type Session, withSession } from "../../session.ts";
import { readKeys } from "./top_keys.ts";

const ENTER_SCREEN = "\x1b[?1049h\x1b[?25l";
const LEAVE_SCREEN = "\x1b[2J\x1b[?25h\x1b[?1049l";
const HISTORY = 60;

/** Each host at its own pace, so that a dead one does not freeze the view. */
async function watchHost(session: Session, board: Dashboard, host: string, signal: AbortSignal): Promise<void> {
  while (!signal.aborted && board.hosts.has(host)) {
    const input = { hosts: [host], samples: 1, threshold: 100 };
    const reading = await orError(session.call(checkGpus, input, { isRepeated: true }));
    if (!board.hosts.has(host)) return;
    board.hosts.set(
      host,
      reading instanceof BrokerError ? { gpus: [], clusters: [], errors: [{ host, ...reading.body }] } : reading,
    );
    for (const { uuid, utilization_avg_pct } of board.hosts.get(host)!.gpus) {
      board.history.set(uuid, [...board.history.get(uuid) ?? [], utilization_avg_pct ?? 0].slice(-HISTORY));
    }
    await sleep(1000, signal);
  }
}

async function readStore(session: Session, board: Dashboard, signal: AbortSignal): Promise<void> {
  const { hosts, ...work } = await session.call(viewBoard);
  for (const host of board.hosts.keys()) if (!hosts.includes(host)) board.hosts.delete(host);
  for (const host of hosts.filter((id) => !board.hosts.has(id))) {
    board.hosts.set(host, null);
    watchHost(session, board, host, signal);
  }
  Object.assign(board, work);
  board.selected ??= [...board.jobs, ...board.queue][0]?.job_id;
}

/** The log comes last, because it may have to wait for a host. */
async function readDetail(session: Session, detail: JobDetail): Promise<void> {
  detail.job = await session.call(viewJob, { job_id: detail.id });
  detail.series = (await session.call(viewCurves, { job_ids: [detail.id] })).series;
  const tail = { job_id: detail.id, tail_lines: terminalSize().rows };
  const page = await orError(session.call(readJobLog, tail, { isRepeated: true }));
  detail.log = page instanceof BrokerError ? `${page.code} ${page.message}` : page.text;
}

export function define(command: Command): void {
  withSession(command, async (session) => {
    if (session.json || !Deno.stdout.isTerminal() || !Deno.stdin.isTerminal()) {
      throw invalidArgument(
        "top needs a terminal.",
        "For a script, use `gpubroker gpus --json` and `gpubroker jobs --json`.",
      );
    }
    // What is wrong with the policy or the server is said before the screen is taken over.
    await session.call(viewBoard);
    const tasks = new Tasks(new Notifier(), () => {});
    const board: Dashboard = { hosts: new Map(), history: new Map(), jobs: [], queue: [], queued: 0, rentals: [] };
    const quit = new AbortController();
    const draw = (): void => {
      // A line that fills the width leaves the cursor on its last character, so each line is cleared first.
      const lines = drawDashboard(board, terminalSize()).map((line, row) =>
        `\x1b[${row + 1}H\x1b[K${render(line).replace(/[\n\t]/g, " ")}`
      );
      if (!quit.signal.aborted) write(Deno.stdout, `\x1b[${lines.length}H\x1b[J${lines.join("")}`);
    };
    Deno.addSignalListener("SIGWINCH", draw);
    for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) Deno.addSignalListener(signal, () => quit.abort());
    Deno.stdin.setRaw(true);
    write(Deno.stdout, ENTER_SCREEN);
    try {
      readKeys(session, board, draw).catch(() => {}).then(() => quit.abort());
      const refresh = async (): Promise<void> => {
        const result = await orError(readStore(session, board, quit.signal));
        board.trouble = result instanceof BrokerError ? `${result.code} ${result.message}` : undefined;
      };
      while (!quit.signal.aborted) {
        tasks.offer("top", { everyMs: 1000 }, refresh);
        const { detail } = board;
        if (detail) {
          tasks.offer(`top ${detail.id}`, { everyMs: 1000 }, () => readDetail(session, detail));
        }
        await sleep(250, quit.signal);
        draw();
      }
    } finally {
      write(Deno.stdout, LEAVE_SCREEN);
      Deno.stdin.setRaw(false);
    }
  });
}
