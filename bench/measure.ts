export interface Figure {
  what: string;
  ours: number;
  unit: string;
  /** With a baseline, the target is for the ratio of ours to it. */
  baseline?: number;
  atMost?: number;
  atLeast?: number;
}

export function median(values: number[]): number {
  return values.toSorted((a, b) => a - b)[Math.floor(values.length / 2)];
}

/** Epoch milliseconds, with a fraction, comparable with Python's `time.time()`. */
export function now(): number {
  return performance.timeOrigin + performance.now();
}

export async function timed(work: () => Promise<unknown>): Promise<number> {
  const began = performance.now();
  await work();
  return performance.now() - began;
}

export function pause(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

/** Medians of measurements that take turns, so that drift in the machine's speed hits all alike. The first rounds warm up. */
export async function alternate(
  rounds: number,
  measurements: (() => Promise<number>)[],
  warmUp = 3,
): Promise<number[]> {
  const samples = measurements.map((): number[] => []);
  for (let round = -warmUp; round < rounds; round++) {
    for (const [index, measure] of measurements.entries()) {
      const value = await measure();
      if (round >= 0) samples[index].push(value);
    }
  }
  return samples.map(median);
}
