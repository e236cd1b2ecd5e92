import { type Command, Option } from "commander";
import { SCOPES } from "../../../identity/caller.ts";
import { listTokens } from "../../../identity/tokens.ts";
import { countsText } from "../../../sweeps/view.ts";
import { type LiveWork, stopWorkOf } from "../../../tools/admin/live_work.ts";
import { tokenCreate, tokenRevoke } from "../../../tools/admin/tokens.ts";
import { parseSeconds } from "../../flags.ts";
import { jobsTable, warningLines } from "../../render/job_text.ts";
import { errorLines, Exit, type Line, note, print } from "../../render/output.ts";
import { canPrompt, choose } from "../../render/prompt.ts";
import { rentalLines } from "../../render/rental_text.ts";
import { table } from "../../render/table.ts";
import { type Session, withSession } from "../../session.ts";

function defineCreate(command: Command): void {
  command.description(tokenCreate.description).argument("<name>")
    .addOption(new Option("--scope <scope>", "each includes those before it").choices(SCOPES).default("run"))
    .option("--user <name>", "whose its work is; it then reads only that user's logs, files and code")
    .option("--project <name>", "the only project that it works for: its name or its folder; default: all")
    .option("--expires <time>", "how long it lasts, such as 30d; default: until it is revoked", parseSeconds);
  withSession(command, async (session) => {
    const { scope, user, project, expires } = command.opts();
    const made = await session.call(tokenCreate, { name: command.args[0], scope, user, project, expires });
    if (!session.json) {
      const use = "Set GPU_BROKER_TOKEN to it, or send it as `Authorization: Bearer TOKEN`. It cannot be shown again.";
      note(...warningLines(made.warnings), use, ...made.expires_at ? [`It expires at ${made.expires_at}.`] : []);
    }
    session.report(made, ({ token }) => [token]);
  });
}

function defineList(command: Command): void {
  withSession(command.description("List the tokens"), async (session) => {
    session.report({ tokens: await listTokens(session.broker.db) }, ({ tokens }) =>
      table(
        ["NAME", "SCOPE", "USER", "STATE", "CREATED", "EXPIRES", "LAST USED", "PROJECT"],
        tokens.map((token) => [
          token.name,
          token.scope,
          token.user,
          token.state,
          token.created_at,
          token.expires_at,
          token.last_used_at,
          token.project,
        ]),
      ));
  });
}

function workLines({ jobs, sweeps, reservations, rentals }: LiveWork): Line[] {
  return [
    ...jobs.length ? jobsTable(jobs) : [],
    ...sweeps.map((sweep) => `${sweep.sweep_id}  ${countsText(sweep)}`),
    ...reservations.map(({ reservation_id, node_id }) => `${reservation_id} on ${node_id ?? "no node yet"}`),
    ...rentals.flatMap(rentalLines),
  ];
}

async function revoke(session: Session, name: string, { stop }: { stop?: boolean }): Promise<void> {
  const revoked = await session.call(tokenRevoke, { name, again: stop });
  const { user, other_tokens } = revoked;
  const work = workLines(revoked);
  if (!session.json) {
    print(
      `Revoked ${name}.`,
      ...other_tokens.length ? [`${user} has other tokens that still work: ${other_tokens.join(", ")}.`] : [],
      ...work.length ? [`${user} still has this going:`, ...work] : [],
    );
  }
  const mayAsk = work.length > 0 && !stop && !session.json && canPrompt();
  const choices = { leave: "Leave it running", stop: "Stop all of it" };
  const isToStop = stop || (mayAsk && await choose(`What about the work of ${user}?`, choices) === "stop");
  const errors = isToStop ? (await session.call(stopWorkOf, { user })).errors : [];
  const outcome = isToStop
    ? `It has been told to stop${errors.length ? ", except:" : "."}`
    : `It goes on. \`gpubroker token revoke ${name} --stop\` stops it.`;
  session.report(
    { ...revoked, stopped: isToStop, errors },
    () => work.length ? [outcome, ...errors.flatMap(errorLines)] : [],
  );
  if (errors.length) throw new Exit(1);
}

export function define(command: Command): void {
  defineCreate(command.command("create"));
  defineList(command.command("list"));
  const revoking = command.command("revoke").description(tokenRevoke.description).argument("<name>")
    .option("--stop", "also stop its user's jobs, sweeps, reservations and rentals, without asking");
  withSession(revoking, (session) => revoke(session, revoking.args[0], revoking.opts()));
}
