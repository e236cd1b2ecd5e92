import { jsonSize } from "../base/text.ts";

/** Leaves room in a 32 KiB result for what surrounds the list. */
const LIST_BYTES = 26_000;

/** As many leading items as fit, and always at least one. */
export function fitting<T>(items: T[], budget: number = LIST_BYTES): T[] {
  const tooMany = items.findIndex((item) => (budget -= jsonSize(item) + 1) < 0);
  return tooMany < 0 ? items : items.slice(0, Math.max(1, tooMany));
}

export function pageOf<T>(all: T[], cursor: string | undefined, budget?: number): { items: T[]; next_cursor?: string } {
  const start = Number(cursor ?? 0);
  const items = fitting(all.slice(start), budget);
  return { items, next_cursor: start + items.length < all.length ? String(start + items.length) : undefined };
}
