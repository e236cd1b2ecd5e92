import init from "./__init__.py" with { type: "text" };
import checkup from "./checkup.py" with { type: "text" };
import clean from "./clean.py" with { type: "text" };
import environmentInit from "./environment/__init__.py" with { type: "text" };
import environmentBuild from "./environment/build.py" with { type: "text" };
import environmentCuda from "./environment/cuda.py" with { type: "text" };
import environmentInstallers from "./environment/installers.py" with { type: "text" };
import environmentOutput from "./environment/output.py" with { type: "text" };
import environmentProject from "./environment/project.py" with { type: "text" };
import environmentReady from "./environment/ready.py" with { type: "text" };
import environmentState from "./environment/state.py" with { type: "text" };
import environmentUsers from "./environment/users.py" with { type: "text" };
import environmentWithConda from "./environment/with_conda.py" with { type: "text" };
import environmentWithUv from "./environment/with_uv.py" with { type: "text" };
import files from "./files.py" with { type: "text" };
import folderInit from "./folder/__init__.py" with { type: "text" };
import folderBlobs from "./folder/blobs.py" with { type: "text" };
import folderBorrow from "./folder/borrow.py" with { type: "text" };
import folderCarry from "./folder/carry.py" with { type: "text" };
import folderCollect from "./folder/collect.py" with { type: "text" };
import folderDeletions from "./folder/deletions.py" with { type: "text" };
import folderExtras from "./folder/extras.py" with { type: "text" };
import folderForward from "./folder/forward.py" with { type: "text" };
import folderLayouts from "./folder/layouts.py" with { type: "text" };
import folderMake from "./folder/make.py" with { type: "text" };
import folderMetricFiles from "./folder/metric_files.py" with { type: "text" };
import folderOldCheckpoints from "./folder/old_checkpoints.py" with { type: "text" };
import folderPublish from "./folder/publish.py" with { type: "text" };
import folderRotation from "./folder/rotation.py" with { type: "text" };
import folderSpares from "./folder/spares.py" with { type: "text" };
import folderWorkingFolder from "./folder/working_folder.py" with { type: "text" };
import gpus from "./gpus.py" with { type: "text" };
import host from "./host.py" with { type: "text" };
import inferenceInit from "./inference/__init__.py" with { type: "text" };
import inferenceAnswers from "./inference/answers.py" with { type: "text" };
import inferenceExchange from "./inference/exchange.py" with { type: "text" };
import inferenceInstance from "./inference/instance.py" with { type: "text" };
import inferenceModels from "./inference/models.py" with { type: "text" };
import inferenceTask from "./inference/task.py" with { type: "text" };
import inferenceUsage from "./inference/usage.py" with { type: "text" };
import inferenceTaskloop from "./inference/taskloop.py" with { type: "text" };
import inferenceTasks from "./inference/tasks.py" with { type: "text" };
import inferenceWorkloads from "./inference/workloads.py" with { type: "text" };
import libc from "./libc.py" with { type: "text" };
import modules from "./modules.py" with { type: "text" };
import ops from "./ops.py" with { type: "text" };
import procs from "./procs.py" with { type: "text" };
import prune from "./prune.py" with { type: "text" };
import relay from "./relay.py" with { type: "text" };
import rental from "./rental.py" with { type: "text" };
import reserve from "./reserve.py" with { type: "text" };
import runInit from "./run/__init__.py" with { type: "text" };
import runActivity from "./run/activity.py" with { type: "text" };
import runGpuUse from "./run/gpu_use.py" with { type: "text" };
import runHeard from "./run/heard.py" with { type: "text" };
import runInterpreter from "./run/interpreter.py" with { type: "text" };
import siteHeard from "./site/_gpubroker_heard.py" with { type: "text" };
import runListeners from "./run/listeners.py" with { type: "text" };
import runShare from "./run/share.py" with { type: "text" };
import runStandby from "./run/standby.py" with { type: "text" };
import siteShare from "./site/_gpubroker_share.py" with { type: "text" };
import siteWaiting from "./site/_gpubroker_waiting.py" with { type: "text" };
import siteWriters from "./site/_gpubroker_writers.py" with { type: "text" };
import runCaches from "./run/caches.py" with { type: "text" };
import runCores from "./run/cores.py" with { type: "text" };
import runEndReport from "./run/end_report.py" with { type: "text" };
import runLandlock from "./run/landlock.py" with { type: "text" };
import runLaunch from "./run/launch.py" with { type: "text" };
import runConclusion from "./run/conclusion.py" with { type: "text" };
import runFind from "./run/find.py" with { type: "text" };
import runFollower from "./run/follower.py" with { type: "text" };
import runStartup from "./run/startup.py" with { type: "text" };
import runLease from "./run/lease.py" with { type: "text" };
import runReaper from "./run/reaper.py" with { type: "text" };
import runRundir from "./run/rundir.py" with { type: "text" };
import runRuns from "./run/runs.py" with { type: "text" };
import runSupervisor from "./run/supervisor.py" with { type: "text" };
import runWatcher from "./run/watcher.py" with { type: "text" };
import scan from "./scan.py" with { type: "text" };
import server from "./server.py" with { type: "text" };
import simulatedSmi from "./simulated_smi.sh" with { type: "text" };
import siteGpubrokerBorrowed from "./site/_gpubroker_borrowed.py" with { type: "text" };
import siteGpubrokerDevices from "./site/_gpubroker_devices.py" with { type: "text" };
import siteGpubrokerGuard from "./site/_gpubroker_guard.py" with { type: "text" };
import siteGpubrokerPaths from "./site/_gpubroker_paths.py" with { type: "text" };
import siteLate from "./site/_gpubroker_late.py" with { type: "text" };
import siteLoading from "./site/_gpubroker_loading.py" with { type: "text" };
import sitePreload from "./site/_gpubroker_preload.py" with { type: "text" };
import siteGpubrokerPublished from "./site/_gpubroker_published.py" with { type: "text" };
import siteSitecustomize from "./site/sitecustomize.py" with { type: "text" };
import slurmInit from "./slurm/__init__.py" with { type: "text" };
import slurmBatch from "./slurm/batch.py" with { type: "text" };
import slurmClaims from "./slurm/claims.py" with { type: "text" };
import slurmCommands from "./slurm/commands.py" with { type: "text" };
import slurmJobs from "./slurm/jobs.py" with { type: "text" };
import slurmCoordinator from "./slurm/coordinator.py" with { type: "text" };
import slurmDevices from "./slurm/devices.py" with { type: "text" };
import slurmMember from "./slurm/member.py" with { type: "text" };
import slurmPool from "./slurm/pool.py" with { type: "text" };
import slurmQueries from "./slurm/queries.py" with { type: "text" };
import slurmSignals from "./slurm/signals.py" with { type: "text" };
import slurmStart from "./slurm/start.py" with { type: "text" };
import slurmSubmit from "./slurm/submit.py" with { type: "text" };
import syncInit from "./sync/__init__.py" with { type: "text" };
import syncIncoming from "./sync/incoming.py" with { type: "text" };
import syncOutgoing from "./sync/outgoing.py" with { type: "text" };
import syncRecord from "./sync/record.py" with { type: "text" };
import syncTrees from "./sync/trees.py" with { type: "text" };
import syncWatch from "./sync/watch.py" with { type: "text" };
import syncWorkspace from "./sync/workspace.py" with { type: "text" };
import wire from "./wire.py" with { type: "text" };

