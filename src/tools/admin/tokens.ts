import { z } from "zod";
import { isoTime } from "../../base/ids.ts";
import { statOf } from "../../base/paths.ts";
import { didYouMean } from "../../base/suggest.ts";
import { quote } from "../../base/text.ts";
import type { Broker } from "../../broker/broker.ts";
import { invalidArgument } from "../../errors/error.ts";
import { ANONYMOUS, LOCAL_USER, SCOPES } from "../../identity/caller.ts";
import { createToken, listTokens, ownerOf, revokeToken, tokensNamed } from "../../identity/tokens.ts";
import { allProjectNames } from "../../policy/approvals.ts";
import { USER_NAME } from "../../policy/schema.ts";
import { PolicySource } from "../../policy/source.ts";
import { path } from "../parameters.ts";
import { defineTool } from "../tool.ts";
import { FOR_HUMANS } from "./common.ts";
import { liveWorkOf } from "./live_work.ts";

const name = z.string().regex(USER_NAME, "must be up to 64 letters, digits, dots, dashes or @");
const user = name.refine((given) => ![LOCAL_USER, ANONYMOUS].includes(given), "is the name for work without a token");
const MAX_LIFE_SEC = 100 * 365 * 86_400;

/** A project is given by its name, or by the path of its folder or its policy. */
async function projectCalled(
  { db, stateFolder }: Broker,
  text: string,
): Promise<{ project: string; warning?: string }> {
  const known = await allProjectNames(db);
  if (known.includes(text)) return { project: text };
  const approved = statOf(text) &&
    await new PolicySource(db, { explicit: text, cwd: Deno.cwd(), stateFolder }).approved();
  if (approved) return { project: approved.project };
  const warning = `No approved policy has the project ${quote(text)}, so the token works nowhere until one has.`;
  return { project: text, warning: warning + didYouMean(text, known) };
}

export const tokenCreate = defineTool({
  ...FOR_HUMANS,
  name: "token_create",
  description: "Make a token. It is shown once",
  input: z.strictObject({
    name,
    scope: z.enum(SCOPES),
    user: user.optional(),
    project: path.optional(),
    expires: z.number().positive().max(MAX_LIFE_SEC).optional(),
  }),
  async run({ name, scope, user, expires, ...input }, { broker }) {
    const { project, warning } = input.project === undefined
      ? { project: undefined }
      : await projectCalled(broker, input.project);
    const expiresAt = expires && Math.round(Date.now() + expires * 1000);
    const token = await createToken(broker.db, { name, scope, user, project, expiresAt });
    const expires_at = expiresAt ? isoTime(expiresAt) : undefined;
    return { name, scope, token, user, project, expires_at, warnings: warning ? [warning] : undefined };
  },
});

export const tokenRevoke = defineTool({
  ...FOR_HUMANS,
  name: "token_revoke",
  description: "Make a token useless, at once and on every replica",
  /** With `again`, a token that was revoked before is no error. */
  input: z.strictObject({ name, again: z.boolean().default(false) }),
  async run({ name, again }, { broker: { db } }) {
    const [newest] = await tokensNamed(db, name);
    if (!await revokeToken(db, name) && !(again && newest)) {
      throw invalidArgument(`No valid token is named ${quote(name)}.`, "`gpubroker token list` shows the names.");
    }
    const owner = ownerOf(newest);
    const others = (await listTokens(db)).filter((token) => token.user === owner && token.state === "valid");
    return {
      name,
      status: "revoked",
      user: owner,
      other_tokens: others.map(({ name }) => name),
      ...await liveWorkOf(db, owner),
    };
  },
});
