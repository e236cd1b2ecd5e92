import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { callTool, type Fault } from "../data/api.ts";
import { useShared } from "../data/shared.ts";
import { viewer } from "../data/viewer.ts";
import { FaultBox } from "./states.tsx";

const WHICH_CODE = "the project's code as it is now, or with the same code if that was uploaded";
const WORDS = {
  stop: {
    verb: "Stop",
    job: "It gets its signal, and is killed after its grace period. The files that it has written are kept.",
    sweep: "Its running runs are stopped and its queued ones are cancelled. Results so far are kept.",
  },
  retry: {
    verb: "Retry",
    job: `It runs again with ${WHICH_CODE}, and starts with the files that it wrote.`,
    sweep: `Its failed and stopped runs are queued again, with ${WHICH_CODE}.`,
  },
};

export interface ActionProps {
  action: keyof typeof WORDS;
  kind: "job" | "sweep";
  id: string;
  owner: string;
  /** What the question calls it. */
  label: string;
}

/** A button that stops or retries, after a confirmation. Give it its action as `key`, so that an open question never changes. */
export function Action({ action, kind, id, owner, label }: ActionProps): VNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const [{ isBusy, fault }, setState] = useState<{ isBusy?: boolean; fault?: Fault }>({});
  const who = useShared(viewer);
  const isOthers = who?.changes_only_own && who.user !== owner;
  const whyNot = !who || who.scope === "read"
    ? "This token may only read"
    : isOthers
    ? `Only ${owner} can do this`
    : undefined;
  const words = WORDS[action];
  const ask = (): void => {
    setState({});
    dialog.current!.showModal();
  };
  const confirm = async (): Promise<void> => {
    setState({ isBusy: true });
    const { error } = await callTool("manage_gpu_job", { action, job_id: id, queue: action === "retry" || undefined });
    setState({ fault: error });
    if (!error) dialog.current?.close();
  };
  return (
    <>
      <button
        type="button"
        disabled={whyNot !== undefined}
        title={whyNot}
        onClick={ask}
      >
        {words.verb}
      </button>
      <dialog ref={dialog} aria-label={`${words.verb} this ${kind}?`}>
        <h2>{words.verb} this {kind}?</h2>
        <p class="mono">{label}</p>
        <p class="muted">{words[kind]}</p>
        {fault && <FaultBox fault={fault} />}
        <div class="controls">
          <button type="button" onClick={() => dialog.current!.close()}>Cancel</button>
          <button type="button" class={`primary ${action}`} disabled={isBusy} onClick={confirm}>
            {words.verb} {kind}
          </button>
        </div>
      </dialog>
    </>
  );
}
