import assert from "node:assert/strict";
import { request } from "node:http";
import { join } from "node:path";
import { checkHostAndOrigin } from "../../src/http/gate.ts";
import { Tab, UiServer, withBundler } from "../rig/browser.ts";
import { HttpServer } from "../rig/http_server.ts";
import { test } from "../rig/needs.ts";
import { type Any, put, run, until } from "../rig/util.ts";
import { World } from "../rig/world.ts";
import { waitForSweep } from "./night.ts";

/** Each field gets markup of its own, so that a test can tell that it was shown. */
const markup = (field: string): string => `"'><img id=ran src=${field} onerror=alert(1)>`;

/** Unlike `fetch`, this sends any Host. */
function statusOf(url: string, headers: Record<string, string>, method = "GET"): Promise<number | undefined> {
  return new Promise((resolve, reject) =>
    request(url, { method, headers }, (response) => resolve(response.destroy().statusCode)).on("error", reject).end(
      method === "POST" ? "{}" : undefined,
    )
  );
}

test("markup in every text is shown as text, in the dashboard and in the HTML report", ["chromium"], async () => {
  await using world = await World.local({ project: markup("project"), allowed_env: ["*"] }, {
    gpus: [{ name: markup("gpu") }],
  });
  const agent = await world.agent();
  const code = (comment: string) =>
    `# ${comment}
import json, os, sys
out, marked = os.environ["GPU_BROKER_OUTPUT_DIR"] + "/", ${JSON.stringify(markup("FIELD"))}.replace
print(marked("FIELD", "log"))
for step in 1, 2: print(json.dumps({"step": step, marked("FIELD", "loss"): step / len(sys.argv)}), file=open(os.environ["GPU_BROKER_METRICS"], "a"))
open(out + marked("FIELD", "file") + ".html", "w").write("<script>alert(1)</script>" + marked("FIELD", "content"))
open(out + "plot.svg", "w").write('<svg xmlns="http://www.w3.org/2000/svg" width="33" height="9" onload="alert(1)"><script>alert(1)</script></svg>')
if "fail" in sys.argv: raise ValueError(marked("FIELD", "error"))
`;
  const script_path = world.write(`jobs/${markup("script")}.py`, code("plain"));
  const first = await agent.succeed(script_path);
  world.write(script_path, code(markup("code")));
  const texts = { name: markup("name"), note: markup("note"), env: { A: markup("variable") } };
  const job = await agent.succeed(script_path, { ...texts, args: [markup("argument")] });
  const failed = await agent.run(script_path, { args: ["fail"] });
  const sweep = await agent.call("run_sweep", {
    script_path,
    name: markup("sweep"),
    note: markup("why"),
    runs: [[`--${markup("flag")}`, markup("value")], []],
    metric: markup("loss"),
  });
  await waitForSweep(agent, sweep);

  using tab = await Tab.open(world, (await UiServer.start(world)).url);
  const views: [address: string, fields: string[]][] = [
    ["", ["project", "sweep", "why", "name", "note", "loss", "error", "flag"]],
    ["gpus", ["gpu"]],
    ["jobs", ["name", "script", "argument", "loss"]],
    [`jobs?search=${encodeURIComponent(markup("name"))}`, ["name"]],
    [`jobs/${job.job_id}`, ["name", "note", "script", "argument", "gpu", "loss", "log"]],
    [`jobs/${job.job_id}?tab=changes`, ["code", "variable"]],
    [`jobs/${failed.job_id}?tab=attempts`, ["error"]],
    ["sweeps", ["sweep", "why", "loss"]],
    [`sweeps/${sweep.sweep_id}`, ["sweep", "why", "loss", "flag", "value"]],
    [`compare?ids=${first.job_id},${job.job_id}`, ["name", "note", "argument", "variable", "loss", "code"]],
    [`jobs/${job.job_id}?tab=files`, ["file"]],
  ];
  const check = async (shown: Tab, fields: string[]) => {
    for (const field of fields) await shown.shows(markup(field));
    assert.equal(await shown.page.locator("#ran, body script").count(), 0);
  };
  for (const [address, fields] of views) await tab.go(address).then(() => check(tab, fields));
  await until(
    "the image is shown",
    () => tab.page.getByAltText("plot.svg").evaluate((image: Any) => image.naturalWidth === 33),
  );
  await tab.link(markup("file")).click();
  await check(tab, ["content"]);
  await tab.button("Retry").click();
  await tab.shows(markup("argument"), tab.page.getByRole("dialog"));
  assert.match(
    `${await tab.page.evaluate("try { document.body.innerHTML = '<b>' } catch (error) { error.message }")}`,
    /Trusted/,
  );
  await until("the refusal is reported", () => tab.faults.length === 1);
  tab.faults.pop();

  await world.json(["report", "--html", "night.html"]);
  using file = await Tab.open(world, `file://${world.path("night.html")}`);
  await check(file, views[0][1]);
});