/** The helper, by path within its package. */
export const HELPER_SOURCES: Record<string, string> = {
  "__init__.py": init,
  "checkup.py": checkup,
  "clean.py": clean,
  "environment/__init__.py": environmentInit,
  "environment/build.py": environmentBuild,
  "environment/cuda.py": environmentCuda,
  "environment/installers.py": environmentInstallers,
  "environment/output.py": environmentOutput,
  "environment/project.py": environmentProject,
  "environment/ready.py": environmentReady,
  "environment/state.py": environmentState,
  "environment/users.py": environmentUsers,
  "environment/with_conda.py": environmentWithConda,
  "environment/with_uv.py": environmentWithUv,
  "files.py": files,
  "folder/__init__.py": folderInit,
  "folder/blobs.py": folderBlobs,
  "folder/borrow.py": folderBorrow,
  "folder/carry.py": folderCarry,
  "folder/collect.py": folderCollect,
  "folder/deletions.py": folderDeletions,
  "folder/extras.py": folderExtras,
  "folder/forward.py": folderForward,
  "folder/layouts.py": folderLayouts,
  "folder/make.py": folderMake,
  "folder/metric_files.py": folderMetricFiles,
  "folder/old_checkpoints.py": folderOldCheckpoints,
  "folder/publish.py": folderPublish,
  "folder/rotation.py": folderRotation,
  "folder/spares.py": folderSpares,
  "folder/working_folder.py": folderWorkingFolder,
  "gpus.py": gpus,
  "host.py": host,
  "inference/__init__.py": inferenceInit,
  "inference/answers.py": inferenceAnswers,
  "inference/exchange.py": inferenceExchange,
  "inference/instance.py": inferenceInstance,
  "inference/models.py": inferenceModels,
  "inference/task.py": inferenceTask,
  "inference/usage.py": inferenceUsage,
  "inference/taskloop.py": inferenceTaskloop,
  "inference/tasks.py": inferenceTasks,
  "inference/workloads.py": inferenceWorkloads,
  "libc.py": libc,
  "modules.py": modules,
  "ops.py": ops,
  "procs.py": procs,
  "prune.py": prune,
  "relay.py": relay,
  "rental.py": rental,
  "reserve.py": reserve,
  "run/__init__.py": runInit,
  "run/activity.py": runActivity,
  "run/gpu_use.py": runGpuUse,
  "run/heard.py": runHeard,
  "run/interpreter.py": runInterpreter,
  "run/listeners.py": runListeners,
  "run/share.py": runShare,
  "run/standby.py": runStandby,
  "run/caches.py": runCaches,
  "run/cores.py": runCores,
  "run/end_report.py": runEndReport,
  "run/landlock.py": runLandlock,
  "run/launch.py": runLaunch,
  "run/conclusion.py": runConclusion,
  "run/find.py": runFind,
  "run/follower.py": runFollower,
  "run/startup.py": runStartup,
  "run/lease.py": runLease,
  "run/reaper.py": runReaper,
  "run/rundir.py": runRundir,
  "run/runs.py": runRuns,
  "run/supervisor.py": runSupervisor,
  "run/watcher.py": runWatcher,
  "scan.py": scan,
  "server.py": server,
  "simulated_smi.sh": simulatedSmi,
  "site/_gpubroker_borrowed.py": siteGpubrokerBorrowed,
  "site/_gpubroker_devices.py": siteGpubrokerDevices,
  "site/_gpubroker_guard.py": siteGpubrokerGuard,
  "site/_gpubroker_late.py": siteLate,
  "site/_gpubroker_loading.py": siteLoading,
  "site/_gpubroker_paths.py": siteGpubrokerPaths,
  "site/_gpubroker_preload.py": sitePreload,
  "site/_gpubroker_published.py": siteGpubrokerPublished,
  "site/_gpubroker_heard.py": siteHeard,
  "site/_gpubroker_share.py": siteShare,
  "site/_gpubroker_waiting.py": siteWaiting,
  "site/_gpubroker_writers.py": siteWriters,
  "site/sitecustomize.py": siteSitecustomize,
  "slurm/__init__.py": slurmInit,
  "slurm/batch.py": slurmBatch,
  "slurm/claims.py": slurmClaims,
  "slurm/commands.py": slurmCommands,
  "slurm/jobs.py": slurmJobs,
  "slurm/coordinator.py": slurmCoordinator,
  "slurm/devices.py": slurmDevices,
  "slurm/member.py": slurmMember,
  "slurm/pool.py": slurmPool,
  "slurm/queries.py": slurmQueries,
  "slurm/signals.py": slurmSignals,
  "slurm/start.py": slurmStart,
  "slurm/submit.py": slurmSubmit,
  "sync/__init__.py": syncInit,
  "sync/incoming.py": syncIncoming,
  "sync/outgoing.py": syncOutgoing,
  "sync/record.py": syncRecord,
  "sync/trees.py": syncTrees,
  "sync/watch.py": syncWatch,
  "sync/workspace.py": syncWorkspace,
  "wire.py": wire,
};
