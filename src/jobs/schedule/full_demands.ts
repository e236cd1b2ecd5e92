import { type Attempt, OWNER_LIMIT } from "../attempt.ts";
import { demandKeyOf } from "../request.ts";

/** So many are tried all the same, so that a short line shows current reasons. */
const TRIES = 5;

/** The demands for which one pass has found no free GPU. With many users in line, most of them ask the same. */
export class FullDemands {
  readonly #tries = new Map<string, number>();

  #keyOf({ request }: Attempt, wants: string[]): string {
    return `${demandKeyOf(request)} ${wants.toSorted().join()}`;
  }

  /** The attempt has been tried, and waits for `wants`. */
  add(attempt: Attempt, wants: string[]): void {
    if (wants.length === 0 || wants.includes(OWNER_LIMIT)) return;
    const key = this.#keyOf(attempt, wants);
    this.#tries.set(key, (this.#tries.get(key) ?? 0) + 1);
  }

  /** Whether others have just failed to get the very GPUs that this attempt is waiting for already. */
  covers(attempt: Attempt): boolean {
    if (this.#tries.size === 0 || attempt.phase.stage !== "waiting" || attempt.request.rent) return false;
    return (this.#tries.get(this.#keyOf(attempt, attempt.phase.wants)) ?? 0) >= TRIES;
  }
}
