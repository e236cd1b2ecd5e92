import { checkGpuProcesses } from "./check_gpu_processes.ts";
import { checkGpus } from "./check_gpus.ts";
import { clusterInfo } from "./cluster_info.ts";
import { dispatchInference, getResult, releaseNode, reserveNode } from "./inference.ts";
import { killGpuProcess } from "./kill_gpu_process.ts";
import { listGpuJobs } from "./list_gpu_jobs.ts";
import { listGpuReservations } from "./list_gpu_reservations.ts";
import { listNodes } from "./list_nodes.ts";
import { manageGpuJob } from "./manage_gpu_job.ts";
import { previewPolicyReload, rejectPolicyReload, reloadPolicy } from "./policy_reload.ts";
import { readJobLog } from "./read_job_log.ts";
import { destroyNode, rentNode, searchOffers } from "./rentals.ts";
import { runPythonOnGpu } from "./run_python_on_gpu.ts";
import { runSweep } from "./run_sweep.ts";
import type { AnyTool } from "./tool.ts";
import { waitForJobs } from "./wait_for_jobs.ts";

/** Always all of them, in this order, so that clients can cache the list. */
export const TOOLS: AnyTool[] = [
  clusterInfo,
  checkGpus,
  checkGpuProcesses,
  runPythonOnGpu,
  manageGpuJob,
  waitForJobs,
  readJobLog,
  listGpuJobs,
  runSweep,
  listGpuReservations,
  killGpuProcess,
  previewPolicyReload,
  reloadPolicy,
  rejectPolicyReload,
  listNodes,
  reserveNode,
  dispatchInference,
  getResult,
  releaseNode,
  searchOffers,
  rentNode,
  destroyNode,
];
