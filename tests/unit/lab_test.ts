import assert from "node:assert/strict";
import { isAbsolute, join, normalize } from "node:path";
import * as fc from "fast-check";
import { jsonLine, LineReader } from "../../src/base/lines.ts";
import { joinBytes } from "../../src/base/text.ts";
import { csvLines } from "../../src/cli/render/csv.ts";
import { fadedGpuSeconds } from "../../src/jobs/store/recent_use.ts";
import { isSameHost } from "../../src/nodes/target.ts";
import { quotaOf } from "../../src/policy/quotas.ts";
import { serverAddress } from "../../src/remote/link.ts";
import { isPlainPath, staysInside } from "../../src/workspace/snapshot/check_upload.ts";

Deno.test("no chain of links that an upload may hold leads out of its folder, on a real file system", () => {
  const pathOf = (names: string[]) =>
    fc.array(fc.constantFrom(...names), { minLength: 1, maxLength: 4 }).map((each) => each.join("/"));
  const link = fc.tuple(fc.constantFrom("x", "y", "d/x", "d/y", "d/d/x"), pathOf(["..", ".", "", "d", "x", "y"]));
  let followed = 0;
  fc.assert(
    fc.property(fc.uniqueArray(link, { selector: ([path]) => path, minLength: 3 }), (links) => {
      const outer = Deno.realPathSync(Deno.makeTempDirSync());
      const top = join(outer, "top");
      Deno.mkdirSync(join(top, "d/d"), { recursive: true });
      const accepted = links.filter(staysInside);
      for (const [path, target] of accepted) Deno.symlinkSync(target, join(top, path));
      const reached = accepted.flatMap(([path]) => {
        try {
          return [Deno.realPathSync(join(top, path))];
        } catch {
          return [];
        }
      });
      Deno.removeSync(outer, { recursive: true });
      followed += reached.length;
      return reached.every((real) => `${real}/`.startsWith(`${top}/`));
    }),
    { numRuns: 500, seed: 1 },
  );
  assert.ok(followed > 50);
});

Deno.test("a path that an upload may hold is its own normal form, and goes only down", () => {
  const names = fc.array(
    fc.constantFrom("..", ".", "", "a", "é", "\0", "\ud800", "..a", "a".repeat(256), "é".repeat(128)),
    { maxLength: 4 },
  );
  fc.assert(fc.property(names, (each) => {
    const path = each.join("/");
    assert.equal(isPlainPath(path), each.length > 0 && each.every((name) => ["a", "é", "..a"].includes(name)));
    return !isPlainPath(path) || (normalize(path) === path && !isAbsolute(path));
  }));
  assert.deepEqual([64, 65].map((depth) => isPlainPath(Array(depth).fill("a").join("/"))), [true, false]);
});

Deno.test("lines and raw bytes are read alike however the stream is cut into parts", async () => {
  const raw = new Uint8Array([10, 10, 123, 0, 10]);
  const whole = joinBytes([new Uint8Array([10]), jsonLine({ a: "é\n" }), raw, jsonLine(2), new Uint8Array([10, 123])]);
  for (let size = 1; size <= whole.length; size++) {
    const parts = Array.from(
      { length: Math.ceil(whole.length / size) },
      (_, n) => whole.subarray(n * size, (n + 1) * size),
    );
    const outer = new LineReader(ReadableStream.from(parts));
    assert.deepEqual(await outer.line(), { a: "é\n" });
    const [reader, bytes] = [new LineReader(outer.rest()), [] as number[]];
    while (bytes.length < raw.length) bytes.push(...(await reader.upTo(raw.length - bytes.length))!);
    assert.deepEqual([bytes, await reader.line(), await reader.line()], [[...raw], 2, null]);
  }
});

Deno.test("a name stays text in CSV", () => {
  const names = [
    "alice",
    "3dlab",
    "/srv/a b",
    'a"b,c',
    "=1+1",
    "+1",
    "-x",
    "@x",
    "\t=1",
    "007",
    "1e5",
    "2026-01",
    "TRUE",
  ];
  assert.deepEqual(
    csvLines(names.map((name) => [name, -1.5])).map((line) => line.replace(/,-1\.5$/, "")),
    [
      "alice",
      "3dlab",
      '"/srv/a b"',
      '"a""b,c"',
      "'=1+1",
      "'+1",
      "'-x",
      "'@x",
      `"'\t=1"`,
      "'007",
      "'1e5",
      "'2026-01",
      "'TRUE",
    ],
  );
});

Deno.test("GPU time counts half after an hour, and holding a GPU adds to it", () => {
  assert.equal(fadedGpuSeconds({ gpu_seconds: 1000, gpus: 0, at: 0 }, 3_600_000), 500);
  assert.equal(Math.round(fadedGpuSeconds({ gpu_seconds: 0, gpus: 2, at: 0 }, 10_000)), 20);
  assert.equal(fadedGpuSeconds({ gpu_seconds: 7, gpus: 2, at: 5000 }, 0), 7);
});

Deno.test("a user's own quota wins key by key, whatever the user is called", () => {
  const users = { "*": { max_gpus: 2, max_usd: 5 }, alice: { max_usd: 0 } };
  const quotas = ["alice", "constructor"].flatMap((
    user,
  ) => [quotaOf({ users }, user, "max_gpus"), quotaOf({ users }, user, "max_usd")]);
  assert.deepEqual(quotas, [2, 0, 2, 5]);
  assert.equal(quotaOf({ users: {} }, "alice", "max_gpus"), undefined);
});

Deno.test("a drain covers a host's other spellings, and no other host", () => {
  for (const pair of [["gpu01", "me@GPU01.lab.org"], ["localhost", "127.0.0.1"], ["slurm:a", "slurm:a"]]) {
    assert.ok(isSameHost(pair[0], pair[1]), `${pair}`);
  }
  for (
    const pair of [["gpu01", "gpu011"], ["gpu01.a.org", "gpu01.b.org"], ["10", "10.0.0.1"], ["slurm:a", "slurm:a.b"]]
  ) assert.ok(!isSameHost(pair[0], pair[1]), `${pair}`);
});

Deno.test("a server's address is taken as people paste it", () => {
  for (
    const written of [
      "https://gpus.example.org",
      " https://GPUS.example.org:443/ ",
      "https://gpus.example.org/mcp",
      "https://gpus.example.org/ui#token=x",
    ]
  ) {
    assert.equal(serverAddress(written), "https://gpus.example.org");
  }
  assert.equal(serverAddress("http://[::1]:8000/vision/"), "http://[::1]:8000/vision");
  for (const written of ["gpus:8000", "ssh://gpus", "https://me:secret@gpus"]) {
    assert.throws(() => serverAddress(written), /is not valid/);
  }
});
