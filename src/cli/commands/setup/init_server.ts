import { clientFiles, type ClientName, setupOfServer } from "../../../clients/configure.ts";
import { BrokerError, orError } from "../../../errors/error.ts";
import { type Link, saveLink } from "../../../remote/link.ts";
import { RemoteBroker } from "../../../remote/remote_broker.ts";
import { DEFAULT_TIMEOUT_SEC } from "../../../tools/call.ts";
import { agentSteps, checkIsProject, type Initialized, withIgnored, writeChanged } from "./init_files.ts";
import { accountText, plainHttpWarning, REFUSES_UPLOADS } from "./server_text.ts";

/** Links a checkout to a server. The token is written nowhere. */
export async function joinServer(link: Link, clients: ClientName[]): Promise<Initialized> {
  checkIsProject(link.root);
  const remote = new RemoteBroker(link);
  const { root, server } = remote;
  const answer = await orError(remote.describe());
  // The token may come later, and all but .gitignore can be written without it.
  const lacksToken = answer instanceof BrokerError && answer.code === "UNAUTHENTICATED" &&
    !Deno.env.get("GPU_BROKER_TOKEN");
  if (answer instanceof BrokerError && !lacksToken) throw answer;
  const about = answer instanceof BrokerError ? null : answer;
  const setup = setupOfServer(root, server, about?.sync_timeout_sec ?? DEFAULT_TIMEOUT_SEC);
  const written = writeChanged(root, [
    ...about ? [withIgnored({ root, settings: about.settings })] : [],
    ...clients.flatMap((client) => clientFiles(client, setup)),
  ]);
  saveLink(root, server);
  return {
    written,
    notes: [
      `${root} works through ${server}${about ? `, as ${accountText(about)}` : ""}`,
      ...about?.accept_uploads === false ? [REFUSES_UPLOADS] : [],
      ...plainHttpWarning(server),
    ],
    next: [
      about
        ? "Keep GPU_BROKER_TOKEN set, also where your agent starts. `gpubroker doctor` checks it."
        : "Set GPU_BROKER_TOKEN to a token from the server's administrator, and run `gpubroker init` again.",
      ...agentSteps(clients),
    ],
  };
}
