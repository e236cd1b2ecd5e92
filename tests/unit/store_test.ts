import assert from "node:assert/strict";
import { sha256 } from "../../src/base/hash.ts";
import { utf8 } from "../../src/base/text.ts";
import {
  loadBlobs,
  loadManifest,
  pruneSnapshots,
  saveSnapshot,
  type SnapshotFile,
} from "../../src/nodes/snapshot/store.ts";
import { openStore } from "../../src/store/open.ts";

Deno.test("the store drops old snapshots that nothing needs, and only their own files", async () => {
  const folder = Deno.makeTempDirSync();
  const db = await openStore(folder);
  const file = (text: string): SnapshotFile => [text, sha256(text), false, text.length];
  for (const id of ["old", "needed"]) {
    const manifest = { files: [file(id), file("common"), file("")], symlinks: [], large: [], others: [] };
    await saveSnapshot(db, { id, codeHash: id, manifest }, ([text]) => utf8(text));
  }
  for (const table of ["snapshots", "blobs"]) await db.query(`UPDATE ${table} SET used_at = 0`);
  await pruneSnapshots(db, ["needed"]);
  await assert.rejects(loadManifest(db, "old"), { code: "JOB_NOT_FOUND" });
  await assert.rejects(loadBlobs(db, [file("old")]));
  assert.deepEqual((await loadBlobs(db, (await loadManifest(db, "needed")).files)).map(({ length }) => length), [
    6,
    6,
    0,
  ]);
  await db.close();
  Deno.removeSync(folder, { recursive: true });
});
