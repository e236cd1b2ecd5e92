import { type Command, Option } from "commander";
import { z } from "zod";
import { SCOPES } from "../jobs/context.ts";
import { createToken, listTokens, revokeToken } from "../store/tokens.ts";
import { defineTool } from "../tools/tool.ts";
import { note } from "./output.ts";
import { withSession } from "./session.ts";
import { table } from "./table.ts";

const name = z.string().regex(/^\w[\w.@-]{0,63}$/, "must be up to 64 letters, digits, dots, dashes or @");
const FOR_HUMANS = { returns: "", scope: "rent", changes: true } as const;

const create = defineTool({
  ...FOR_HUMANS,
  name: "token_create",
  description: "Make a token. It is shown once",
  input: z.strictObject({ name, scope: z.enum(SCOPES) }),
  run: async ({ name, scope }, { broker }) => ({ name, scope, token: await createToken(broker.db, name, scope) }),
});

const revoke = defineTool({
  ...FOR_HUMANS,
  name: "token_revoke",
  description: "Make a token useless, at once and on every replica",
  input: z.strictObject({ name }),
  run: async ({ name }, { broker }) => (await revokeToken(broker.db, name), { name, status: "revoked" }),
});

export function define(command: Command): void {
  const creating = command.command("create").description(create.description).argument("<name>")
    .addOption(new Option("--scope <scope>", "each includes those before it").choices(SCOPES).default("run"));
  withSession(creating, async (session) => {
    const made = await session.call(create, { name: creating.args[0], scope: creating.opts().scope });
    if (!session.json) note("Clients send it as `Authorization: Bearer TOKEN`. It cannot be shown again.");
    session.report(made, ({ token }) => [token]);
  });

  withSession(command.command("list").description("List the tokens"), async (session) => {
    session.report(
      { tokens: await listTokens(session.broker.db) },
      ({ tokens }) =>
        table(
          ["NAME", "SCOPE", "CREATED", "REVOKED"],
          tokens.map((token) => [token.name, token.scope, token.created_at, token.revoked_at]),
        ),
    );
  });

  const revoking = command.command("revoke").description(revoke.description).argument("<name>");
  withSession(
    revoking,
    async (session) =>
      session.report(await session.call(revoke, { name: revoking.args[0] }), ({ name }) => [`Revoked ${name}.`]),
  );
}
