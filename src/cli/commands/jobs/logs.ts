import type { Command } from "commander";
import { sleep } from "../../../base/async.ts";
import { BrokerError, orError } from "../../../errors/error.ts";
import { type JobLog, readJobLog } from "../../../tools/jobs/read_job_log.ts";
import { toolFlags } from "../../flags.ts";
import { printLog } from "../../follow.ts";
import { note, printJson, styled, write } from "../../render/output.ts";
import { type Session, withSession } from "../../session.ts";

const LOOK_EVERY_MS = 300;

/** Prints a model server's log from where `last` ended, until its reservation is over. */
async function followServer(session: Session, last: JobLog): Promise<void> {
  while (last.server_running || last.next_offset < last.size) {
    const { job_id, next_offset: offset } = last;
    const page = await orError(session.call(readJobLog, { job_id, offset }));
    if (page instanceof BrokerError && page.code !== "NODE_UNREACHABLE") throw page;
    if (!(page instanceof BrokerError)) {
      write(Deno.stdout, page.text);
      last = page;
    }
    if (last.next_offset > offset) continue;
    if (!last.server_running) return;
    await sleep(LOOK_EVERY_MS);
  }
}

export function define(command: Command): void {
  command.argument("<id>", "a job, a sweep, a reservation or a model: its name, its id, or the id's last characters")
    .option(
      "-f, --follow",
      "go on until it is over",
    );
  const flags = toolFlags(command, readJobLog, { omit: ["job_id"] });
  withSession(command, async (session) => {
    const { follow, contains, offset } = command.opts();
    if (follow && (session.json || contains)) {
      command.error("error: --follow cannot be combined with --json or --contains");
    }
    const first = await orError(session.call(readJobLog, { ...flags(), job_id: command.args[0] }));
    if (first instanceof BrokerError) {
      // A follower waits for a silent host, as it would if the host had gone a moment later.
      if (!follow || first.code !== "NODE_UNREACHABLE") throw first;
      await printLog(session, command.args[0], { offset: 0 });
      return;
    }
    let page = first;
    if (session.json) return printJson(page);
    const input = { ...flags(), job_id: page.job_id };
    if (!page.job_id.endsWith(command.args[0])) note(styled("dim", `The log of ${page.job_id}:`));
    write(Deno.stdout, page.text);
    for (let at = offset; at !== undefined && page.next_offset > at && page.next_offset < page.size;) {
      at = page.next_offset;
      page = await session.call(readJobLog, { ...input, offset: at });
      write(Deno.stdout, page.text);
    }
    if (follow && page.server_running !== undefined) await followServer(session, page);
    else if (follow) {
      const [offset, build_offset] = page.of_build ? [0, page.next_offset] : [page.next_offset, 0];
      await printLog(session, input.job_id, { attempt: page.attempt, offset, build_offset, is_announced: offset > 0 });
    }
  });
}
