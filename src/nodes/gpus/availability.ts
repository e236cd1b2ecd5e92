import { sum } from "../../base/collections.ts";
import type { Settings } from "../../policy/schema.ts";
import type { Link } from "../channel/link.ts";
import type { Holder } from "../channel/replies/host.ts";
import type { Target } from "../target.ts";
import type { Gpu, GpuProcess } from "./parse.ts";
import type { Reading } from "./reader.ts";
import { hiddenBy } from "./visible.ts";

export interface GpuStatus extends Gpu {
  availability: "available" | "busy" | "reserved" | "unknown_unavailable";
  why: string | null;
  holder: Holder | null;
  /** Whether the policy and CUDA_VISIBLE_DEVICES let this project use it. */
  allowed: boolean;
  /** The CUDA_VISIBLE_DEVICES that leaves it out, in words. */
  hiddenBy: string | null;
}

export interface NodeSurvey {
  reading: Reading;
  gpus: GpuStatus[];
}

/** Desktop programs open compute contexts too, and hold them all day. */
const DESKTOP =
  /^(Xorg|X|Xwayland|gnome-[\w-]+|mutter[\w-]*|kwin\w*|plasmashell|sddm[\w-]*|gdm[\w-]*|xdg-desktop-portal[\w-]*|nautilus|snapd-desktop-integration|chrome|chromium[\w-]*|firefox[\w-]*|brave|msedge|code|cursor|electron|slack|discord|zoom|spotify|steam\w*|obs|nxnode\.bin|rustdesk|anydesk|teamviewer\w*|sunshine|dcvagent)$/i;

/** Less than any CUDA context takes. */
const NO_CONTEXT_MIB = 100;
const MAX_NAMED_SHARES = 2;

function isDesktop({ name }: GpuProcess): boolean {
  return name.includes("--type=gpu-process") || DESKTOP.test(name.split(" ")[0].split("/").at(-1)!);
}

type Verdict = [GpuStatus["availability"], string | null];

function judge(gpu: Gpu, processes: GpuProcess[] | undefined, holder: Holder | null, settings: Settings): Verdict {
  if (holder?.shares) {
    const shares = holder.shares.slice(0, MAX_NAMED_SHARES).map(({ job_id, share_vram_gb }) =>
      `${job_id ?? "another run"} (${share_vram_gb ?? "?"} GB)`
    );
    const more = holder.shares.length - shares.length;
    return ["reserved", `shared by ${shares.join(", ")}${more ? ` and ${more} more` : ""}`];
  }
  if (holder) {
    const isModel = holder.job_id?.startsWith("reservation-") && holder.name?.startsWith("model ");
    const who = isModel ? `the ${holder.name}` : holder.job_id ?? "another run";
    return ["reserved", `held by ${who}${holder.user ? ` (${holder.user})` : ""}`];
  }
  if (gpu.fault) return ["unknown_unavailable", gpu.fault];
  if (gpu.mig) return ["unknown_unavailable", "MIG is enabled, and slices are not offered"];
  if (gpu.mode === "prohibited") return ["unknown_unavailable", "its compute mode is Prohibited"];
  if (gpu.used === null || gpu.free === null) return ["unknown_unavailable", "its memory cannot be read"];
  const work = processes?.find((process) => !isDesktop(process));
  if (work) return ["busy", `a compute process is on it${work.pid === null ? "" : ` (pid ${work.pid})`}`];
  // What the host's other programs take of shared memory is not use of the GPU.
  const used = gpu.unified ? sum((processes ?? []).map(({ memory }) => memory ?? 0)) : gpu.used;
  if (used > settings.busy_memory_mib) return ["busy", `${used} MiB are in use`];
  if (!processes && used > NO_CONTEXT_MIB) {
    return ["unknown_unavailable", `${used} MiB are in use, and its processes cannot be listed`];
  }
  if (gpu.free < settings.min_free_memory_mib) return ["busy", `only ${gpu.free} MiB are free (min_free_memory_mib)`];
  return ["available", gpu.unified ? "its memory is shared with the host" : null];
}

