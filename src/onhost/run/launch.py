"""From a run's spec to its main process: folders, environment, confinement, exec."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from .. import procs
from ..environment.ready import activate
from ..files import is_within, touch, write_file
from ..folder.layouts import snapshot_gone
from ..folder.make import Made, make_folder
from ..folder.metric_files import metric_files_in
from ..host import PACKAGE, Host
from ..modules import under_modules
from ..wire import Json, Refusal, write_all
from . import landlock
from .caches import moved_caches
from .rundir import HEARD_SIGNALS, REPORTED_METRICS, Run

if TYPE_CHECKING:
    from .interpreter import Interpreter

# What the login happens to hold reaches a job only through the policy's [env].
NOT_INHERITED = re.compile(r"^GPU_BROKER_|^SSH_AUTH_SOCK$|(^|_)(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)(_|$)")
# By these, Lightning and others would take the job for one task of several that Slurm has started, and start no more.
OF_A_SLURM_TASK = re.compile(r"SLURM_(NTASKS|NPROCS|NTASKS_PER_NODE|PROCID|LOCALID)$")
# CUDA fails to initialise unless it can write to /dev/nvidia* and anywhere in /proc.
ALWAYS_WRITABLE = ["/dev", "/proc"]
SEPARATOR = "\x1f"


class Command(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    is_confined: bool


class Launch:
    """Prepares what can fail before the run exists, so that a failure is a clean refusal."""

    def __init__(self, host: Host, run: Run, spec: Json, *, makes_folder: bool = True, tmp: str | None = None) -> None:
        """`tmp` is a temporary folder that has been made for the run already."""
        self.run = run
        self.spec = spec
        self.guard: Json | None = spec["guard"]
        self.confinement = (spec.get("confinement") or landlock.confinement()) if self.guard else "none"
        # Short, because multiprocessing binds sockets in it and their paths are limited to 108 bytes.
        self.tmp = tmp or f"/tmp/gpubroker-tmp-{os.urandom(6).hex()}"
        self.has_tmp = tmp is not None
        self.state = host.state
        self.activated = activate(spec)
        if "command" in spec and not shutil.which(spec["command"], path=self._search_path()):
            message = f"the command {spec['command']} is not installed beside {spec['python']}, or on the PATH"
            raise Refusal("PYTHON_MODULE_MISSING", message, "Install it there, or set python in the policy.")
        self.write_roots = [_made(root) for root in spec["write_roots"]]
        protected = [host.state, os.path.realpath(os.path.expanduser("~/.ssh"))]
        # A launch's own variables are left out, because they must not widen what the policy allows.
        approved_env = {**os.environ, **spec.get("cache_env", {})}
        project = self.guard["live_project"] if self.guard else "/"
        self.cache_roots = []
        for root in spec["cache_roots"] + moved_caches(spec["cache_roots"], approved_env, project, protected):
            with suppress(OSError):  # A read-only home is no reason to refuse a job.
                self.cache_roots.append(_made(root))
        for root in self.write_roots + self.cache_roots:
            for path in protected:
                if is_within(path, root):
                    raise Refusal("POLICY_DENIED", f"the root {root} contains {path}", "Name a narrower root.")
        if spec["output_dir"]:
            _made(spec["output_dir"])
        for path in spec["files"].values():
            _made(os.path.dirname(path))
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        self.earlier_metric_files = metric_files_in(spec["output_dir"]) if spec["output_dir"] else {}
        self.made = make_folder(host, spec) if "folder" in spec and makes_folder else Made()
        if "folder" not in spec:
            try:
                os.utime(spec["cwd"])  # Marks the snapshot as in use.
            except FileNotFoundError:
                raise snapshot_gone() from None

    def _search_path(self) -> str:
        rest = self.spec["env"].get("PATH") or os.environ.get("PATH", os.defpath)
        return os.pathsep.join([os.path.dirname(self.spec["python"]), rest])

    def _python_folders(self) -> list[str]:
        """For shell scripts and commands: a folder in which `python` and `python3` are the job's interpreter."""
        return [] if self.spec["argv"][:1] in ([], [self.spec["python"]]) else [self.run.path("bin")]

    def make_tmp(self) -> None:
        if not self.has_tmp:
            os.mkdir(self.tmp, 0o700)
            self.has_tmp = True

    def _make_own_files(self) -> None:
        self.make_tmp()
        touch(self.run.path("metrics"))
        os.mkdir(self.run.path("report"))
        os.symlink("../metrics", self.run.path(REPORTED_METRICS))
        for folder in self._python_folders():
            os.mkdir(folder)
            for name in ("python", "python3"):
                script = f'#!/bin/sh\nexec {shlex.quote(self.spec["python"])} "$@"\n'
                write_file(os.path.join(folder, name), script.encode(), 0o700)

    def writable(self) -> list[str]:
        own = [self.tmp, *map(self.run.path, ("metrics", "report", "log", "tasks"))]
        if "folder" in self.spec:
            own.append(self.spec["cwd"])
        own = [os.path.realpath(path) for path in own if os.path.exists(path)]
        return self.write_roots + self.cache_roots + own + ALWAYS_WRITABLE

    def _environment(self, visible_gpus: list[str] | None, secrets: dict[str, str]) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not NOT_INHERITED.search(name)}
        env = {name: value for name, value in env.items() if not OF_A_SLURM_TASK.match(name)}
        env.pop(self.spec.get("withheld_variable", ""), None)
        caches = os.path.join(self.cache_roots[0] if self.cache_roots else self.tmp, "gpubroker")
        env.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.join(caches, "torchinductor"))
        env.setdefault("MPLCONFIGDIR", os.path.join(caches, "matplotlib"))
        env.setdefault("YOLO_CONFIG_DIR", caches)
        env.setdefault("IPYTHONDIR", os.path.join(self.tmp, "ipython"))
        env.setdefault("JUPYTER_RUNTIME_DIR", os.path.join(self.tmp, "jupyter"))
        env.update(PYTHONUNBUFFERED="1", PYTHONDONTWRITEBYTECODE="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        env.update(self.activated)
        env.update(self.spec["env"])
        env.update(secrets)
        first_folders = [*self._python_folders(), os.path.dirname(self.spec["python"])]
        env.update(
            PATH=os.pathsep.join([*first_folders, env.get("PATH", os.defpath)]),
            PWD=self.spec["cwd"],
            TMPDIR=self.tmp,
            GPU_BROKER_METRICS=self.run.path(REPORTED_METRICS),
            GPU_MCP_WRITE_ROOTS=os.pathsep.join(self.write_roots),
        )
        env[procs.RUN_VARIABLE] = self.run.id
        if visible_gpus is not None:
            env.update(CUDA_VISIBLE_DEVICES=",".join(visible_gpus), CUDA_DEVICE_ORDER="PCI_BUS_ID")
        if self.spec["kind"] == "job":
            devices = env.get("CUDA_VISIBLE_DEVICES") if self.spec["gpu_count"] else ""
            if devices is not None:
                env.update(CUDA_VISIBLE_DEVICES=devices, GPU_BROKER_DEVICES=devices, GPU_BROKER_DEVICES_SET=devices)
            env["GIT_CEILING_DIRECTORIES"] = self.state
        if self.guard:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.join(PACKAGE, "site"), env.get("PYTHONPATH")]))
            env["GPU_BROKER_SITE"] = os.path.join(PACKAGE, "site")
            flags = [name for name in ("allow_network", "allow_subprocesses") if self.guard[name]]
            checkouts = [self.guard["live_project"], self.guard.get("main_checkout") or ""]
            folders = [self.state, self.spec["cwd"], self.spec.get("folder", {}).get("base", "")]
            head = [" ".join([self.confinement, *flags]), *checkouts, *folders]
            env["GPU_BROKER_GUARD"] = SEPARATOR.join([*head, str(len(self.write_roots)), *self.writable()])
        return env

    def _argv(self) -> list[str]:
        if self.spec["kind"] == "reservation":
            os.makedirs(self.run.path("tasks/new"))
            return [*module_command("inference.taskloop"), self.run.folder]
        argv = list(self.spec["argv"])
        if "build" in self.spec:
            argv = [*module_command("environment.build"), self.state, self.run.id]
        return under_modules(self.spec.get("modules"), argv)

    def command(self, visible_gpus: list[str] | None, secrets: dict[str, str]) -> Command:
        return Command(self._argv(), self._environment(visible_gpus, secrets), self.confinement == "kernel")

    def signal_variables(self, pid: int, signals_file: str) -> dict[str, str]:
        """They have the main process note each signal that it handles in the file."""
        return {"GPU_BROKER_SIGNALS": f"{pid} {signals_file}"} if self.spec["kind"] == "job" else {}

    def become(self, command: Command, signals_file: str) -> NoReturn:
        """For a new child, whose output is the log already."""
        try:
            command.env.update(self.signal_variables(os.getpid(), signals_file))
            reset_signals_and_group()
            os.chdir(self.spec["cwd"])
            if command.is_confined:
                landlock.confine(self.writable())
            os.execvpe(command.argv[0], command.argv, command.env)
        except (OSError, ValueError) as error:
            _say_not_started(command, error)
        finally:
            os._exit(127)

    def spawn(
        self,
        visible_gpus: list[str] | None,
        secrets: dict[str, str],
        inherited_fds: list[int],
        interpreter: Interpreter | None = None,
    ) -> int:
        self._make_own_files()
        log = os.open(self.run.path("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        command = self.command(visible_gpus, secrets)
        if interpreter and interpreter.take_job(self, command, [log, *inherited_fds]):
            pid = interpreter.pid
        else:
            pid = procs.fork_member(self.run.id)
        if pid:
            os.close(log)
            return pid
        try:
            os.dup2(log, 1)
            os.dup2(log, 2)
            for fd in inherited_fds:
                os.set_inheritable(fd, True)
            # Noted before anything runs, so a run without this note has never started.
            self.run.set_note("main", f"{os.getpid()} {procs.identity(os.getpid())['start_time']}")
            self.become(command, self.run.path(HEARD_SIGNALS))
        except OSError as error:
            _say_not_started(command, error)
        finally:
            os._exit(127)


def reset_signals_and_group() -> None:
    """Undoes in a new child what a supervisor has set for itself."""
    os.setpgid(0, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _say_not_started(command: Command, error: Exception) -> None:
    write_all(2, f"gpubroker: could not start {command.argv[0]}: {error}\n".encode(errors="replace"))


def module_command(module: str) -> list[str]:
    """Runs `main` of one of the helper's modules in a process of its own."""
    code = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from onhost.{module} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, os.path.dirname(PACKAGE)]


def _made(folder: str) -> str:
    real = os.path.realpath(folder)
    os.makedirs(real, exist_ok=True)
    return real


def with_helper(spec: Json) -> Json:
    """Records which version of the helper the run needs, so that it is not pruned under it."""
    return {**spec, "helper": os.path.dirname(PACKAGE)}
