import { Argument, type Command } from "commander";
import { dirname } from "node:path";
import { isoTime } from "../../../base/ids.ts";
import { didYouMean } from "../../../base/suggest.ts";
import { quote } from "../../../base/text.ts";
import type { Broker } from "../../../broker/broker.ts";
import { type Check, check } from "../../../broker/checkup/check.ts";
import { entryScripts } from "../../../broker/checkup/imports.ts";
import type { Project } from "../../../broker/checkup/interpreter.ts";
import { checkNode } from "../../../broker/checkup/node.ts";
import { checkNotify } from "../../../broker/checkup/notify.ts";
import { checkProvider } from "../../../broker/checkup/provider.ts";
import { openBroker } from "../../../broker/open.ts";
import { checkClients } from "../../../clients/check.ts";
import { type Setup, setupOfPolicy, setupOfServer } from "../../../clients/configure.ts";
import { BrokerError, orError } from "../../../errors/error.ts";
import { inShellWords } from "../../../errors/shell_words.ts";
import { ANONYMOUS, LOCAL_USER } from "../../../identity/caller.ts";
import { listTokens } from "../../../identity/tokens.ts";
import { fail, pass, skip } from "../../../nodes/finding.ts";
import { locatePolicy } from "../../../policy/locate.ts";
import type { Policy } from "../../../policy/parse.ts";
import { sharedFolderWarning } from "../../../policy/roots.ts";
import { findLink, type Link, serverAddress } from "../../../remote/link.ts";
import { checkScopeToLaunch, RemoteBroker } from "../../../remote/remote_broker.ts";
import { onlyOnServer } from "../../../remote/wire.ts";
import { checkWritable, otherStoresNote } from "../../../store/open.ts";
import { clusterInfo } from "../../../tools/nodes/cluster_info.ts";
import { environmentFiles } from "../../../workspace/environment/recipe.ts";
import type { Snapshot } from "../../../workspace/snapshot/store.ts";
import { Exit, print, printJson, progress, styled } from "../../render/output.ts";
import { table } from "../../render/table.ts";
import { Session } from "../../session.ts";
import { accountText, plainHttpWarning, REFUSES_UPLOADS } from "./server_text.ts";

const STATUS_STYLES = { pass: "green", fail: "red", skip: "dim" } as const;

async function clientChecks(setup: Setup | null): Promise<Check[]> {
  const findings = setup ? checkClients(setup) : [];
  if (findings.length === 0) {
    return [
      await check("client", null, () => skip("no agent is set up here; `gpubroker init --client NAME` does that")),
    ];
  }
  return await Promise.all(
    findings.map(({ name, fault, fine }) => check(name, null, () => fault ? fail(fault) : pass(fine))),
  );
}

/** A warning and no failure, because such a policy still works for one job at a time. */
async function sharingChecks(policy: Policy | null): Promise<Check[]> {
  const warning = policy && sharedFolderWarning(policy);
  return warning ? [await check("write_roots", null, () => pass(`Warning: ${warning}`, { warning: true }))] : [];
}

/** A quota under a mistyped name limits nobody. */
async function userChecks({ db }: Broker, policy: Policy | null): Promise<Check[]> {
  const named = Object.keys(policy?.settings.users ?? {}).filter((name) =>
    !["*", LOCAL_USER, ANONYMOUS].includes(name)
  );
  const known = named.length ? (await listTokens(db)).map(({ name, user }) => user ?? `token:${name}`) : [];
  return await Promise.all(
    named.filter((name) => !known.includes(name)).map((name) => {
      const warning = `Warning: no token has the user ${quote(name)}, whom the policy names.${didYouMean(name, known)}`;
      return check("users", null, () => pass(warning, { warning: true }));
    }),
  );
}

