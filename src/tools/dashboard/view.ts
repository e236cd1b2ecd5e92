import type { z } from "zod";
import { PERSON_RESULT_BYTES, type Tool } from "../tool.ts";

/** A tool that only reads, for people's front ends. No server lists it. */
export function defineView<Schema extends z.ZodObject, Output extends object>(
  view: Pick<Tool<Schema, Output>, "name" | "description" | "input" | "subjects" | "run">,
): Tool<Schema, Output> {
  return { ...view, returns: "", scope: "read", changes: false, isRepeated: true, maxResultBytes: PERSON_RESULT_BYTES };
}
