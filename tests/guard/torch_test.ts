import assert from "node:assert/strict";
import { join } from "node:path";
import { PROGRAMS, test } from "../rig/needs.ts";
import { isolatedNetwork } from "../rig/netns.ts";
import { list, put, read } from "../rig/util.ts";
import { World } from "../rig/world.ts";

test("real PyTorch runs under the default guard", ["torch", "root", "ip"], async (t) => {
  await using world = await World.local({ python: PROGRAMS.torch });
  world.command = [...await isolatedNetwork(world), ...world.command];
  const agent = await world.agent();

  await t.step("training with workers, checkpoints saved by rename and rotated, and torch.compile", async () => {
    const job = await agent.succeed(world.script(`
      import tempfile, torch
      from torch.utils.data import DataLoader, TensorDataset
      if __name__ == "__main__":
          model = torch.nn.Linear(4, 1)
          optimizer = torch.optim.SGD(model.parameters(), 0.1)
          x = torch.randn(256, 4)
          for epoch, method in enumerate(["fork", "spawn"]):
              for inputs, targets in DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 16, num_workers=2, multiprocessing_context=method):
                  optimizer.zero_grad(); loss = (model(inputs) - targets).square().mean(); loss.backward(); optimizer.step()
              with tempfile.NamedTemporaryFile(dir=OUT, delete=False) as draft: torch.save(model.state_dict(), draft.name)
              os.replace(draft.name, f"{OUT}/epoch{epoch}.pt")
              if epoch: os.remove(f"{OUT}/epoch{epoch - 1}.pt")
          model.eval()
          compiled = torch.compile(lambda v: v.sin() + 1)
          metrics(loss=loss.item(), error=(compiled(x) - x.sin() - 1).abs().max().item())`));
    assert.ok(job.metrics.loss < 0.01 && job.metrics.error < 1e-5, JSON.stringify(job.metrics));
    assert.deepEqual(list(job.output_dir), ["epoch1.pt"]);
  });

  await t.step("two ranks under torchrun", async () => {
    const script = world.script(`
      import torch, torch.distributed as dist
      dist.init_process_group("gloo")
      total = torch.tensor(dist.get_rank() + 1.0)
      dist.all_reduce(total)
      if dist.get_rank() == 0: metrics(total=total.item(), flag=int(sys.argv[2]))
      dist.destroy_process_group()`);
    assert.deepEqual((await agent.succeed(script, { torchrun: true, gpu_count: 2, args: ["--n", "5"] })).metrics, {
      total: 3,
      flag: 5,
    });
  });

  await t.step("torch.save outside the roots fails, and leaves the file alone", async () => {
    const target = put(join(world.dir, "best.pt"), "untouched");
    const job = await agent.run(world.script(`import torch\ntorch.save(torch.ones(1), ${JSON.stringify(target)})`));
    assert.deepEqual([job.error.code, read(target)], ["GUARD_VIOLATION", "untouched"], JSON.stringify(job));
    assert.ok(`${job.error.message}${job.error.evidence}`.includes(target), JSON.stringify(job));
  });
});
