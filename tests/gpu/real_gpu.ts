/** `deno task test:gpu`: for a machine with a free NVIDIA GPU. GPU_MCP_PYTHON must have PyTorch with CUDA. */
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "../rig/needs.ts";
import { type Any, exists, range, run, until } from "../rig/util.ts";
import { awaitWaiting } from "../rig/waiting.ts";
import { World } from "../rig/world.ts";

test("a real GPU", [], async (t) => {
  await using world = new World();
  world.env.PATH = Deno.env.get("PATH")!;
  world.env.LD_LIBRARY_PATH = Deno.env.get("LD_LIBRARY_PATH") ?? "";
  await world.approve({ nodes: ["localhost"], python: Deno.env.get("GPU_MCP_PYTHON") ?? "python3" });
  const agent = await world.agent();

  await t.step("is discovered as nvidia-smi lists it", async () => {
    const { gpus } = await agent.call("check_gpus");
    console.log(JSON.stringify(gpus));
    const listed = await run(["nvidia-smi", "-L"]);
    assert.ok(gpus.length && gpus.every((gpu: Any) => listed.includes(gpu.uuid) && gpu.memory_free_MiB > 0));
  });

  await t.step("passes the doctor, cuInit under the guard included", async () => {
    const { checks } = JSON.parse((await world.cli(["doctor", "--json"])).stdout);
    console.log(checks.map(({ status, name, message }: Any) => `${status} ${name}: ${message}`).join("\n"));
    assert.deepEqual(["nvidia_smi", "cuda"].map((name) => checks.find((check: Any) => check.name === name).status), [
      "pass",
      "pass",
    ]);
  });

  await t.step("trains under the guard, with workers, pinned memory and torch.compile", async () => {
    const job = await agent.succeed(world.script(`
      import torch
      model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU(), torch.nn.Linear(64, 1)).cuda()
      compiled, optimizer, x = torch.compile(model), torch.optim.Adam(model.parameters(), 0.01), torch.randn(16384, 8)
      for batch in torch.utils.data.DataLoader(x, 64, num_workers=2, pin_memory=True):
          batch = batch.cuda()
          optimizer.zero_grad(); loss = (compiled(batch) - batch.sum(1, keepdim=True)).square().mean(); loss.backward(); optimizer.step()
      torch.save(model.state_dict(), OUT + "/model.pt")
      metrics(loss=loss.item(), devices=torch.cuda.device_count())`));
    console.log(job.confinement, JSON.stringify(job.metrics));
    assert.ok(job.metrics.loss < 0.1 && job.metrics.devices === 1);
  });

  await t.step("runs NCCL under torchrun", async () => {
    const script = world.script(`
      import torch, torch.distributed as dist
      dist.init_process_group("nccl")
      total = torch.ones(1, device="cuda"); dist.all_reduce(total); metrics(total=total.item())
      dist.destroy_process_group()`);
    assert.deepEqual((await agent.succeed(script, { torchrun: true })).metrics, { total: 1 });
  });

  await t.step("has a real out-of-memory error diagnosed", async () => {
    const { error } = await agent.run(world.script(`import torch\ntorch.empty(1 << 40, device="cuda")`));
    console.log(error.evidence);
    assert.equal(error.code, "INSUFFICIENT_VRAM");
  });

  await t.step("is busy while someone else uses it, and free once that process is killed", async () => {
    const code = "import time, torch; x = torch.ones(1, device='cuda'); time.sleep(600)";
    const other = new Deno.Command(world.settings.python, { args: ["-c", code], env: world.env }).spawn();
    const isListed = async () =>
      (await agent.call("check_gpu_processes")).processes.find(({ pid }: Any) => pid === other.pid);
    const { gpu_index } = await until("nvidia-smi lists it", isListed);
    await agent.refused("NO_FREE_GPU", "run_python_on_gpu", { script_path: world.script("pass"), gpu_index });
    const { fingerprint } = await agent.call("kill_gpu_process", { host: "localhost", pid: other.pid });
    await agent.call("kill_gpu_process", { host: "localhost", pid: other.pid, fingerprint });
    assert.equal((await other.status).signal, "SIGTERM");
    await until("it is free", async () => (await agent.availability())[gpu_index] === "available");
  });

  await t.step("is free for the next job as soon as a stopped one is over", async () => {
    const job = await agent.launch(world.script(`import torch\nx = torch.ones(1 << 30, device="cuda")\nhold("never")`));
    await agent.logShows(job, /holding/);
    assert.equal((await agent.call("check_gpu_processes")).processes[0].job_id, job.job_id);
    await agent.stop(job);
    await agent.wait(job);
    await agent.succeed(world.script("pass"), { gpu_index: job.gpu_index });
  });

  await t.step("gives a job's checkpoint back to it on a retry", async () => {
    const first = await agent.succeed(world.script(`
      import torch
      steps = torch.load("ckpt.pt", map_location="cuda") if os.path.exists("ckpt.pt") else torch.zeros(1, device="cuda")
      torch.save(steps + 1, "ckpt.pt")
      metrics(steps=steps.item() + 1)`));
    const again = await agent.wait(await agent.call("manage_gpu_job", { action: "retry", job_id: first.job_id }));
    assert.deepEqual([again.metrics.steps, exists(join(again.output_dir, "ckpt.pt"))], [2, true]);
  });

  const overShare = world.write(
    "jobs/share.py",
    `import os, sys, time, torch
print("waited" if "_gpubroker_waiting" in sys.modules else "fresh")
torch.ones(1 << 27, device="cuda")
print("holding")
while not os.path.exists("${world.dir}/gate-" + sys.argv[1]): time.sleep(0.02)
torch.ones(1 << 30, device="cuda")`,
  );
  await t.step("is shared by two jobs, each within its share_vram_gb", async () => {
    const jobs = [];
    for (const _ of range(2)) jobs.push(await agent.launch(overShare, { args: ["both"], share_vram_gb: 2 }));
    for (const job of jobs) await agent.logShows(job, /holding/);
    assert.equal(jobs[0].gpu_index, jobs[1].gpu_index);
    world.release("both");
    for (const job of jobs) assert.equal((await agent.wait(job)).error.code, "INSUFFICIENT_VRAM");
  });

  await t.step("is not held by a preloaded torch, whose job then has it, and its cap", async () => {
    await world.approve({ preload: ["torch"] });
    await agent.succeed(world.script("pass"));
    const pid = await awaitWaiting(world);
    assert.ok(pid, "the import of torch leaves the GPU alone");
    assert.ok(!(await agent.call("check_gpu_processes")).processes.some((process: Any) => process.pid === pid));
    const job = await agent.run(overShare, { args: ["both"], share_vram_gb: 2 });
    assert.match(await agent.log(job), /^waited\nholding/m);
    assert.equal(job.error.code, "INSUFFICIENT_VRAM");
  });

  // It downloads torch, so it runs only where that is asked for.
  await t.step({
    name: "is used by the torch of a built environment",
    ignore: !Deno.env.get("GPU_BROKER_TEST_BUILD_TORCH"),
    async fn() {
      world.write("requirements.txt", "torch\n");
      await world.approve({ python: undefined, environment: { file: "requirements.txt", torch_backend: "auto" } });
      Deno.env.set("GPU_BROKER_TEST_WAIT_MS", "1800000");
      const job = await agent.succeed(world.script(`import torch\nmetrics(one=torch.ones(1, device="cuda").item())`));
      assert.deepEqual([job.metrics, Boolean(job.environment)], [{ one: 1 }, true]);
    },
  });
});
