import { quote } from "../../../base/text.ts";
import { BrokerError, orError } from "../../../errors/error.ts";
import type { Session } from "../../session.ts";

/** People take a model for a job. If `name` is no job but a workload, the error says which commands to use instead. */
export async function withWorkloadHint(session: Session, name: string, error: BrokerError): Promise<BrokerError> {
  // A server is not asked, because it may refuse, and would then audit a refusal that nobody had caused.
  if (error.code !== "JOB_NOT_FOUND" || session.remote) return error;
  const policy = await orError(session.broker.policy.approved());
  if (!policy || policy instanceof BrokerError || !Object.hasOwn(policy.settings.workloads, name)) return error;
  return new BrokerError("JOB_NOT_FOUND", `${quote(name)} is an inference workload, and not a job.`, {
    hint: "`gpubroker reservations` shows whether it holds a GPU, and `gpubroker release ID` ends it. " +
      "For a model, its name will do as the id.",
  });
}