export function leaseHolders(node: { link: Link }, reading: Reading): Promise<Record<string, Holder | undefined>> {
  return node.link.request("leases", { uuids: reading.gpus.map(({ uuid }) => uuid) });
}

/** Every run that has a GPU, or a share of it. */
export function runsHolding(holder: Holder | null | undefined): Holder[] {
  return holder ? holder.shares ?? [holder] : [];
}

/** The one rule for `allowed_gpu_names`, for our own GPUs and for those on offer. `name` is nvidia-smi's. */
export function isAllowedName(name: string, allowed: string[]): boolean {
  return allowed.length === 0 || allowed.some((part) => name.includes(part));
}

/** Whether the policy lets this project use the GPU. */
export function isAllowed(
  { name, index }: Gpu,
  { gpuIndices }: Target,
  { allowed_gpu_names: names }: Settings,
): boolean {
  return isAllowedName(name, names) && (gpuIndices?.includes(index) ?? true);
}

/** Judges a reading together with the leases as they are now. Those of a reading that began after `askedAt` will do. */
export async function surveyNode(
  node: { target: Target; link: Link },
  settings: Settings,
  reading: Reading,
  askedAt = Infinity,
): Promise<NodeSurvey> {
  const holders = (reading.beganAt >= askedAt && reading.holders) || await leaseHolders(node, reading);
  const gpus = reading.gpus.map((gpu): GpuStatus => {
    const holder = holders[gpu.uuid] ?? null;
    const [availability, why] = judge(gpu, reading.processes.get(gpu.uuid), holder, settings);
    const hidden = hiddenBy(gpu, reading, node.target);
    const allowed = !hidden && isAllowed(gpu, node.target, settings);
    return { ...gpu, availability, why, holder, allowed, hiddenBy: hidden };
  });
  return { reading, gpus };
}

/** The GPUs as they will be once a run that holds some of them has ended. Whatever else is on them stays. */
export async function gpusWithout(
  runId: string,
  link: Link,
  settings: Settings,
  { reading, gpus }: NodeSurvey,
): Promise<GpuStatus[]> {
  const held = gpus.filter(({ holder }) => holder?.run_id === runId && !holder.shares);
  const pids = held.flatMap(({ uuid }) => reading.processes.get(uuid) ?? []).flatMap(({ pid }) => pid ?? []);
  const described = pids.length ? await link.request("processes", { pids, run_ids: [runId] }) : [];
  const isOwn = ({ pid }: GpuProcess): boolean => described.some((found) => found.pid === pid && found.run_id);
  return gpus.map((gpu) => {
    const processes = reading.processes.get(gpu.uuid);
    if (!held.includes(gpu) || !processes || gpu.used === null || gpu.free === null) return gpu;
    const freed = sum(processes.filter(isOwn).map(({ memory }) => memory ?? 0));
    const after = { ...gpu, used: gpu.used - freed, free: gpu.free + freed, holder: null };
    const [availability, why] = judge(after, processes.filter((process) => !isOwn(process)), null, settings);
    return { ...after, availability, why };
  });
}

/** Cards report a little less than their nominal size: 81,559 MiB is an 80 GB card, and 23,034 MiB a 24 GB one. */
export function nominalGb(totalMib: number): number {
  const gib = totalMib / 1024;
  return [2, 3, 4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 94, 96, 128, 141, 180, 192]
    .find((size) => size >= gib - 0.01 && size * 0.93 <= gib) ?? Math.round(gib);
}

/** An index, which more programs understand, unless CUDA would number the GPUs differently from nvidia-smi. */
export function visibleAs(gpu: Gpu, all: Gpu[]): string {
  const isShifted = all.some(({ fault, mig, index }, position) => fault || mig || index !== position);
  return isShifted && !gpu.unified ? gpu.uuid : String(gpu.index);
}
