export function chunks<T>(items: T[], size: number): T[][] {
  return Array.from({ length: Math.ceil(items.length / size) }, (_, i) => items.slice(i * size, (i + 1) * size));
}

export function sum(values: number[]): number {
  return values.reduce((total, value) => total + value, 0);
}

/** The mean of the values that are known, or null if none is. */
export function mean(values: (number | null)[]): number | null {
  const known = values.filter((value) => value !== null);
  return known.length ? sum(known) / known.length : null;
}

export function round(value: number, digits: number): number {
  return Number(value.toFixed(digits));
}

/** Remembers the most recently made values. A promise that rejects is forgotten, so that the next caller tries again. */
export class Memo<T> {
  readonly #values = new Map<string, Promise<T>>();

  constructor(private readonly size = 64) {}

  get(key: string, make: () => Promise<T>): Promise<T> {
    let value = this.#values.get(key);
    if (!value) {
      value = make();
      this.#values.set(key, value);
      value.catch(() => this.#values.delete(key));
      if (this.#values.size > this.size) this.#values.delete(this.#values.keys().next().value!);
    }
    return value;
  }

  clear(): void {
    this.#values.clear();
  }
}
