import { Notifier } from "../base/async.ts";
import { stateFolder as defaultStateFolder } from "../base/state_folder.ts";
import { Tasks } from "../base/tasks.ts";
import { rentalLogin, rentalTarget } from "../cloud/access.ts";
import { recordJobEnding, rentalIsOpen } from "../cloud/admission.ts";
import { recordReservation } from "../cloud/files.ts";
import { openProviders } from "../cloud/providers/all.ts";
import { checkMayRent } from "../cloud/quote.ts";
import { liveRentals } from "../cloud/store.ts";
import { Handles, signingSecrets } from "../inference/handles.ts";
import { freeIdleGpu } from "../inference/models/give_way.ts";
import type { Rules } from "../jobs/schedule/admission.ts";
import { dependenciesAreMet } from "../jobs/schedule/dependencies.ts";
import {
  earlierFilesAreHome,
  hasNotRunBefore,
  nodeIsNotDrained,
  pauseIsOver,
  withinGpuQuota,
  withinMaxGpus,
  withinRunLimit,
} from "../jobs/schedule/rules.ts";
import { Fleet } from "../nodes/fleet.ts";
import { accessFromEnvironment, type Target, targetsOf } from "../nodes/target.ts";
import { ReloadTokens } from "../policy/reload.ts";
import { PolicySource } from "../policy/source.ts";
import { openStore } from "../store/open.ts";
import { afterRunEnded } from "../sweeps/after_run.ts";
import { judgeAtRungs } from "../sweeps/halving.ts";
import { nodeWorksForSweep, sweepIsNotFailing, withinMaxParallel } from "../sweeps/rules.ts";
import { Snapshots } from "../workspace/snapshot/take.ts";
import type { Broker } from "./broker.ts";
import { keeperStarter } from "./keeper/keeper.ts";
import { troubleLog } from "./trouble_log.ts";

export interface OpenOptions {
  /** The policy file. Default: found upward from the working directory. */
  config?: string;
  demo?: boolean;
  stateFolder?: string;
  /** This process reconciles by itself, so no detached keeper is started. Default: false. */
  isKeeper?: boolean;
  /** Default: a line in the state folder's `keeper.log`. */
  report?: Broker["report"];
  draining?: AbortSignal;
}

/** Everything that decides whether a job or a reservation may start, in the order in which it is asked. */
const RULES: Rules = {
  anywhere: [
    hasNotRunBefore,
    sweepIsNotFailing,
    earlierFilesAreHome,
    pauseIsOver,
    dependenciesAreMet,
    withinMaxParallel,
    withinGpuQuota,
    withinMaxGpus,
  ],
  onNode: [nodeIsNotDrained, rentalIsOpen, nodeWorksForSweep, withinRunLimit],
};

/** Reads the environment and builds everything. It contacts no host, and a bad policy does not stop it. */
export async function openBroker(options: OpenOptions = {}): Promise<Broker> {
  const { demo = false, stateFolder = defaultStateFolder() } = options;
  const { report = troubleLog(stateFolder) } = options;
  const db = await openStore(stateFolder);
  const policy = new PolicySource(db, { explicit: options.config, cwd: Deno.cwd(), stateFolder });
  const activity = new Notifier();
  const fleet = new Fleet(
    activity,
    stateFolder,
    (target) => target.kind === "rental" ? rentalLogin(db, stateFolder, target) : Promise.resolve(target.address.ssh),
  );
  // A command is one request, however many calls it makes. A keeper acts on nobody's.
  if (!options.isKeeper) fleet.allowLogins();
  const access = accessFromEnvironment();
  const broker: Broker = {
    db,
    policy,
    fleet,
    activity,
    access,
    demo,
    stateFolder,
    report,
    draining: options.draining ?? new AbortController().signal,
    reloads: new ReloadTokens(),
    handles: new Handles(() => signingSecrets(stateFolder)),
    snapshots: new Snapshots(db, stateFolder),
    tasks: new Tasks(activity, report),
    providers: openProviders(),
    async targets(approved, chosen = access): Promise<Target[]> {
      const rentals = await liveRentals(db, { project: approved.project, policyPath: approved.path });
      return [...targetsOf(approved, chosen, { demo }), ...rentals.map((rental) => rentalTarget(rental, chosen))];
    },
    rules: RULES,
    checkMayRent: (approved) => checkMayRent(broker, approved),
    async afterEnding(tx, ended): Promise<void> {
      await recordJobEnding(tx, ended);
      await afterRunEnded(tx, ended);
    },
    afterRung: judgeAtRungs,
    afterHold: recordReservation,
    freeIdleGpu: (demand) => freeIdleGpu(broker, demand),
    isKeeper: options.isKeeper ?? false,
    ensureKeeper: options.isKeeper ? (): void => {} : keeperStarter(stateFolder, () => policy.path, { demo }),
    async close(): Promise<void> {
      fleet.close();
      await db.close();
    },
  };
  return broker;
}
