"""A job's Python, started before the job. `site/_gpubroker_waiting.py` is what runs in it."""

from __future__ import annotations

import marshal
import os
import signal
import socket
import time
from contextlib import suppress

from .. import procs
from ..files import remove
from ..host import PACKAGE
from ..wire import Json
from . import landlock
from .launch import Command, Launch, reset_signals_and_group
from .rundir import HEARD_SIGNALS, PRELOAD_WARNING

# Space in the process's first memory, into which it later writes the job's command line and variables.
ROOM_FOR_ARGUMENTS = " " * 1024
ROOM_FOR_VARIABLES = " " * 8192
# How long an interpreter that is not needed gets to exit by itself.
EXIT_SEC = 3
CODE = "__import__('_gpubroker_waiting').main()"
USES_GPU = "its import uses the GPU"


def can_wait_for(spec: Json) -> bool:
    """Whether the run is a job whose command is its Python."""
    return bool(spec["kind"] == "job" and spec["guard"] and spec["argv"][0] == spec["python"])


def is_script(python: str) -> bool:
    """Such a wrapper may choose by the job's folder or GPUs, or enter a container, so it is never started ahead."""
    with suppress(OSError), open(python, "rb") as file:
        return file.read(4) != b"\x7fELF"
    return True


def _variables(command: Command) -> dict[str, str]:
    """A job's variables, without those that name the job."""
    common = {name: value for name, value in command.env.items() if not name.startswith("GPU_BROKER_")}
    return {"GPU_BROKER_ROOM": ROOM_FOR_VARIABLES, **common, "PYTHONPATH": os.path.join(PACKAGE, "site")}


class Interpreter:
    """Only its parent can hand it a job, so that is the process which will supervise the job."""

    def __init__(self, launch: Launch, command: Command, modules: list[str]) -> None:
        """It is started as `command` would be, in a temporary folder that its job then keeps."""
        assert launch.guard
        launch.make_tmp()
        self.tmp = launch.tmp
        self.has_job = False
        self.channel, theirs = socket.socketpair()
        python = launch.spec["python"]
        checkouts = [
            launch.guard["live_project"],
            launch.guard.get("main_checkout"),
            command.env.get("GPU_BROKER_BUILT"),
            f"{launch.state}/trees",  # A rental's setup may have installed the project from an earlier snapshot.
        ]
        arguments = [str(theirs.fileno()), python, " ".join(modules), *filter(None, checkouts), ROOM_FOR_ARGUMENTS]
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            return
        try:
            os.chdir(self.tmp)
            output = os.open("output", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            os.unlink("output")
            os.dup2(output, 1)
            os.dup2(output, 2)
            theirs.set_inheritable(True)
            reset_signals_and_group()
            os.execve(python, [python, "-c", CODE, *arguments], _variables(command))
        finally:
            os._exit(127)

    def await_ready(self, seconds: float) -> str | None:
        """None once it is ready. Otherwise it has been ended, and this says why."""
        self.channel.settimeout(seconds)
        try:
            said = self.channel.recv(4096).decode(errors="replace") or "the interpreter has ended"
        except OSError:
            said = "its import takes too long"
        self.channel.settimeout(None)
        if said == "ready":
            return None
        self.end()
        return said

    def end(self) -> None:
        """Its temporary folder stays."""
        self.channel.close()
        give_up = time.monotonic() + EXIT_SEC
        while procs.stat(self.pid) and time.monotonic() < give_up:
            time.sleep(0.005)
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(OSError):
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    def discard(self) -> None:
        if self.has_job:
            return
        if self.is_open:
            self.end()
        remove(self.tmp)

    @property
    def is_open(self) -> bool:
        return self.channel.fileno() >= 0

    def take_job(self, launch: Launch, command: Command, descriptors: list[int]) -> bool:
        """`descriptors` are the log's, and those that the job inherits. False if the interpreter has died."""
        run, (log, *inherited) = launch.run, descriptors
        self.has_job = True
        if not self.is_open:
            return False
        env = {**command.env, **launch.signal_variables(self.pid, run.path(HEARD_SIGNALS))}
        start_time = procs.identity(self.pid)["start_time"]
        order = {
            "argv": list(map(os.fsencode, command.argv)),
            "env": {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
            "cwd": os.fsencode(launch.spec["cwd"]),
            "is_confined": command.is_confined,
            "main_note": (f"{self.pid} {start_time}", os.fsencode(run.path("main"))),
            "warning_note": os.fsencode(run.path(PRELOAD_WARNING)),
            # Python ignores these, and a program that it starts would inherit that.
            "default_signals": [int(signal.SIGPIPE), int(signal.SIGXFSZ)],
        }
        rulesets = [landlock.make_ruleset(launch.writable())] if command.is_confined else []
        procs.make_member(self.pid, run.id)
        message = marshal.dumps(order, 4)
        try:
            os.kill(self.pid, signal.SIGCONT)
            socket.send_fds(self.channel, [message[:1]], [log, *rulesets, *inherited])
            self.channel.sendall(message[1:])
        except OSError:
            self.end()
            return False
        finally:
            for ruleset in rulesets:
                os.close(ruleset)
        self.channel.close()
        return True
