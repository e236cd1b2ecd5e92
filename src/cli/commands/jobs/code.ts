import type { Command } from "commander";
import { dirname, join } from "node:path";
import { statOf } from "../../../base/paths.ts";
import { plural, quote } from "../../../base/text.ts";
import { invalidArgument } from "../../../errors/error.ts";
import { readJobCode } from "../../../tools/shell/read_job_code.ts";
import { withSession } from "../../session.ts";

export function define(command: Command): void {
  command.argument("<id>", "a job's id, or its last characters").argument("<folder>", "a new folder");
  withSession(command, async (session) => {
    const [id, folder] = command.args;
    if (statOf(folder, { follow: false })) throw invalidArgument(`${quote(folder)} exists.`, "Name a new folder.");
    const place = (path: string): string => {
      if (path.split("/").includes("..")) {
        throw invalidArgument(`The code has the path ${quote(path)}.`, "Report this.");
      }
      Deno.mkdirSync(dirname(join(folder, path)), { recursive: true });
      return join(folder, path);
    };
    let [job_id, count] = [id, 0];
    for (let page = 0;; page++) {
      const { files, symlinks, code_hash, is_last, ...job } = await session.call(readJobCode, { job_id, page });
      for (const { path, executable, base64 } of files) {
        Deno.writeFileSync(place(path), Uint8Array.fromBase64(base64), { mode: executable ? 0o755 : 0o644 });
      }
      for (const [path, target] of symlinks) Deno.symlinkSync(target, place(path));
      [job_id, count] = [job.job_id, count + files.length];
      if (!is_last) continue;
      return session.report(
        { folder, code_hash, files: count },
        () => [`Wrote ${plural(count, "file")} to ${folder}.`],
      );
    }
  });
}