async function allChecks(
  broker: Broker,
  { build, notify = false }: { build?: boolean; notify?: boolean },
): Promise<Check[]> {
  const { db, policy: source } = broker;
  let candidate: Policy | null = null;
  const checks = [
    await check(
      "store",
      null,
      async () => {
        await checkWritable(db);
        return db.otherHosts.length
          ? fail(`${otherStoresNote(db).trim()} Set GPU_BROKER_HOME to a local disk.`)
          : pass(db.location);
      },
    ),
    await check("config", null, () => pass([(candidate = source.candidate()).path, ...candidate.warnings].join("; "))),
    await check(
      "approval",
      null,
      async () =>
        candidate ? pass(`approved as ${(await source.forNewWork()).hash.slice(0, 12)}`) : skip("no valid policy"),
    ),
    ...await sharingChecks(candidate),
    ...await userChecks(broker, candidate),
    ...await clientChecks(candidate && setupOfPolicy(candidate)),
  ];
  // Only what a human has approved is contacted or run.
  const approved = await source.approved();
  if (!approved) {
    return [
      ...checks,
      await check("hosts", null, () => skip("hosts are checked once the policy is approved")),
    ];
  }
  if (notify || approved.settings.notify) {
    checks.push(await check("notify", null, () => checkNotify(broker, approved, { sendsTest: notify })));
  }
  for (const name of new Set(approved.settings.cloud?.providers)) {
    checks.push(await check(name, null, () => checkProvider(broker, approved, name)));
  }
  progress("checking the hosts");
  // A build is new work, for which the policy must be approved as it stands.
  const policy = build ? await orError(source.forNewWork()) : approved;
  if (policy instanceof BrokerError) return checks;
  const scripts = await orError(entryScripts(policy));
  if (scripts instanceof BrokerError) checks.push(await check("scripts", null, () => Promise.reject(scripts)));
  let snapshot: Promise<Snapshot> | undefined;
  const project: Project = {
    services: broker,
    policy,
    scripts: scripts instanceof BrokerError ? [] : scripts,
    snapshot: () => snapshot ??= broker.snapshots.take(policy, environmentFiles(policy.settings.environment)),
    build: build ? (text: string): void => progress(`waiting for ${text}`) : undefined,
  };
  const nodes = (await broker.targets(approved)).map((target) => broker.fleet.node(target));
  return [...checks, ...(await Promise.all(nodes.map((node) => checkNode(node, project)))).flat()];
}

/** For a checkout that works through a server. The server's own `doctor` checks the rest. */
async function serverChecks(link: Link): Promise<Check[]> {
  const remote = new RemoteBroker(link);
  const about = await orError(remote.describe());
  if (about instanceof BrokerError) return [await check("server", null, () => Promise.reject(about))];
  const warnings = plainHttpWarning(remote.server).map((warning) =>
    check("tls", null, () => pass(warning, { warning: true }))
  );
  const { nodes } = await new Session(remote, false).callForAll(clusterInfo, {}, "nodes");
  return await Promise.all([
    check("server", null, () => pass(`${remote.server}, as ${accountText(about)}`)),
    ...warnings,
    check("uploads", null, () => {
      if (about.why_no_launch) throw BrokerError.from(about.why_no_launch);
      checkScopeToLaunch(about);
      return about.accept_uploads ? pass(`it runs the code in ${remote.root}`) : fail(REFUSES_UPLOADS);
    }),
    ...await clientChecks(setupOfServer(remote.root, remote.server, about.sync_timeout_sec)),
    ...nodes.map(({ host, error, drained, gpus_free, gpu_count }) =>
      check(
        "gpus",
        host,
        () => error ? fail(error.message) : pass(drained ? "drained" : `${gpus_free} of ${gpu_count} free`),
      )
    ),
  ]);
}

async function ownChecks(config: string | undefined, options: { build?: boolean; notify?: boolean }): Promise<Check[]> {
  const broker = await orError(openBroker({ config }));
  if (broker instanceof BrokerError) return [await check("store", null, () => Promise.reject(broker))];
  return await allChecks(broker, options).finally(() => broker.close());
}

export function define(command: Command): void {
  command.addArgument(new Argument("[what]", "ignored; accepted because gpu-mcp has it").choices(["check"]))
    .option("--config <file>", "the policy; default: found upward from here")
    .option("--build", "build the policy's [environment] on every host that lacks it")
    .option("--notify", "send a test to the policy's [notify]")
    .option("--json", "print one JSON value")
    .action(async () => {
      const { config, json, build, notify } = command.optsWithGlobals();
      const link = findLink(config, Deno.cwd());
      if (link && (build || notify)) throw onlyOnServer(serverAddress(link.server));
      const found = await (link ? serverChecks(link) : ownChecks(config, { build, notify }));
      const checks = found.map((each) => ({ ...each, message: inShellWords(each.message) }));
      const status = checks.some(({ status }) => status === "fail") ? "fail" : "pass";
      const path = link ? null : locatePolicy(config, Deno.cwd());
      if (json) {
        printJson({
          schema_version: 1,
          status,
          config_path: path,
          repo_root: link?.root ?? (path && dirname(path)),
          generated_at: isoTime(Date.now()),
          checks,
        });
      } else {print(
          ...table(
            null,
            checks.map((
              { status, host, name, message, details },
            ) => [
              details?.warning ? styled("yellow", "warn") : styled(STATUS_STYLES[status], status),
              host ?? "",
              name,
              message,
            ]),
            Infinity,
          ),
        );}
      if (status === "fail") throw new Exit(1);
    });
}
