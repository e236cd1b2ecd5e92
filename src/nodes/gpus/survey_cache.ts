import { Memo } from "../../base/collections.ts";
import { type BrokerError, orError } from "../../errors/error.ts";
import type { Settings } from "../../policy/schema.ts";
import type { Connection } from "../connection.ts";
import { connectionKey, type Target } from "../target.ts";
import { type NodeSurvey, surveyNode } from "./availability.ts";

/** Caches each node's GPU survey for one pass over the queue, so that many jobs cost one probe. */
export class SurveyCache {
  /** A `performance.now()` time. A reading that began later is fresh. */
  readonly since = performance.now();
  /** The ids of the nodes that one job has already waited for in vain. The next job does not wait for them again. */
  readonly slowNodes = new Set<string>();
  readonly #surveys = new Map<string, Memo<NodeSurvey | BrokerError>>();

  constructor(readonly settings: Settings) {}

  survey(target: Target, { link, gpus }: Connection, age: "recent" | "fresh"): Promise<NodeSurvey | BrokerError> {
    const key = connectionKey(target);
    if (!this.#surveys.has(key)) this.#surveys.set(key, new Memo());
    // Jobs from different shells may see different GPUs of this machine.
    return this.#surveys.get(key)!.get(JSON.stringify([age, target.visibleDevices]), () => {
      const askedAt = performance.now();
      const reading = age === "fresh" ? gpus.fresh(this.since) : gpus.recent();
      return orError(reading.then((read) => surveyNode({ target, link }, this.settings, read, askedAt)));
    });
  }

  /** After a start on the node, its leases are no longer as they were. */
  forget(target: Target): void {
    this.#surveys.delete(connectionKey(target));
  }
}
