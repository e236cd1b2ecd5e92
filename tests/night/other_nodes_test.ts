import assert from "node:assert/strict";
import { join } from "node:path";
import { CLOUD } from "../rig/cloud_double.ts";
import { test } from "../rig/needs.ts";
import { startRequeued, startSlurm } from "../rig/slurm.ts";
import { type Any, read, until } from "../rig/util.ts";
import { VastDouble } from "../rig/vast_double.ts";
import { World } from "../rig/world.ts";

/** Saves on USR1 or TERM, and is done once it is resumed. */
const SAVING = `
  def save(number, _):
      print(signal.Signals(number).name, file=open("saves", "a"), flush=True)
      time.sleep(0.5)
      sys.exit(0)
  signal.signal(signal.SIGUSR1, save)
  signal.signal(signal.SIGTERM, save)
  print("slurm job", os.environ.get("SLURM_JOB_ID"))
  if sys.argv[1:] and sys.argv[1] != "--resume": metrics(step=1, loss=float(sys.argv[1]))
  if sys.argv[1:] not in (["--resume"], ["1"]): hold("never")`;

const savesOf = ({ output_dir }: Any) => read(join(output_dir, "saves"));

test(
  "on Slurm, the night's features work or are refused with the reason",
  ["slurm", "sshd", "root", "ip"],
  async (t) => {
    await using world = new World();
    const slurm = await startSlurm(world);
    await world.approve({ slurm: { campus: { login: "login", partition: "gpu" } } });
    const [agent, script] = [await world.agent(), world.script(SAVING)];
    const resuming = { max_restarts: 1, resume_args: ["--resume"] };
    const slurmIdOf = async (job: Any) => (await agent.logShows(job, /slurm job (\d+)[^]*holding/))[1];

    await t.step("a share is refused", async () => {
      const { message } = await agent.refused("INVALID_ARGUMENT", "run_python_on_gpu", {
        script_path: script,
        share_vram_gb: 2,
        queue: true,
      });
      assert.match(message, /Slurm gives each job whole ones/);
    });

    await t.step("a time limit restarts it, and what comes after waits", async () => {
      const job = await agent.launch(script, {
        ...resuming,
        time_limit_sec: 4,
        on_time_limit: "restart",
        checkpoint_signal: "USR1",
      });
      const next = await agent.succeed(world.script(`print(open("saves").read())`), { inputs: [job.job_id] });
      assert.deepEqual([next.log_tail, (await agent.wait(job)).attempt], ["SIGUSR1", 2]);
    });

    await t.step("without a limit of its own, Slurm's warning gets it its signal", async () => {
      const job = await agent.launch(script, { on_time_limit: "succeed", checkpoint_signal: "USR1", grace_sec: 3000 });
      await slurm("scontrol", "update", `JobId=${await slurmIdOf(job)}`, "TimeLimit=20");
      const ended = await agent.wait(job);
      assert.deepEqual([ended.job_lifecycle, ended.stop_reason, savesOf(ended)], [
        "succeeded",
        "time_limit",
        "SIGUSR1\n",
      ]);
    });

    await t.step("a requeue gets one TERM and the resume arguments, and is no second restart", async () => {
      const job = await agent.launch(script, resuming);
      const id = await slurmIdOf(job);
      await slurm("scontrol", "requeue", id);
      await agent.statusShows(job, ({ attempt, job_lifecycle }) => attempt === 2 && job_lifecycle === "queued");
      await startRequeued(slurm, id);
      const ended = await agent.wait(job);
      assert.deepEqual([ended.job_lifecycle, ended.attempt, savesOf(ended)], ["succeeded", 2, "SIGTERM\n"]);
    });

    await t.step("a requeue while it saves at its time limit starts no attempt that nobody follows", async () => {
      const slow = world.script(`
        print("slurm job", os.environ["SLURM_JOB_ID"])
        print(os.environ["SLURM_JOB_ID"], file=open(OUT + "/starts", "a"), flush=True)
        signal.signal(signal.SIGUSR1, lambda *_: hold("saving"))
        hold("never")`);
      const job = await agent.launch(slow, { time_limit_sec: 3, checkpoint_signal: "USR1", grace_sec: 100 });
      const id = (await agent.logShows(job, /slurm job (\d+)[^]*holding saving/))[1];
      await slurm("scontrol", "requeue", id);
      assert.equal((await agent.wait(job)).error.code, "TIME_LIMIT_EXCEEDED");
      const state = () => slurm("squeue", "-h", "--states=all", "-j", id, "-o", "%t");
      await startRequeued(slurm, id);
      await until("it has left the queue", async () => /CD/.test(await state()));
      assert.equal(read(join(job.output_dir, "starts")), `${id}\n`);
    });

    await t.step("a stall is seen, and a lack of GPU memory is not restarted", async () => {
      const [stalled, full] = await Promise.all([
        agent.run(script, { stall_sec: 2 }),
        agent.run(world.script(`raise RuntimeError("CUDA out of memory.")`), resuming),
      ]);
      assert.deepEqual([stalled.error.code, full.error.code, full.attempt], ["JOB_STALLED", "INSUFFICIENT_VRAM", 1]);
      assert.match(full.warnings[0], /does not say how large its GPUs are/);
    });

    await t.step("a losing run is pruned", async () => {
      const halving = { metric: "loss", early_stop_after: 1, max_parallel: 1, checkpoint_signal: "USR1" };
      const { sweep_id } = await agent.call("run_sweep", { script_path: script, runs: [["1"], ["2"]], ...halving });
      const { sweeps: [{ pruned, best }] } = await world.json(["wait", sweep_id]);
      assert.deepEqual([pruned, savesOf(await agent.status(best[1]))], [1, "SIGUSR1\n"]);
    });
  },
);

test("a job outlives its rental, whether that reaches its end or vanishes", ["sshd", "root"], async () => {
  await using world = new World();
  const vast = await VastDouble.start(world);
  await world.approve({ nodes: ["localhost"], cloud: { ...CLOUD, max_instances: 2 } });
  const [agent, script] = [await world.agent(), world.script(SAVING)];
  const launchOn = async (offer: object) => {
    const { node_id } = await agent.call("rent_node", offer);
    await world.json(["wait", node_id]);
    const wishes = {
      max_restarts: 1,
      resume_args: ["--resume"],
      share_vram_gb: 4,
      time_limit_sec: 999,
      on_time_limit: "succeed",
    };
    const job = await agent.launch(script, { host: node_id, ...wishes });
    await agent.logShows(job, /holding/);
    return job;
  };
  const [ending, vanishing] = [await launchOn({ offer_id: "100", hours: 0.0125 }), await launchOn({ offer_id: "101" })];
  await vast.created[1].halt();
  vast.instances.delete(vast.created[1].id);
  const ended = [await agent.wait(ending), await agent.wait(vanishing)];
  assert.deepEqual(ended.map((job) => [job.job_lifecycle, job.attempt, savesOf(job)]), [
    ["succeeded", 2, "SIGTERM\n"],
    ["succeeded", 2, ""],
  ]);
  assert.equal(ended[0].host, "localhost");
  // If this machine is slow to answer, the first rental takes the other job.
  assert.ok(["localhost", ending.host].includes(ended[1].host));
});
