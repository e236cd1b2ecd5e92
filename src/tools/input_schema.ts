import { z } from "zod";
import type { AnyTool } from "./tool.ts";

export interface PropertySchema {
  type?: string | string[];
  description?: string;
  enum?: string[];
  items?: PropertySchema;
}

export interface InputSchema {
  type: "object";
  properties: Record<string, PropertySchema>;
  required?: string[];
  [keyword: string]: unknown;
}

/** The server checks these itself. Some clients drop them, and for the others they only cost tokens. */
const NOT_PUBLISHED = [
  "$schema",
  "minimum",
  "maximum",
  "exclusiveMinimum",
  "minLength",
  "maxLength",
  "maxItems",
  "pattern",
  "propertyNames",
];

/** A flat JSON Schema that every known client accepts. */
export function inputSchemaOf(tool: AnyTool): InputSchema {
  const schema = z.toJSONSchema(tool.input, { io: "input" });
  return JSON.parse(JSON.stringify(schema, (key, value) => NOT_PUBLISHED.includes(key) ? undefined : value));
}
