/** Resolves after `ms`, or early when `signal` aborts. */
export function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  return new Notifier().wait(ms, signal);
}

/** Aborts when either of the two does. */
export function eitherSignal(one: AbortSignal | undefined, other: AbortSignal | undefined): AbortSignal | undefined {
  return one && other ? AbortSignal.any([one, other]) : one ?? other;
}

export const TIMED_OUT: unique symbol = Symbol("timed out");

/** Stops waiting at `deadline` (epoch ms). The work itself goes on. */
export async function within<T>(work: Promise<T>, deadline: number): Promise<T | typeof TIMED_OUT> {
  let timer: ReturnType<typeof setTimeout> | undefined;
  const expiry = new Promise<typeof TIMED_OUT>((resolve) => {
    if (Number.isFinite(deadline)) timer = setTimeout(resolve, timerDelay(deadline - Date.now()), TIMED_OUT);
  });
  try {
    return await Promise.race([work, expiry]);
  } finally {
    clearTimeout(timer);
  }
}

function timerDelay(ms: number): number {
  return Math.min(Math.max(ms, 0), 2 ** 31 - 1);
}

/** Wakes whoever waits. `count` tells a caller whether anything happened while it was not waiting. */
export class Notifier {
  count = 0;
  readonly #waiters = new Set<() => void>();

  notify(): void {
    this.count++;
    for (const wake of [...this.#waiters]) wake();
  }

  /** Waits only if `count` is still `seen`. It always lets I/O run, which a loop over a synchronous store would not. */
  waitSince(seen: number, ms: number, signal?: AbortSignal): Promise<void> {
    return this.count === seen ? this.wait(ms, signal) : new Promise((resolve) => setImmediate(resolve));
  }

  wait(ms: number, signal?: AbortSignal): Promise<void> {
    if (signal?.aborted) return Promise.resolve();
    return new Promise((resolve) => {
      const wake = (): void => {
        clearTimeout(timer);
        this.#waiters.delete(wake);
        signal?.removeEventListener("abort", wake);
        resolve();
      };
      const timer = setTimeout(wake, timerDelay(ms));
      this.#waiters.add(wake);
      signal?.addEventListener("abort", wake);
    });
  }
}

/** Lets at most `size` pieces of work run at a time, in order of arrival. */
export class Semaphore {
  #free: number;
  readonly #queue: (() => void)[] = [];

  constructor(size = 1) {
    this.#free = size;
  }

  async run<T>(work: () => T | Promise<T>): Promise<T> {
    if (this.#free > 0) this.#free--;
    else await new Promise<void>((resolve) => this.#queue.push(resolve));
    try {
      return await work();
    } finally {
      const next = this.#queue.shift();
      if (next) next();
      else this.#free++;
    }
  }
}

/** Starts no more after a failure, and throws it only once the work in flight has ended. */
export async function forEachLimited<T>(items: T[], limit: number, work: (item: T) => Promise<void>): Promise<void> {
  const failures: unknown[] = [];
  let next = 0;
  await Promise.all(Array.from({ length: Math.min(limit, items.length) }, async () => {
    while (next < items.length && failures.length === 0) {
      await work(items[next++]).catch((error) => failures.push(error));
    }
  }));
  if (failures.length) throw failures[0];
}

/** Yields results in the order in which they arrive. The promises must not reject. */
export async function* asTheyArrive<T>(promises: Promise<T>[]): AsyncGenerator<T> {
  const pending = new Map(promises.map((promise, key) => [key, promise.then((value) => ({ key, value }))]));
  while (pending.size) {
    const { key, value } = await Promise.race(pending.values());
    pending.delete(key);
    yield value;
  }
}
