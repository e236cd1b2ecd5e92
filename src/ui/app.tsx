import type { VNode } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { LOCAL_USER } from "../identity/caller.ts";
import { projectLabel } from "../overview/words.ts";
import { connection } from "./data/connection.ts";
import { addressOf, useRoute } from "./data/route.ts";
import { useShared } from "./data/shared.ts";
import { token } from "./data/token.ts";
import { useTool } from "./data/use_tool.ts";
import { viewer } from "./data/viewer.ts";
import { Empty } from "./parts/states.tsx";
import { ThemeButton } from "./parts/theme.tsx";
import { CompareView } from "./views/compare.tsx";
import { GpusView } from "./views/gpus.tsx";
import { JobView } from "./views/job/page.tsx";
import { JobsView } from "./views/jobs.tsx";
import { ModelsView } from "./views/models.tsx";
import { RentalsView } from "./views/rentals.tsx";
import { ReportView } from "./views/report.tsx";
import { SignIn } from "./views/sign_in.tsx";
import { SweepView } from "./views/sweep.tsx";
import { SweepsView } from "./views/sweeps.tsx";
import { UsageView } from "./views/usage.tsx";

const NAVIGATION = [
  ["", "Report"],
  ["gpus", "GPUs"],
  ["jobs", "Jobs"],
  ["sweeps", "Sweeps"],
  ["models", "Models"],
  ["rentals", "Rentals"],
  ["usage", "Usage"],
];

function View({ view, id }: { view: string; id?: string }): VNode {
  if (view === "") return <ReportView />;
  if (view === "gpus") return <GpusView />;
  if (view === "jobs") return id ? <JobView id={id} /> : <JobsView />;
  if (view === "sweeps") return id ? <SweepView id={id} /> : <SweepsView />;
  if (view === "compare") return <CompareView />;
  if (view === "models") return <ModelsView />;
  if (view === "rentals") return <RentalsView />;
  if (view === "usage") return <UsageView />;
  return (
    <Empty title="There is nothing at this address">
      <a href="#/">Go to the report</a>
    </Empty>
  );
}

function Dashboard(): VNode {
  const { view, id } = useRoute();
  const state = useShared(connection);
  const { data: about } = useTool("view_project", {}, { everyMs: Infinity });
  useEffect(() => viewer.set(about), [about]);
  const [main, isFirstView] = [useRef<HTMLElement>(null), useRef(true)];
  // As after loading a page, a new view starts at its top, and the keyboard goes on from there.
  useEffect(() => {
    if (!isFirstView.current) main.current!.focus({ preventScroll: true });
    isFirstView.current = false;
    scrollTo(0, 0);
  }, [view, id]);
  return (
    <>
      <header class="top">
        <a class="brand plain" href="#/">
          <img src="/ui/icon.svg" alt="" width="22" height="22" />
          <strong>gpubroker</strong>
          <span class="muted cut">{about && projectLabel(about.project)}</span>
        </a>
        <nav class="tabs" aria-label="Views">
          {NAVIGATION.map(([name, text]) => (
            <a key={name} href={addressOf(name)} aria-current={name === view ? "page" : undefined}>{text}</a>
          ))}
        </nav>
        <div class="controls">
          {about && about.user !== LOCAL_USER && <span class="muted small">{about.user}</span>}
          {about?.is_demo && <span class="badge warn">simulated GPUs</span>}
          <span class={`badge ${state === "live" ? "good" : state === "lost" ? "bad" : "idle"}`}>
            {state === "lost" ? "offline" : state}
          </span>
          <ThemeButton />
        </div>
      </header>
      {state === "lost" && (
        <div class="banner bad" role="alert">
          The connection is lost, so what you see may be out of date. Your jobs go on. Trying again…
        </div>
      )}
      <main ref={main} tabIndex={-1}>
        <View key={`${view}/${id}`} view={view} id={id} />
      </main>
    </>
  );
}

export function App(): VNode {
  const current = useShared(token);
  return useShared(connection) === "refused" ? <SignIn /> : <Dashboard key={current} />;
}
