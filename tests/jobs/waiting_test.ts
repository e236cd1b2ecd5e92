import assert from "node:assert/strict";
import { dirname, join } from "node:path";
import { PROGRAMS, test } from "../rig/needs.ts";
import { type Any, exists, isAlive, kill, list, put, PYTHON, range, read, run, until } from "../rig/util.ts";
import { awaitWaiting, waitingProcesses } from "../rig/waiting.ts";
import { World } from "../rig/world.ts";

const SAYS_HOW = `print("waited" if "_gpubroker_waiting" in sys.modules else "fresh", os.getpid())`;

/** All that a script can see of how it was started, with the job's own names taken out. */
const SELF_PORTRAIT = `
import ctypes, json, os, re, signal, sys
${SAYS_HOW}
libc = ctypes.CDLL(None)
proc = dict(entry.split("=", 1) for entry in open("/proc/self/environ").read().split("\\0") if entry)
seen = {
    "argv": sys.argv, "orig_argv": getattr(sys, "orig_argv", None), "path": sys.path, "cwd": os.getcwd(),
    "names": [__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__],
    "globals": sorted(globals()), "env": dict(sorted(os.environ.items())), "proc": dict(sorted(proc.items())),
    "cmdline": open("/proc/self/cmdline").read().rstrip("\\0"), "fds": sorted(os.listdir("/proc/self/fd")),
    "signals": [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "NoNewPrivs"))],
    "leads_group": os.getpgid(0) == os.getpid(), "native_write": libc.creat(os.environ["HOME"].encode() + b"/x", 384),
}
print(re.sub(r"job-\\w+-\\w+(\\.1-\\w+)?|gpubroker-tmp-\\w+|attempt-[\\w-]+|\\d+(?= /)", "OWN", json.dumps(seen)))
unflushed = open("unflushed.txt", "w")
unflushed.write("kept")
def fail(): raise eval(sys.argv[1])
fail()`;

for (const [version, python] of [["the host's Python", PYTHON], ["Python 3.9", PROGRAMS.python39]]) {
  test(`a script cannot tell that ${version} has waited for it`, python === PYTHON ? [] : ["python39"], async () => {
    await using world = await World.local({ python }, { gpus: 1 });
    const agent = await world.agent();
    const script_path = world.write("jobs/portrait.py", SELF_PORTRAIT);
    const portrait = async (way: string, input: object) => {
      const job = await agent.wait(await agent.call("run_python_on_gpu", { ...input, wait_sec: 30 }));
      const [first, seen, ...traceback] = (await agent.log(job)).split("\n");
      assert.equal(first.split(" ")[0], way);
      return {
        ...JSON.parse(seen),
        traceback: traceback.join("\n").replaceAll(job.job_id, "OWN"),
        ending: [job.job_lifecycle, job.exit_code, job.signal, read(join(job.output_dir, "unflushed.txt"))],
      };
    };
    await agent.succeed(world.script("pass"));
    await agent.succeed(world.script("pass"));
    for (
      const input of [
        { script_path, args: ["ValueError('é')", "two words"] },
        { script_path, args: ["KeyboardInterrupt"] },
        { module: "jobs.portrait", args: ["SystemExit(3)"] },
      ]
    ) {
      await awaitWaiting(world);
      const waited = await portrait("waited", input);
      kill((await awaitWaiting(world))!);
      assert.deepEqual(waited, await portrait("fresh", input));
      assert.equal(waited.ending[3], "kept");
    }
    await awaitWaiting(world);
    await agent.client.close();
    await until("nothing waits for a broker that has gone", () => waitingProcesses(world).length === 0);
  });
}

/** A project whose Python is a virtual environment, and a function that installs a module there. */
async function withEnvironment(settings: object): Promise<[World, (path: string, code: string) => void]> {
  const world = new World();
  const venv = join(world.dir, "venv");
  await run([PYTHON, "-m", "venv", "--without-pip", venv]);
  await world.approve({
    nodes: ["localhost"],
    python: `${venv}/bin/python`,
    allowed_env: ["MODE", "PYTHONPATH"],
    ...settings,
  });
  const packages = join(venv, "lib", list(join(venv, "lib"))[0], "site-packages");
  return [world, (path, code) => put(join(packages, path), code)];
}