test("the dashboard needs its token and its own Host and Origin, and no path leaves a job's folder", [], async () => {
  await using world = await World.local();
  const { job_id, output_dir } = await (await world.agent()).succeed(
    world.script(`open(OUT + "/own.txt", "w").write("own")`),
  );
  const server = await UiServer.start(world);
  const [api, bearer] = [`${server.origin}/ui/api/view_report`, { Authorization: `Bearer ${server.token}` }];
  const statuses = [
    await statusOf(api, bearer, "POST"),
    await statusOf(api, { ...bearer, Origin: server.origin }, "POST"),
    await statusOf(api, {}, "POST"),
    await statusOf(api, { Authorization: `Bearer ${server.token}x` }, "POST"),
    await statusOf(`${server.origin}/ui/events`, {}),
    await statusOf(api, { ...bearer, Host: "rebound.example" }, "POST"),
    await statusOf(`${server.origin}/ui`, { Host: "rebound.example" }),
    await statusOf(api, { ...bearer, Origin: "http://127.0.0.1:1" }, "POST"),
    await statusOf(api, { ...bearer, Origin: "null" }, "POST"),
    await statusOf(`${server.origin}/ui/api/run_python_on_gpu`, bearer, "POST"),
    await statusOf(`${server.origin}/ui/api/constructor`, bearer, "POST"),
  ];
  assert.deepEqual(statuses, [200, 200, 401, 401, 401, 403, 403, 403, 403, 404, 404]);
  const byAddress = new Request("http://192.0.2.7:8642/ui", { headers: { Origin: "http://192.0.2.7:8642" } });
  assert.doesNotThrow(() => checkHostAndOrigin(byAddress, new URL(byAddress.url), [], { isPublic: true }));
  assert.throws(() => checkHostAndOrigin(byAddress, new URL(byAddress.url), [], { isPublic: false }));
  const page = await fetch(`${server.origin}/ui`);
  assert.match(page.headers.get("content-security-policy")!, /^default-src 'none'; script-src 'self';/);

  const secret = put(join(world.dir, "outside/secret.txt"), "outside");
  put(`${output_dir}-beside/secret.txt`, "outside");
  Deno.symlinkSync(secret, join(output_dir, "file-link"));
  Deno.symlinkSync(join(world.dir, "outside"), join(output_dir, "folder-link"));
  Deno.symlinkSync("own.txt", join(output_dir, "own-link"));
  await run(["mkfifo", join(output_dir, "pipe")]);
  const opened = async (path: string) => {
    const { result, error } = await server.call("view_file", { job_id, path });
    return result?.text ?? error.code;
  };
  const outside = [
    "../../gpubroker.toml",
    `../${job_id}-beside/secret.txt`,
    "file-link",
    "folder-link",
    "folder-link/secret.txt",
  ];
  for (const path of outside) assert.equal(await opened(path), "POLICY_DENIED", path);
  for (const path of [secret, "pipe", "own.txt\0"]) assert.equal(await opened(path), "INVALID_ARGUMENT", path);
  assert.deepEqual([await opened("own.txt"), await opened("own-link")], ["own", "own"]);
  Deno.removeSync(output_dir, { recursive: true });
  Deno.symlinkSync(join(world.dir, "outside"), output_dir);
  assert.equal(await opened("secret.txt"), "POLICY_DENIED");
});

test("under serve --http, a stored token's scope, ownership and revocation hold", ["chromium"], async () => {
  await using world = await World.local();
  await withBundler();
  const tokenFor = async (scope: string) => (await world.json(["token", "create", scope, "--scope", scope])).token;
  const job = await (await world.agent()).launch(world.script(`hold("never")`));
  const server = await HttpServer.start(world, ["--no-auth"]);
  using tab = await Tab.open(world, `${server.url.replace(/mcp$/, "ui")}#/jobs/${job.job_id}`);
  const [readToken, runToken] = [await tokenFor("read"), await tokenFor("run")];
  const paste = async (token: string) => {
    await tab.shows("A token is needed");
    await tab.page.getByLabel("Token").fill(token);
  };
  await paste(readToken);
  await tab.button("Open the dashboard").click();
  await tab.shows("holding never");
  assert.ok(await tab.button("Stop").isDisabled());

  // A view learns of the revocation before the stream of events does. The stream's end must not empty the form.
  const streamRefused = tab.page.waitForResponse((reply) => reply.url().endsWith("/events") && reply.status() === 401);
  await world.json(["token", "revoke", "read"]);
  await tab.go("jobs");
  await paste(runToken);
  await streamRefused;
  assert.equal(await tab.page.getByLabel("Token").inputValue(), runToken);
  await tab.button("Open the dashboard").click();
  await tab.go(`jobs/${job.job_id}`);
  await tab.shows("holding never");
  assert.ok(await tab.button("Stop").isDisabled(), "the job is another's");
  const stop = await fetch(server.url.replace(/mcp$/, "ui/api/manage_gpu_job"), {
    method: "POST",
    headers: { Authorization: `Bearer ${runToken}`, "Content-Type": "application/json" },
    body: JSON.stringify({ action: "stop", job_id: job.job_id }),
  });
  assert.match(await stop.text(), /belongs to another caller/);
  assert.equal(await server.kill("SIGTERM"), 0, "an open page does not keep a server from draining");
});
