import assert from "node:assert/strict";
import { join } from "node:path";
import { sha256 } from "../../src/base/hash.ts";
import { VERSION } from "../../src/base/self.ts";
import { REMOTE_TOOLS } from "../../src/tools/remote/all.ts";
import { ask, fakeModel } from "../rig/fake_model.ts";
import { HttpServer, toolCall } from "../rig/http_server.ts";
import { Laptop } from "../rig/laptop.ts";
import { test } from "../rig/needs.ts";
import { type Any, exists, finished, freePort, put, read, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";

/** Every call that takes a job's id, by what it does with the job. */
function callsOn(job_id: string): Record<"see" | "read" | "change", [string, object][]> {
  const job_ids = [job_id];
  return {
    see: [
      ["manage_gpu_job", { job_id }],
      ["wait_for_jobs", { job_ids, wait_sec: 0 }],
      ["read_job_metrics", { job_ids }],
      ["view_job", { job_id }],
      ["view_curves", { job_ids }],
      ["view_briefs", { job_ids }],
      ["view_news", { job_id }],
    ],
    read: [
      ["read_job_log", { job_id }],
      ["follow_job", { job_id, cursor: { offset: 0 } }],
      ["read_job_files", { job_id }],
      ["read_job_code", { job_id }],
      ["view_file", { job_id, path: "own.txt" }],
      ["view_changes", { job_id }],
      ["view_comparison", { job_ids }],
      ["diff_jobs", { from: job_id, to: job_id }],
    ],
    change: [
      ...["stop", "retry", "finish", "update_cadence"].map((
        action,
      ): [string, object] => ["manage_gpu_job", { action, job_id }]),
      ["fetch", { job_id }],
      ["describe_project", { retry_of: job_id }],
    ],
  };
}

Deno.test("every parameter that names a job, a sweep, a rental or a reservation has its owner checked", () => {
  // These name a node to reserve, and a smoke job of which only the success counts.
  const nameNothingOwned = ["reserve_node.node_id", "run_python_on_gpu.smoke_job_id", "run_sweep.smoke_job_id"];
  const unchecked = [...REMOTE_TOOLS.values()].flatMap(({ name, input, subjects = {} }) =>
    Object.keys(input.shape).filter((key) =>
      /(job|sweep|node|reservation)_ids?$|^(inputs|after|from|to|retry_of)$/.test(key)
    )
      .filter((key) => !(key in subjects)).map((key) => `${name}.${key}`)
  );
  assert.deepEqual(unchecked.sort(), nameNothingOwned);
});

test("each token is tried on each other user's and project's work", [], async (t) => {
  await using world = await World.local({ project: "vision", accept_uploads: true });
  const otherPolicy = put(
    join(world.dir, "speech/gpubroker.toml"),
    read(world.path("gpubroker.toml")).replace("vision", "speech"),
  );
  await world.json(["approve-policy", "--yes", "--config", otherPolicy]);
  const noLimit = ["--rate-limit", "0"];
  const [vision, speech] = await Promise.all(
    [noLimit, [...noLimit, "--config", otherPolicy]].map((args) => HttpServer.start(world, args)),
  );
  const users = await Promise.all([
    Laptop.of(world, "alice", vision.url, ["--project", "vision"]),
    Laptop.of(world, "bob", vision.url),
    Laptop.of(world, "carol", speech.url, ["--project", join(world.dir, "speech")]),
  ]);
  const [alice, bob, carol] = users;
  const at = (user: Laptop, server: Laptop) => new Laptop(world, user.name, server.server, user.token);
  const work = await Promise.all(users.map(async (user) => {
    const script = user.script(
      `open("own.txt", "w").write("x")\nmetrics(loss=1)\nraise KeyError("secret" + " of ${user.name}")`,
    );
    const job = await user.json(["run", "--gpu-count", "0", "--name", "baseline", script], { code: 1 });
    const sweep = await user.json([
      "sweep",
      script,
      "--gpu-count",
      "0",
      "--grid",
      "n=1",
      "--metric",
      "loss",
      "--wait-sec",
      "40",
    ]);
    const code = {
      removed: [],
      files: [],
      symlinks: [],
      commit: null,
      dirty: false,
      checkout: "/a",
      folderName: "a",
      folders: [],
      leftBehind: [],
    };
    const { upload_id } = (await user.api("upload_code", { code })).result;
    assert.match(JSON.stringify([job, sweep]), new RegExp(`secret of ${user.name}.*secret of ${user.name}`));
    return { user, job, sweep, code, upload_id };
  }));

  for (const asker of users) {
    for (const { user: owner, job, sweep, code, upload_id } of work.filter(({ user }) => user !== asker)) {
      await t.step(`${asker.name} on the work of ${owner.name}`, async () => {
        const isSameProject = asker.server === owner.server;
        const { see, read, change } = callsOn(job.job_id);
        const { sweep_id } = sweep;
        const script_path = "jobs/train.py";
        const own = work.find(({ user }) => user === asker)!;
        see.push(["manage_gpu_job", { job_id: sweep_id }], ["view_sweep", { sweep_id }], ["view_leaders", {
          sweep_id,
        }]);
        see.push(["list_gpu_jobs", { sweep_id }]);
        read.push(["read_job_log", { job_id: sweep_id }], ["view_started_runs", { sweep_id }]);
        read.push(["read_job_log", { job_id: job.job_id.slice(-6) }]);
        read.push(["manage_gpu_job", { action: "retry", job_id: own.job.job_id, inputs: [job.job_id] }]);
        change.push(["manage_gpu_job", { action: "stop", job_id: sweep_id }]);
        if (isSameProject) {
          read.push(["run_python_on_gpu", { script_path, inputs: [job.job_id] }]);
          read.push(["run_sweep", { script_path, runs: [[]], inputs: [`results/${job.job_id}/own.txt`] }]);
        }
        for (const [tool, input] of [...see, ["view_report", {}], ["view_sweeps", {}], ["view_board", {}]] as const) {
          const answer = await asker.api(tool, input);
          assert.doesNotMatch(JSON.stringify(answer), new RegExp(`secret of ${owner.name}`), tool);
          const isAboutOne = Object.keys(input).length > 0;
          assert.equal(answer.error?.code, isSameProject || !isAboutOne ? undefined : "JOB_NOT_FOUND", tool);
        }
        for (const [tool, input] of [...read, ...change]) {
          const { error } = await asker.api(tool, input);
          assert.equal(
            error?.code,
            isSameProject ? "POLICY_DENIED" : "JOB_NOT_FOUND",
            `${tool} ${JSON.stringify(input)}`,
          );
        }
        // Another's snapshot is neither run nor built upon.
        assert.equal(
          (await asker.api("run_python_on_gpu", { script_path }, { upload_id })).error.code,
          "JOB_NOT_FOUND",
        );
        assert.deepEqual((await asker.api("upload_code", { code: { ...code, base: upload_id } })).result, {
          lacks_base: true,
        });
      });
    }
  }

  await t.step("an owner can do all that, and a name means the caller's own job", async () => {
    for (const { user, job } of work) {
      const { see, read } = callsOn("baseline");
      for (const [tool, input] of [...see, ...read]) assert.ok((await user.api(tool, input)).result, tool);
      assert.equal(
        (await user.api("manage_gpu_job", { action: "finish", job_id: "baseline" })).result.job_id,
        job.job_id,
      );
    }
    const { jobs } = await bob.json(["jobs"]);
    assert.deepEqual(jobs.map(({ owner }: Any) => owner).sort(), ["alice", "alice", "bob", "bob"]);
  });

  await t.step("a token for one project opens nothing of another's server", async () => {
    for (const stranger of [at(carol, alice), at(alice, carol)]) {
      const headers = { Authorization: `Bearer ${stranger.token}` };
      for (const path of ["/mcp", "/api/list_gpu_jobs", "/v1/models", "/ui/events", "/ui/api/view_jobs"]) {
        const isGet = /models|events/.test(path);
        const response = await fetch(stranger.server + path, {
          headers,
          ...isGet ? {} : { method: "POST", body: "{}" },
        });
        assert.deepEqual([response.status, /is for the project/.test(await response.text())], [403, true], path);
      }
    }
    assert.deepEqual((await at(bob, carol).api("list_gpu_jobs", { mine: true })).result.jobs, []);
  });

  await t.step(
    "a token without a user reads all of the project, as it always has, and changes only its own",
    async () => {
      const { token } = await world.json(["token", "create", "screen"]);
      const screen = new Laptop(world, "screen", alice.server, token);
      const { read, change } = callsOn(work[0].job.job_id);
      for (const [tool, input] of read) assert.ok((await screen.api(tool, input)).result, tool);
      for (const [tool, input] of change) {
        assert.equal((await screen.api(tool, input)).error.code, "POLICY_DENIED", tool);
      }
    },
  );

  await t.step("a reservation is its user's, whichever of their tokens asks", async () => {
    const { handle, reservation_id, owner } =
      (await alice.api("reserve_node", { node_id: "localhost", ttl_seconds: 600 })).result;
    assert.equal(owner, "alice");
    assert.equal((await bob.api("release_node", { handle })).error.code, "HANDLE_SIGNATURE_INVALID");
    assert.equal((await bob.api("read_job_log", { job_id: reservation_id })).error.code, "POLICY_DENIED");
    await bob.refused("POLICY_DENIED", ["release", reservation_id]);
    const { token } = await world.json(["token", "create", "alice-desk", "--user", "alice"]);
    assert.ok((await new Laptop(world, "desk", alice.server, token).api("release_node", { handle })).result);
  });

  await t.step("an uploaded tree reaches nothing outside itself", async () => {
    const file = (path: string, text = "pass", size = text.length) => [path, sha256(text), false, size, 0];
    const upload = (changes: object, payload = "pass") =>
      bob.api("upload_code", { sizes: [payload.length], code: { ...work[1].code, ...changes } }, { payload });
    const hostile: [object, RegExp][] = [
      [{ files: [file("../escape.py")] }, /leaves its folder/],
      [{ files: [file(join(world.dir, "escape.py"))] }, /leaves its folder/],
      [{ files: [file("results/planted.py")] }, /write, output or cache root/],
      [{ files: [file("out/escape.py")], symlinks: [["out", "jobs"]] }, /below a file or a link/],
      [{ symlinks: [["key", join(world.keys, "user")]] }, /may lead outside/],
      [{ symlinks: [["here", "."], ["up", "here/.."]] }, /may lead outside/],
      [{ files: [file("jobs/a.py", "pass", 1)] }, /size that is stated/],
      [{ files: [file("jobs/a.py", "pass", 2 ** 40)] }, /Too big/],
      [{
        files: Array.from({ length: 20 }, (_, n) => file(`${n}.bin`, "pass", 30e6)),
      }, /at most 50,000 files and 512 MiB/],
      [{
        files: Array.from({ length: 50_001 }, (_, n) => file(`${n}`)),
      }, /the limit is 50,000/],
      [{ repository: { files: [], prefix: "../../" } }, /no place in a repository/],
      [{ folderName: ".." }, /no name for its folder/],
      [{ others: [".env"] }, /is not a parameter/],
    ];
    for (const [changes, why] of hostile) {
      assert.match((await upload(changes)).error?.message, why);
    }
    assert.equal(
      await bob.post("upload_code", { input: {} }, new Uint8Array(34 << 20)).then((r) => r.status, () => 413),
      413,
    );
    // A hash names only what was sent under it, and the server's own script never stands in.
    assert.deepEqual((await upload({ files: [file("jobs/a.py", "fine")] }, "evil")).result, {
      missing: [sha256("fine")],
    });
    const script_path = world.write("jobs/servers.py", "pass");
    const { upload_id } = (await upload({ files: [file("tools/a.py")], symlinks: [["jobs", "tools"]] })).result;
    assert.match((await bob.api("run_python_on_gpu", { script_path }, { upload_id })).error.message, /not an existing/);
    assert.match(
      (await bob.api("run_python_on_gpu", { script_path: "jobs/a.py" }, { upload_id })).error.message,
      /outside script_roots/,
    );
    assert.ok(!exists(join(world.dir, "escape.py")));
  });
});

test("a token that is revoked or expires fails at once, on open streams too", [], async () => {
  await using world = new World({ gpus: 3 });
  await world.approve({ nodes: ["localhost"], accept_uploads: true, workloads: { chat: fakeModel(world) } });
  const server = await HttpServer.start(world);
  const user = await Laptop.of(world, "alice", server.url);
  const script = user.script(`open("ckpt", "wb").write(bytes(100_000_000))`);
  const large = await user.json(["run", "--detach", script]);
  await world.json(["wait", large.job_id]);
  const { job_id } = await user.json(["run", "--detach", user.script(`hold("end")`)]);
  assert.equal((await user.json(["infer", "chat", "hello"])).output, "héllo world");

  /** Opens one stream of each kind. The function returned gives what each of them has had once it is over. */
  async function openStreams(holder: Laptop, gate: string): Promise<() => Promise<Record<string, string>>> {
    const headers = { Authorization: `Bearer ${holder.token}` };
    const waiting = server.post(toolCall("wait_for_jobs", { job_ids: [job_id] }), headers);
    const [events, answer, files] = await Promise.all([
      fetch(`${holder.server}/ui/events`, { headers }),
      ask(server.url, { stream: true, gate }, { token: holder.token }),
      holder.post("read_job_files", { input: { job_id: large.job_id } }),
    ]);
    assert.deepEqual([events, answer, files].map(({ status }) => status), [200, 200, 200]);
    return async () => {
      const { json } = await waiting;
      return {
        waiting: JSON.stringify(json),
        events: await events.text(),
        answer: await answer.text(),
        files: (await files.text()).slice(-100),
      };
    };
  }
  function checkCut({ waiting, answer, files }: Record<string, string>, why: RegExp): void {
    for (const text of [waiting, answer]) assert.match(text, why);
    assert.doesNotMatch(answer, /DONE/);
    assert.doesNotMatch(files, /"hash"|"end"/);
  }

  const ended = await openStreams(user, "first");
  const follower = world.spawn(["logs", "-f", job_id], user.options());
  await until("it follows", () => server.log().some(({ route }) => route === "/api/follow_job"));
  const { stdout } = await world.cli(["token", "revoke", "alice"]);
  assert.match(
    stdout,
    new RegExp(`alice still has this going:\\n.*\\n${job_id} +alice +running[^]*revoke alice --stop`),
  );
  checkCut(await ended(), /UNAUTHENTICATED/);
  assert.match((await finished(follower)).stderr, /UNAUTHENTICATED/);
  await until("the model has stopped answering", () => exists(world.path("results/left-first")));

  // The store's clock is moved in place of a wait, so that a slow machine opens its streams in time.
  const brief = await Laptop.of(world, "alice", server.url, ["--expires", "1h"]);
  const expiring = await openStreams(brief, "second");
  await world.inStore("UPDATE tokens SET expires_at = expires_at - 3600000 WHERE revoked_at IS NULL");
  checkCut(await expiring(), /The token alice expired at/);
  assert.match((await brief.refused("UNAUTHENTICATED", ["jobs"])).message, /expired at/);
  const { tokens } = await world.json(["token", "list"]);
  assert.deepEqual(tokens.map(({ user, state }: Any) => [user, state]), [["alice", "revoked"], ["alice", "expired"]]);
  assert.ok(tokens.every(({ created_at, last_used_at }: Any) => last_used_at >= created_at));

  assert.equal((await world.json(["status", job_id])).job_lifecycle, "running");
  await world.json(["token", "revoke", "alice", "--stop"]);
  assert.equal((await world.json(["wait", job_id], { code: 1 })).jobs[0].job_lifecycle, "cancelled");
});

test("a client is told plainly what is wrong with its server", [], async () => {
  await using world = await World.local();
  const user = await Laptop.of(world, "alice", (await HttpServer.start(world)).url);
  const older = await user.post("list_gpu_jobs", { input: {} }, "", "0.0.9");
  const { error } = await older.json();
  assert.deepEqual([older.status, error.code], [400, "VERSION_MISMATCH"]);
  assert.equal(error.message, `The server runs gpubroker ${VERSION}, and the client is 0.0.9.`);
  assert.match((await user.refused("POLICY_DENIED", ["run", user.script("pass")])).hint, /accept_uploads = true/);
  assert.equal((await user.api("upload_code", { sizes: [1] }, { payload: "x" })).error.code, "POLICY_DENIED");

  const answers: Record<string, ResponseInit> = {
    later: { status: 400, headers: { "Gpubroker-Version": "9.0.0" } },
    first: { status: 404 },
    moved: { status: 308, headers: { Location: "https://127.0.0.1:1/" } },
  };
  const stranger = Deno.serve(
    { hostname: "127.0.0.1", port: 0, onListen: () => {} },
    ({ url }) => new Response("", answers[new URL(url).pathname.split("/")[1]]),
  );
  world.cleanups.push(() => stranger.shutdown());
  const origin = `http://127.0.0.1:${stranger.addr.port}`;
  const cases: [env: Record<string, string>, code: string, said: RegExp][] = [
    [{ GPU_BROKER_SERVER: `${origin}/later` }, "VERSION_MISMATCH", /Install gpubroker 9\.0\.0/],
    [{ GPU_BROKER_SERVER: `${origin}/first/mcp` }, "VERSION_MISMATCH", /must be upgraded/],
    [{ GPU_BROKER_SERVER: `${origin}/moved/` }, "INVALID_ARGUMENT", /redirects to https:/],
    [{ GPU_BROKER_SERVER: `http://127.0.0.1:${freePort()}` }, "SERVER_UNREACHABLE", /Connection refused/],
    [{ GPU_BROKER_SERVER: "broker:8000" }, "INVALID_ARGUMENT", /https:..HOST:PORT/],
    [{ GPU_BROKER_TOKEN: "" }, "UNAUTHENTICATED", /GPU_BROKER_TOKEN/],
    [{ GPU_BROKER_TOKEN: `Bearer ${user.token}` }, "UNAUTHENTICATED", /more than a token/],
  ];
  await Promise.all(cases.map(async ([env, code, said]) => {
    assert.match(JSON.stringify(await user.refused(code, ["jobs"], { env })), said);
  }));
  for (const args of [["approve-policy", "--yes"], ["token", "list"], ["drain", "localhost"]]) {
    assert.match((await user.refused("POLICY_DENIED", args)).message, /only on the broker's own machine/);
  }
});