test("preload imports ahead, and a job that would notice starts normally", [], async (t) => {
  const [made, install] = await withEnvironment({ preload: ["heavy"] });
  await using world = made;
  const heavy = (version: number) =>
    install(
      "heavy.py",
      `import os\nprint("importing")\nlen(dict(os.environ))\nSEEN = [${version}, os.environ.get("MODE")]`,
    );
  heavy(1);
  const agent = await world.agent();
  const SHOWS = `import heavy\nprint(json.dumps([*heavy.SEEN, os.environ["CUDA_VISIBLE_DEVICES"]]))\n${SAYS_HOW}`;
  let warnings = "";
  const launch = async (code: string, more: object = {}): Promise<[string, Any, Any]> => {
    const job = await agent.succeed(world.write("jobs/main.py", `import json, os, random, sys\n${code}\n`), {
      wait_sec: 30,
      ...more,
    });
    warnings = job.warnings?.join() ?? "";
    const lines = (await agent.log(job)).trim().split("\n");
    return [lines.at(-1)!.split(" ")[0], JSON.parse(lines.at(-2)!), lines];
  };
  const launchWaitedFor = async (code: string, more?: object) => {
    await awaitWaiting(world);
    return (await launch(code, more)).slice(0, 2);
  };
  assert.equal((await launch(SHOWS))[0], "fresh");

  await t.step("it holds no GPU, and its job has its own GPU, its own process and the edited code", async () => {
    const pid = await awaitWaiting(world);
    assert.deepEqual(await agent.availability(), ["available", "available"]);
    const [way, seen, lines] = await launch(`import heavy\nprint("edited")\n${SHOWS}`, { gpu_index: 1 });
    assert.deepEqual([way, seen], ["waited", [1, null, "1"]]);
    assert.deepEqual([lines[0], lines[1], lines.at(-1)], ["importing", "edited", `waited ${pid}`]);
    assert.notEqual(await awaitWaiting(world), pid);
  });
  await t.step("a later command uses it too, and can stop its job", async () => {
    await world.json(["run", world.script("pass")]);
    await awaitWaiting(world);
    const job = await world.json(["run", "--detach", world.script(`import heavy\n${SAYS_HOW}\nhold("never")`)], {
      env: { SHLVL: "7", _: "/bin/timeout" },
    });
    const [, pid] = await agent.logShows(job, /waited (\d+)\nholding/);
    await agent.stop(job);
    assert.deepEqual([(await agent.wait(job)).job_lifecycle, isAlive(Number(pid))], ["cancelled", false]);
  });
  await t.step("another value of a variable", async () => {
    await launchWaitedFor(SHOWS);
    assert.deepEqual(await launchWaitedFor(SHOWS, { env: { MODE: "a" } }), ["fresh", [1, "a", "0"]]);
    assert.deepEqual(await launchWaitedFor(SHOWS), ["fresh", [1, null, "0"]]);
  });
  await t.step("a variable that the script sets above its import", async () => {
    assert.deepEqual(await launchWaitedFor(`os.environ["MODE"] = "b"\n${SHOWS}`), ["fresh", [1, "b", "0"]]);
    assert.match(warnings, /without the policy's preload, because it does not import heavy before its other code/);
    const acts = [
      `E = os.environ\nE["MODE"] = "b"`,
      "random.seed(0)",
      "sys.stderr = sys.stdout",
      "class Config: random.seed(0)",
      "def f(x=random.seed(0)): pass",
      "@random.Random().seed(0).__eq__\ndef f(): pass",
    ];
    for (const code of acts) {
      assert.equal((await launchWaitedFor(`${code}\n${SHOWS}`))[0], "fresh", code);
    }
    world.write(
      "jobs/model.py",
      `"""A model."""\nSIZE = 3\nimport time\nBEGAN = time.time()\nimport heavy\nprint("built")`,
    );
    assert.deepEqual([(await launchWaitedFor(`import model\n${SHOWS}`))[0], warnings], ["waited", ""]);
  });
  await t.step("a variable that another file of the project sets first", async () => {
    world.write("jobs/settings/__init__.py", "from . import mode");
    world.write("jobs/settings/mode.py", `import os\nos.environ["MODE"] = "c"`);
    assert.deepEqual(await launchWaitedFor(`import settings\n${SHOWS}`), ["fresh", [1, "c", "0"]]);
  });
  await t.step("the same in a project that is installed as editable", async () => {
    world.write("src/package/mode.py", `import os\nos.environ["MODE"] = "f"`);
    const table = `MAPPING = {"package": "${world.path("src/package")}"}
import importlib.machinery, os, sys
class Finder:
    def find_spec(name, *_):
        return importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(MAPPING[name])]) if name in MAPPING else None
sys.meta_path.append(Finder)`;
    install("__editable___finder.py", table);
    for (const line of [world.path("src"), "import __editable___finder"]) {
      await awaitWaiting(world);
      install("editable.pth", line);
      await launch(SHOWS);
      assert.deepEqual(await launchWaitedFor(`import package.mode\n${SHOWS}`), ["fresh", [1, "f", "0"]]);
      assert.match(warnings, /does not import heavy before/);
    }
  });
  await t.step("a job that does not import the module", async () => {
    assert.deepEqual(await launchWaitedFor(`print(json.dumps("heavy" in sys.modules))\n${SAYS_HOW}`), ["fresh", false]);
  });
  await t.step("an import that fails above it has the usual traceback", async () => {
    await awaitWaiting(world);
    const job = await agent.run(world.write("jobs/main.py", "import missing, heavy"), { wait_sec: 30 });
    assert.match(await agent.log(job), /^importing\n/);
    assert.deepEqual((await agent.log(job)).match(/\w+\.py(?=", line)/g), ["main.py"]);
  });
  await t.step("a variable that another package sets first is named in a warning", async () => {
    await awaitWaiting(world);
    install("other.py", `import os\nos.environ["MODE"] = "d"`);
    await launch(SHOWS);
    assert.equal((await launchWaitedFor(`import other\n${SHOWS}`))[0], "waited");
    assert.match(warnings, /^MODE changed before the job's import of heavy/);
  });
  await t.step("a copy of the module that the script puts on the path", async () => {
    world.write("vendor/heavy.py", `SEEN = ["vendored"]`);
    assert.deepEqual(await launchWaitedFor(`sys.path.insert(0, "vendor")\n${SHOWS}`), ["fresh", ["vendored", "0"]]);
  });
  await t.step("a package that has changed since", async () => {
    await awaitWaiting(world);
    heavy(2);
    assert.deepEqual(await launchWaitedFor(SHOWS), ["fresh", [2, null, "0"]]);
  });
  await t.step("a file of the project with the module's name", async () => {
    world.write("jobs/heavy.py", `SEEN = ["the project's"]`);
    assert.deepEqual(await launchWaitedFor(SHOWS), ["fresh", ["the project's", "0"]]);
    Deno.removeSync(world.path("jobs/heavy.py"));
  });
  await t.step("a file in the working folder that a library reads at its import", async () => {
    install("matplotlib.py", `import os\nSTYLE = os.path.exists("matplotlibrc")`);
    install("heavy.py", "import matplotlib\nSEEN = [matplotlib.STYLE]");
    await launchWaitedFor(SHOWS);
    world.write("matplotlibrc", "");
    assert.deepEqual(await launchWaitedFor(SHOWS), ["fresh", [true, "0"]]);
    Deno.removeSync(world.path("matplotlibrc"));
  });
  await t.step("a sitecustomize.py that sets a variable", async () => {
    heavy(3);
    await launchWaitedFor(SHOWS);
    world.write("site/sitecustomize.py", `import os\nos.environ["MODE"] = "e"`);
    assert.deepEqual(await launchWaitedFor(SHOWS, { env: { PYTHONPATH: "site" } }), ["fresh", [3, "e", "0"]]);
    assert.match(warnings, /a sitecustomize.py must run before the import/);
  });
  await t.step("the cores and the first folder are the job's own", async () => {
    await awaitWaiting(world);
    install(
      "heavy.py",
      `import multiprocessing.process as process, os
SEEN = [len(os.sched_getaffinity(0)) == len(os.sched_getaffinity(os.getppid()))]
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])`,
    );
    const code = `import heavy\nheavy.SEEN.append(heavy.process.ORIGINAL_DIR == os.getcwd())\n${SHOWS}`;
    await launch(code);
    assert.deepEqual(await launchWaitedFor(code), ["waited", [true, true, "0"]]);
    assert.deepEqual(await launchWaitedFor(`random.seed(0)\n${code}`), ["fresh", [true, true, "0"]]);
  });
  await t.step("an import that reads which GPUs it has", async () => {
    install("heavy.py", `import os\nSEEN = [os.environ["CUDA_VISIBLE_DEVICES"]]`);
    await launchWaitedFor(SHOWS);
    assert.deepEqual(await launchWaitedFor(SHOWS, { gpu_index: 1 }), ["fresh", ["1", "1"]]);
  });

  const marker = join(world.dir, "cuda-was-initialized");
  install("project.pth", `${world.path("src")}\n${dirname(put(join(world.local.state, "trees/abc/older.py"), ""))}`);
  world.write("src/mine.py", "");
  install("torch/__init__.py", "from . import _C\nfrom . import cuda");
  install("torch/_C.py", `def _cuda_getDeviceCount(): open("${marker}", "w")`);
  install("torch/cuda.py", "import torch\ndef is_available(): return torch._C._cuda_getDeviceCount()");
  const faults: [code: string, warning: RegExp][] = [
    ["raise ValueError('broken')", /the import of heavy failed: ValueError\('broken'\)/],
    ["import mine", /it imports mine, which is the project's own code/],
    ["import older", /it imports older, which is the project's own code/],
    ["import os\nKEPT = os.environ.copy()", /keeps a copy of the variables/],
    ["import subprocess\nCHILD = subprocess.Popen(['sleep', '99'])", /starts a thread or a process/],
    ["import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()", /starts a thread/],
    ["import torch\ntorch.cuda.is_available()", /its import uses the GPU/],
  ];
  for (const [code, warning] of faults) {
    await t.step(`the job is told: ${warning.source}`, async () => {
      await awaitWaiting(world);
      install("heavy.py", code);
      const script = world.script(SAYS_HOW);
      await agent.succeed(script, { wait_sec: 30 });
      assert.equal(await awaitWaiting(world), undefined);
      const job = await agent.succeed(script, { wait_sec: 30 });
      assert.match(job.log_tail, /^fresh/);
      assert.match(job.warnings.join(), warning);
      assert.ok(!exists(marker));
    });
  }
});

test("a wrapper around Python starts anew for each job, in that job's folder", ["gcc"], async (t) => {
  await using world = new World();
  const script = put(join(world.dir, "script/python"), `#!/bin/sh\nWRAPPED_IN=$PWD exec ${PYTHON} "$@"`, 0o755);
  const source = `#include <stdlib.h>\n#include <unistd.h>
int main(int argc, char **argv) { setenv("WRAPPED_IN", getcwd(0, 0), 1); execv(argv[0] = "${PYTHON}", argv); }`;
  const program = join(world.dir, "python");
  await run([PROGRAMS.gcc, "-o", program, put(join(world.dir, "wrapper.c"), source)]);
  for (const [kind, python] of Object.entries({ script, program })) {
    await t.step(`a ${kind}`, async () => {
      await world.approve({ nodes: ["localhost"], python, preload: ["json"] });
      const agent = await world.agent();
      const path = world.script(`import json\nprint(os.environ["WRAPPED_IN"] == os.getcwd())`);
      for (const _ of range(2)) {
        await agent.succeed(path);
        assert.equal(await awaitWaiting(world), undefined);
      }
      const job = await agent.succeed(path);
      assert.equal(job.log_tail, "True");
      assert.match(job.warnings.join(), new RegExp(`its Python is a ${kind} that starts another`));
      await awaitWaiting(world);
    });
  }
});

test("an import that opens a GPU is tried only once", ["sshd", "root"], async () => {
  await using world = new World();
  await world.addHost("gpu1", {
    setup:
      `mkdir ${world.dir}/dev && mount -t tmpfs tmpfs ${world.dir}/dev && cp -a /dev/null /dev/urandom ${world.dir}/dev
      touch ${world.dir}/dev/nvidia0 && mount --bind ${world.dir}/dev /dev`,
  });
  const venv = join(world.dir, "venv");
  await run([PYTHON, "-m", "venv", "--without-pip", venv]);
  const imports = join(world.dir, "imports");
  const code = `open("${imports}", "a").write("x")\nDEVICE = open("/dev/nvidia0")`;
  put(join(venv, "lib", list(join(venv, "lib"))[0], "site-packages/driver.py"), code);
  await world.approve({ nodes: ["gpu1"], python: `${venv}/bin/python`, preload: ["driver"] });
  const [agent, script] = [await world.agent(), world.script("pass")];
  await agent.succeed(script);
  for (const _ of range(2)) {
    assert.equal(await awaitWaiting(world), undefined);
    assert.match((await agent.succeed(script)).warnings.join(), /its import uses the GPU/);
  }
  assert.equal(read(imports), "x");
});

test("a Python that waits in vain ends, and leaves nothing behind", [], async () => {
  await using world = await World.local({ preload: ["json"] });
  const job = await world.json(["run", world.script(`hold("never")`), "--detach"], {
    env: { GPU_BROKER_TEST_PACE: "0.005" },
  });
  const pid = await until("a Python waits", () => world.processes(/_gpubroker_waiting/)[0]);
  const [, tmp] = /\0TMPDIR=([^\0]+)/.exec(read(`/proc/${pid}/environ`))!;
  await until("nothing waits any more", () => waitingProcesses(world).length === 0);
  assert.ok(!exists(tmp));
  assert.equal((await world.json(["status", job.job_id])).job_lifecycle, "running");

  await world.json(["run", world.script("pass")]);
  const [, next] = /\0TMPDIR=([^\0]+)/.exec(read(`/proc/${await awaitWaiting(world)}/environ`))!;
  for (const pid of world.processes(/^gpubroker-waiting$/)) kill(pid, "SIGTERM");
  await until("a TERM has ended them as tidily", () => waitingProcesses(world).length === 0 && !exists(next));
});

test(
  "a preloaded torch trains, saves over an ignored checkpoint as its own, and stays confined",
  ["torch"],
  async () => {
    await using world = await World.local({ python: PROGRAMS.torch, preload: ["torch"], data_roots: ["data"] });
    world.write("data/model.pt", "the user's");
    const agent = await world.agent();
    await agent.succeed(world.script("pass"));
    await awaitWaiting(world);
    const job = await agent.succeed(world.write(
      "jobs/train.py",
      `import os, sys, torch
${SAYS_HOW}
weights = torch.ones(3, requires_grad=True)
(weights * 2).sum().backward()
torch.save(weights.grad, "data/model.pt")
print(torch.load("data/model.pt").tolist(), torch.cuda.is_initialized())
try: torch._C.PyTorchFileWriter(os.environ["HOME"] + "/outside.pt")
except RuntimeError: print("refused")`,
    ));
    assert.match(await agent.log(job), /^waited \d+\n\[2.0, 2.0, 2.0\] False\nrefused\n$/);
    assert.deepEqual([read(world.path("data/model.pt")), exists(join(job.output_dir, "data/model.pt"))], [
      "the user's",
      true,
    ]);
  },
);
