import { LOCAL_USER } from "../../identity/caller.ts";
import type { Output } from "./api.ts";
import { Shared } from "./shared.ts";

/** Who is looking. Undefined until the server has said. */
export const viewer = new Shared<Output<"view_project"> | undefined>(undefined);

/** Someone who works alone is shown no column of owners. */
export function hasOwners(work: { owner: string }[]): boolean {
  return work.some(({ owner }) => owner !== LOCAL_USER);
}
