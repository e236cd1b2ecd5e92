import { TOOLS } from "../all.ts";
import { DASHBOARD_TOOLS } from "../dashboard/all.ts";
import { releaseReservation } from "../inference/release_reservation.ts";
import { fetchTool } from "../jobs/fetch.ts";
import { cheapestOffer, quoteRental } from "../rentals/quotes.ts";
import { followJob } from "../shell/follow_job.ts";
import { readJobCode } from "../shell/read_job_code.ts";
import { relayModel } from "../shell/relay_model.ts";
import {
  viewActive,
  viewBoard,
  viewBriefs,
  viewLaunch,
  viewLeaders,
  viewLiveRentals,
  viewNews,
  viewWorkloads,
} from "../shell/views.ts";
import type { AnyTool } from "../tool.ts";
import { describeProject } from "./describe_project.ts";
import { readJobFiles, viewStartedRuns } from "./files.ts";
import { uploadCode } from "./upload_code.ts";

const ALL: AnyTool[] = [
  ...TOOLS,
  ...Object.values(DASHBOARD_TOOLS),
  cheapestOffer,
  describeProject,
  fetchTool,
  followJob,
  quoteRental,
  readJobCode,
  readJobFiles,
  relayModel,
  releaseReservation,
  uploadCode,
  viewActive,
  viewBoard,
  viewBriefs,
  viewLaunch,
  viewLeaders,
  viewLiveRentals,
  viewNews,
  viewStartedRuns,
  viewWorkloads,
];

/** All that a gpubroker on another machine can call, by name. */
export const REMOTE_TOOLS = new Map(ALL.map((tool) => [tool.name, tool]));
