import { Buffer } from "node:buffer";
import { basename, dirname, extname, join } from "node:path";
import { z } from "zod";
import { entriesOf, isWithin, realPath, statOf } from "../../base/paths.ts";
import { fromUtf8, quote, wholeCharacters } from "../../base/text.ts";
import { BrokerError, invalidArgument } from "../../errors/error.ts";
import { type Attempt, placementOf } from "../../jobs/attempt.ts";
import { shownPath } from "../../jobs/report/view.ts";
import { findJob } from "../../jobs/store.ts";
import { isInside } from "../../policy/place.ts";
import { text } from "../bounded.ts";
import { id } from "../parameters.ts";
import { defineView } from "./view.ts";

export interface FolderEntry {
  name: string;
  kind: "folder" | "image" | "file" | "link";
  size: number;
}

export type FileView =
  | { kind: "folder"; entries: FolderEntry[]; count: number }
  | { kind: "image"; size: number; data_url: string }
  | { kind: "text"; size: number; text: string; is_cut: boolean }
  | { kind: "binary"; size: number };

const MAX_ENTRIES = 1000;
const MAX_IMAGE_BYTES = 8 * 1024 * 1024;
const MAX_TEXT_BYTES = 200 * 1024;
const IMAGE_TYPES = new Map([
  [".png", "png"],
  [".jpg", "jpeg"],
  [".jpeg", "jpeg"],
  [".gif", "gif"],
  [".webp", "webp"],
  [".svg", "svg+xml"],
]);

function imageTypeOf(path: string, size: number): string | undefined {
  return size <= MAX_IMAGE_BYTES ? IMAGE_TYPES.get(extname(path).toLowerCase()) : undefined;
}

/** Links above the folder are the user's own, and are followed. The folder itself may be one that the job made. */
function folderAtHome(job: Attempt): string {
  const target = placementOf(job)?.target;
  const folder = shownPath(job, job.request.outputDir);
  if (!isInside(job.request.outputDir) && target?.address.ssh) {
    throw invalidArgument(`The job's files are on ${target.id}, in ${folder}.`, "Only files in the project come home.");
  }
  return join(realPath(dirname(folder)), basename(folder));
}

function listing(folder: string): FileView {
  const all = entriesOf(folder)
    .sort((a, b) =>
      Number(b.isDirectory) - Number(a.isDirectory) || a.name.localeCompare(b.name, "en", { numeric: true })
    );
  const entries = all.slice(0, MAX_ENTRIES).map(({ name, isDirectory, isSymlink }): FolderEntry => {
    const size = statOf(join(folder, name), { follow: false })?.size ?? 0;
    return {
      name,
      size,
      kind: isDirectory ? "folder" : isSymlink ? "link" : imageTypeOf(name, size) ? "image" : "file",
    };
  });
  return { kind: "folder", entries, count: all.length };
}

function contentOf(path: string, size: number): FileView {
  const imageType = imageTypeOf(path, size);
  using file = Deno.openSync(path);
  const room = new Uint8Array(imageType ? size : Math.min(size, MAX_TEXT_BYTES));
  const bytes = room.subarray(0, file.readSync(room) ?? 0);
  if (imageType) {
    return { kind: "image", size, data_url: `data:image/${imageType};base64,${Buffer.from(bytes).toString("base64")}` };
  }
  if (bytes.includes(0)) return { kind: "binary", size };
  return { kind: "text", size, text: fromUtf8(wholeCharacters(bytes)), is_cut: size > bytes.length };
}

export const viewFile = defineView({
  name: "view_file",
  description: "A folder's entries, an image, or the start of a text file, from the job's output folder at home.",
  input: z.strictObject({ job_id: id, path: text(4096).default("") }),
  subjects: { job_id: { use: "read" } },
  async run({ job_id, path }, { broker: { db, policy } }): Promise<FileView> {
    const folder = folderAtHome(await findJob(db, await policy.ref(), job_id));
    const real = realPath(join(folder, path));
    if (!isWithin(real, folder)) {
      throw new BrokerError("POLICY_DENIED", `${quote(path)} leads outside the job's folder.`, {
        hint: "The dashboard shows only what is in that folder. Open the rest on the broker's machine.",
      });
    }
    const info = statOf(real, { follow: false });
    if (info?.isDirectory || (!info && real === folder)) return listing(real);
    if (info?.isFile) return contentOf(real, info.size);
    throw invalidArgument(
      `The job's folder has no file ${quote(path)}.`,
      "It may have been deleted, or not be home yet.",
    );
  },
});
