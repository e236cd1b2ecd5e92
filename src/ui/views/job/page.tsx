import type { ComponentChildren, VNode } from "preact";
import { numberText, usd } from "../../../base/text.ts";
import { Curves, LookControls } from "../../charts/curves.tsx";
import type { Output } from "../../data/api.ts";
import { addressWith, useRoute } from "../../data/route.ts";
import { useTool } from "../../data/use_tool.ts";
import { hasOwners } from "../../data/viewer.ts";
import { commandText, isActive, placeText, runtimeText, timeText } from "../../format.ts";
import { Action } from "../../parts/action.tsx";
import { IdLink, JobBadge } from "../../parts/badges.tsx";
import { PageHead, Section } from "../../parts/layout.tsx";
import { FaultBox, Loaded, Warnings } from "../../parts/states.tsx";
import { JobFiles } from "./files.tsx";
import { JobAttempts, JobChanges } from "./history.tsx";
import { JobLog } from "./log.tsx";

type Job = Output<"view_job">;

const MAX_METRIC_FACTS = 8;

function Facts({ job }: { job: Job }): VNode {
  const { outcome, commit } = job;
  const values = Object.entries(job.metrics).slice(0, MAX_METRIC_FACTS);
  const facts: [string, ComponentChildren][] = [
    ["Owner", hasOwners([job]) && job.owner],
    ["Where", job.host && placeText(job)],
    ["GPU", job.gpu_model],
    ["Submitted", timeText(job.submitted_at)],
    ["Time", job.runtime_sec !== null && runtimeText(job)],
    ["Cost", job.cost_usd > 0 && usd(job.cost_usd)],
    ["Exit", outcome && (outcome.signal ? `signal ${outcome.signal}` : outcome.exit_code?.toString())],
    ["Stop reason", job.stop_reason],
    ["Files", job.outputs],
    ["Commit", commit && `${commit.slice(0, 8)}${job.dirty ? ", with changes" : ""}`],
    ["Sweep", job.sweep_id && <IdLink key="sweep" id={job.sweep_id} />],
    ...values.map(([name, value]): [string, string] => [name, numberText(value)]),
  ];
  return (
    <div class="card">
      <p class="mono command">{commandText(job)}</p>
      <dl class="facts">
        {facts.filter(([, value]) => value).map(([name, value], index) => (
          <div key={index}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      </dl>
    </div>
  );
}

function Tab({ job, tab }: { job: Job; tab: string }): VNode {
  const [id, isLive] = [job.job_id, isActive(job)];
  if (tab === "files") return <JobFiles id={id} folder={job.output_dir} />;
  if (tab === "changes") return <JobChanges key={job.attempt_id} id={id} />;
  if (tab === "attempts") return <JobAttempts attempts={job.attempts} />;
  const curves = Object.keys(job.metrics).length > 0 && (
    <Section title="Curves" aside={<LookControls />}>
      <Curves ids={[id]} isLive={isLive} />
    </Section>
  );
  return (
    <>
      {curves}
      <JobLog key={job.attempt_id} id={id} isLive={isLive} />
    </>
  );
}

function Body({ job }: { job: Job }): VNode {
  const tab = useRoute().query.get("tab") ?? "";
  const tabs = [["", "Overview"], ["files", "Files"], ["changes", "Changes"], [
    "attempts",
    `Attempts (${job.attempts.length})`,
  ]];
  const action = isActive(job) ? "stop" : "retry";
  const conflicts = (job.conflicts ?? []).map(({ path, kept_as }) =>
    `${path} was kept. The job's version is ${kept_as}.`
  );
  const waiting = job.waiting_for ? [`It is waiting for ${job.waiting_for}.`] : [];
  return (
    <>
      <PageHead
        title={job.name ?? job.script}
        badge={<JobBadge job={job} />}
        aside={
          <Action
            key={action}
            action={action}
            kind="job"
            id={job.job_id}
            owner={job.owner}
            label={`${commandText(job)} (${job.job_id})`}
          />
        }
      >
        <span class="mono">{job.job_id}</span>
        {job.note && ` · ${job.note}`}
      </PageHead>
      {[job.error, job.host_error, job.outputs_error].map((fault, index) =>
        fault && <FaultBox key={index} fault={fault} />
      )}
      <Warnings warnings={[...waiting, ...job.warnings ?? [], ...conflicts]} />
      <Facts job={job} />
      <nav class="tabs" aria-label="Parts of the job">
        {tabs.map(([name, text]) => (
          <a key={name} href={addressWith({ tab: name, path: "" })} aria-current={name === tab ? "page" : undefined}>
            {text}
          </a>
        ))}
      </nav>
      <Tab job={job} tab={tab} />
    </>
  );
}

export function JobView({ id }: { id: string }): VNode {
  return <Loaded reading={useTool("view_job", { job_id: id }, { everyMs: 2000 })}>{(job) => <Body job={job} />}
  </Loaded>;
}
