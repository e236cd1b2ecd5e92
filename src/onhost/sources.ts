import init from "./__init__.py" with { type: "text" };
import batch from "./batch.py" with { type: "text" };
import checkup from "./checkup.py" with { type: "text" };
import files from "./files.py" with { type: "text" };
import gpus from "./gpus.py" with { type: "text" };
import host from "./host.py" with { type: "text" };
import landlock from "./landlock.py" with { type: "text" };
import launch from "./launch.py" with { type: "text" };
import lease from "./lease.py" with { type: "text" };
import libc from "./libc.py" with { type: "text" };
import ops from "./ops.py" with { type: "text" };
import procs from "./procs.py" with { type: "text" };
import prune from "./prune.py" with { type: "text" };
import rental from "./rental.py" with { type: "text" };
import rundir from "./rundir.py" with { type: "text" };
import runs from "./runs.py" with { type: "text" };
import scan from "./scan.py" with { type: "text" };
import server from "./server.py" with { type: "text" };
import simulatedSmi from "./simulated_smi.sh" with { type: "text" };
import gpubrokerGuard from "./site/_gpubroker_guard.py" with { type: "text" };
import gpubrokerPaths from "./site/_gpubroker_paths.py" with { type: "text" };
import sitecustomize from "./site/sitecustomize.py" with { type: "text" };
import slurm from "./slurm.py" with { type: "text" };
import slurmCommands from "./slurm_commands.py" with { type: "text" };
import slurmRuns from "./slurm_runs.py" with { type: "text" };
import supervisor from "./supervisor.py" with { type: "text" };
import taskloop from "./taskloop.py" with { type: "text" };
import tasks from "./tasks.py" with { type: "text" };
import trees from "./trees.py" with { type: "text" };
import watcher from "./watcher.py" with { type: "text" };
import wire from "./wire.py" with { type: "text" };
import workloads from "./workloads.py" with { type: "text" };
import workspace from "./workspace.py" with { type: "text" };

/** The helper, by path within its package. */
export const HELPER_SOURCES: Record<string, string> = {
  "__init__.py": init,
  "batch.py": batch,
  "checkup.py": checkup,
  "files.py": files,
  "gpus.py": gpus,
  "host.py": host,
  "landlock.py": landlock,
  "launch.py": launch,
  "lease.py": lease,
  "libc.py": libc,
  "ops.py": ops,
  "procs.py": procs,
  "prune.py": prune,
  "rental.py": rental,
  "rundir.py": rundir,
  "runs.py": runs,
  "scan.py": scan,
  "server.py": server,
  "simulated_smi.sh": simulatedSmi,
  "site/_gpubroker_guard.py": gpubrokerGuard,
  "site/_gpubroker_paths.py": gpubrokerPaths,
  "site/sitecustomize.py": sitecustomize,
  "slurm.py": slurm,
  "slurm_commands.py": slurmCommands,
  "slurm_runs.py": slurmRuns,
  "supervisor.py": supervisor,
  "taskloop.py": taskloop,
  "tasks.py": tasks,
  "trees.py": trees,
  "watcher.py": watcher,
  "wire.py": wire,
  "workloads.py": workloads,
  "workspace.py": workspace,
};
