import { viewUsage } from "../admin/usage.ts";
import { listReservations } from "../inference/list_reservations.ts";
import { diffTwoJobs } from "../jobs/diff_jobs.ts";
import { viewReport } from "../jobs/get_report.ts";
import { manageGpuJob } from "../jobs/manage_gpu_job.ts";
import { readJobLog } from "../jobs/read_job_log.ts";
import { checkGpus } from "../nodes/check_gpus.ts";
import { viewCurves } from "./view_curves.ts";
import { viewFile } from "./view_file.ts";
import { viewChanges, viewComparison, viewJob } from "./view_job.ts";
import { viewJobs } from "./view_jobs.ts";
import { viewProject, viewRentals } from "./view_project.ts";
import { viewSweep, viewSweeps } from "./view_sweep.ts";
import { viewTimeline } from "./view_timeline.ts";

/** All that the dashboard can call, by name. The page takes the types of its requests and answers from here. */
export const DASHBOARD_TOOLS = {
  check_gpus: checkGpus,
  diff_jobs: diffTwoJobs,
  list_reservations: listReservations,
  manage_gpu_job: manageGpuJob,
  read_job_log: readJobLog,
  view_changes: viewChanges,
  view_comparison: viewComparison,
  view_curves: viewCurves,
  view_file: viewFile,
  view_job: viewJob,
  view_jobs: viewJobs,
  view_project: viewProject,
  view_rentals: viewRentals,
  view_report: viewReport,
  view_sweep: viewSweep,
  view_sweeps: viewSweeps,
  view_timeline: viewTimeline,
  view_usage: viewUsage,
};
