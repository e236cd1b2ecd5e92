import { z } from "zod";
import { findJob } from "../../jobs/store.ts";
import { bySize, loadBlobs } from "../../workspace/snapshot/store.ts";
import { MAX_UPLOAD_BYTES } from "../../workspace/snapshot/uploads.ts";
import { defineView } from "../dashboard/view.ts";
import { id } from "../parameters.ts";

export const readJobCode = {
  ...defineView({
    name: "read_job_code",
    description: "One page of the files that a job ran. The last page has the links.",
    input: z.strictObject({ job_id: id, page: z.int().nonnegative().default(0) }),
    subjects: { job_id: { use: "read" } },
    async run({ job_id, page }, { broker: { db, policy, snapshots } }) {
      const { jobId, request } = await findJob(db, await policy.ref(), job_id);
      const manifest = await snapshots.manifest(request.snapshotId);
      const pages = bySize(manifest.files);
      const [batch = [], isLast] = [pages[page], page >= pages.length - 1];
      const blobs = batch.length ? await loadBlobs(db, batch) : [];
      return {
        job_id: jobId,
        code_hash: request.codeHash,
        files: batch.map(([path, , executable], index) => ({ path, executable, base64: blobs[index].toBase64() })),
        symlinks: isLast ? manifest.symlinks : [],
        is_last: isLast,
      };
    },
  }),
  maxResultBytes: 2 * MAX_UPLOAD_BYTES,
};
