import type { VNode } from "preact";
import { LOCAL_USER } from "../../identity/caller.ts";
import { plural } from "../../base/text.ts";
import { Timeline } from "../charts/timeline.tsx";
import { type Answer, callTool, type Output } from "../data/api.ts";
import { pageOf, useRoute } from "../data/route.ts";
import { useReading, useTool } from "../data/use_tool.ts";
import { commandText } from "../format.ts";
import { Badge, IdLink, Meter } from "../parts/badges.tsx";
import { Choice, Heads, PageHead, PERIODS, Section, Table, USUAL_PERIOD } from "../parts/layout.tsx";
import { Empty, FaultBox, Loaded } from "../parts/states.tsx";

type Survey = Output<"check_gpus">;
type OwnJob = Output<"view_jobs">["jobs"][number];

const STATE_WORDS: Record<string, string> = { reserved: "held", unknown_unavailable: "unavailable" };
/** It says no more than the link to the job does. */
const ONE_HOLDER = /^held by \S+ \(\S+\)$/;

async function surveyAll(): Promise<Answer<Survey>> {
  const gpus: Survey["gpus"] = [];
  let cursor: string | undefined;
  while (true) {
    const answer = await callTool("check_gpus", { samples: 1, threshold: 100, cursor });
    if (!answer.result) return answer;
    gpus.push(...answer.result.gpus);
    cursor = answer.result.next_cursor;
    if (!cursor) return { result: { ...answer.result, gpus } };
  }
}

function GpuCard({ gpu, job }: { gpu: Survey["gpus"][number]; job?: OwnJob }): VNode {
  const { utilization_avg_pct: use, memory_used_MiB: used, memory_total_MiB: total, availability } = gpu;
  return (
    <div class="card gpu" role="group" aria-label={`GPU ${gpu.gpu_index}`}>
      <div class="spread">
        <h3>GPU {gpu.gpu_index}</h3>
        <Badge state={STATE_WORDS[availability] ?? availability} />
      </div>
      <p class="muted small">{gpu.name}</p>
      <Meter label="Use" part={(use ?? 0) / 100} text={use === null ? "–" : `${Math.round(use)}%`} />
      <Meter
        label="Memory"
        part={total ? (used ?? 0) / total : 0}
        text={total ? `${((used ?? 0) / 1024).toFixed(1)} / ${Math.round(total / 1024)} GiB` : "–"}
      />
      {gpu.owner && gpu.owner !== LOCAL_USER && (
        <p class="small cut">
          <strong>{gpu.owner}</strong>
        </p>
      )}
      {job && (
        <p class="small cut">
          <IdLink id={job.job_id} /> <a class="plain" href={pageOf(job.job_id)}>{job.name ?? commandText(job)}</a>
        </p>
      )}
      {gpu.why && !(job && ONE_HOLDER.test(gpu.why)) && (
        <p class="muted small">{gpu.why.replace(/job-\d{8}T\d{6}Z-/g, "")}</p>
      )}
    </div>
  );
}

function Nodes({ survey: { gpus, clusters, errors }, jobs }: { survey: Survey; jobs: OwnJob[] }): VNode {
  return (
    <>
      {errors.map((fault) => <FaultBox key={fault.host} fault={fault} />)}
      {gpus.length + clusters.length + errors.length === 0 && (
        <Empty title="No GPUs">The policy's nodes have none that it allows.</Empty>
      )}
      {[...new Set(gpus.map(({ host }) => host))].map((host) => (
        <Section key={host} title={host}>
          <div class="gpus">
            {gpus.filter((gpu) => gpu.host === host).map((gpu) => (
              <GpuCard
                key={gpu.gpu_index}
                gpu={gpu}
                job={jobs.find(({ job_id }) => job_id === gpu.job_id)}
              />
            ))}
          </div>
        </Section>
      ))}
      {clusters.map(({ host, types, pending_jobs }) => (
        <Section key={host} title={host} aside={<span class="muted small">{plural(pending_jobs, "job")} pending</span>}>
          <Table label={`GPUs of ${host}`}>
            <Heads names={["Type", "Memory", "Free", "In all"]} />
            <tbody>
              {types.map(({ name, vram_gb, gpus_free, gpu_count }) => (
                <tr key={name}>
                  <td>{name}</td>
                  <td>{vram_gb ? `${vram_gb} GB` : "–"}</td>
                  <td>{gpus_free}</td>
                  <td>{gpu_count}</td>
                </tr>
              ))}
            </tbody>
          </Table>
        </Section>
      ))}
    </>
  );
}

export function GpusView(): VNode {
  const since = useRoute().query.get("since") ?? USUAL_PERIOD;
  const survey = useReading("gpus", surveyAll, { everyMs: 3000 });
  const timeline = useTool("view_timeline", { since }, { everyMs: 5000, keepsOld: true });
  const jobs = useTool("view_jobs", { lifecycles: ["running", "stopping"] }).data?.jobs ?? [];
  const gpus = survey.data?.gpus ?? [];
  const free = gpus.filter(({ availability }) => availability === "available");
  return (
    <>
      <PageHead title="GPUs">
        {gpus.length ? `${free.length} of ${plural(gpus.length, "GPU")} free` : "\u00a0"}
      </PageHead>
      <Section title="Timeline" aside={<Choice label="Period" setting="since" value={since} options={PERIODS} />}>
        <Loaded reading={timeline}>{(data) => <Timeline timeline={data} gpus={gpus} />}</Loaded>
      </Section>
      <Loaded reading={survey}>{(data) => <Nodes survey={data} jobs={jobs} />}</Loaded>
    </>
  );
}
