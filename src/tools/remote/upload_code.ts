import { z } from "zod";
import { sum } from "../../base/collections.ts";
import { sha256 } from "../../base/hash.ts";
import { invalidArgument } from "../../errors/error.ts";
import { saveBlobs } from "../../workspace/snapshot/store.ts";
import { MAX_FILES } from "../../workspace/snapshot/take.ts";
import { checkAcceptsUploads, MAX_UPLOAD_BYTES, type Receipt, receiveCode } from "../../workspace/snapshot/uploads.ts";
import { type Bounds, list, text } from "../bounded.ts";
import { path } from "../parameters.ts";
import { defineTool, PERSON_RESULT_BYTES } from "../tool.ts";

export const MAX_BLOBS = 500;
export const MAX_NAMED_PATHS = 1000;

const FILES: Bounds = {
  most: MAX_FILES,
  tooMany: { what: "files or links in the code", hint: "Add what is not code to .gitignore." },
};
const size = z.int().nonnegative().max(MAX_UPLOAD_BYTES);
const file = [path, text(64).regex(/^[0-9a-f]{64}$/), z.boolean(), size] as const;
const YEAR_9999_MS = 253_402_300_800_000;

const code = z.strictObject({
  base: text(64).optional(),
  removed: list(path, FILES),
  files: list(z.tuple([...file, z.int().nonnegative().max(YEAR_9999_MS)]), FILES),
  symlinks: list(z.tuple([path, path]), FILES),
  repository: z.strictObject({ files: list(z.tuple([...file]), { most: MAX_NAMED_PATHS }), prefix: text(4096) })
    .optional(),
  commit: text(64).regex(/^[0-9a-f]{40,64}$/).nullable(),
  dirty: z.boolean(),
  checkout: path,
  folderName: path,
  folders: list(path, { most: MAX_NAMED_PATHS }),
  leftBehind: list(path, { most: MAX_NAMED_PATHS }),
});

export const uploadCode = defineTool({
  name: "upload_code",
  description: "Store files, a list of a checkout's code, or both. `payload` holds the files one after another.",
  returns: "With `code`: its `upload_id`, or what is still needed",
  scope: "run",
  changes: true,
  startsWork: true,
  maxResultBytes: PERSON_RESULT_BYTES,
  input: z.strictObject({
    sizes: list(size, { most: MAX_BLOBS }).default([]),
    payload: z.instanceof(Uint8Array).default(new Uint8Array()),
    code: code.optional(),
  }),
  async run({ sizes, payload, code }, context): Promise<Receipt | Record<string, never>> {
    const { broker, caller } = context;
    const policy = await context.policy();
    checkAcceptsUploads(policy);
    if (sum(sizes) !== payload.length) {
      throw invalidArgument("The files' sizes do not add up to what was sent.", "Launch again.");
    }
    let end = 0;
    // A file is stored under the hash that is worked out here, so no upload can stand in for another's file.
    const blobs = sizes.map((size) => payload.subarray(end, end += size));
    if (blobs.length) await saveBlobs(broker.db, blobs.map((blob) => [sha256(blob), blob]));
    return code ? await receiveCode(broker, policy, caller.user, code) : {};
  },
});
