import { type Attempt, OWNER_LIMIT } from "../attempt.ts";
import { demandKeyOf } from "../request.ts";

/** The demands for which one pass has found no free GPU. With many users in line, most of them ask the same. */
export class FullDemands {
  readonly #keys = new Set<string>();

  #keyOf({ request }: Attempt, wants: string[]): string {
    return `${demandKeyOf(request)} ${wants.toSorted().join()}`;
  }

  /** The attempt has been tried, and waits for `wants`. */
  add(attempt: Attempt, wants: string[]): void {
    if (wants.length > 0 && !wants.includes(OWNER_LIMIT)) this.#keys.add(this.#keyOf(attempt, wants));
  }

  /** Whether another has just failed to get the very GPUs that this attempt is waiting for already. */
  covers(attempt: Attempt): boolean {
    if (this.#keys.size === 0 || attempt.phase.stage !== "waiting" || attempt.request.rent) return false;
    return this.#keys.has(this.#keyOf(attempt, attempt.phase.wants));
  }
}
