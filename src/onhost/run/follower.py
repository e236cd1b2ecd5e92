"""A follower is a run that is sent just before another ends, to take over its GPUs without a word from the broker."""

from __future__ import annotations

import fcntl
import signal
from contextlib import ExitStack, suppress

from ..host import Host
from ..wire import Json
from .interpreter import Interpreter, can_wait_for, is_script
from .launch import Launch
from .lease import open_shared, taken_by_others
from .rundir import Run


def interpreter_for_follower(launch: Launch, secrets: dict[str, str]) -> Interpreter | None:
    if not can_wait_for(launch.spec) or is_script(launch.spec["python"]):
        return None
    visible = [gpu["visible_as"] for gpu in launch.spec["gpu_candidates"]]
    interpreter = Interpreter(launch, launch.command(visible, secrets), [])
    interpreter.await_ready(launch.spec["follows"]["wait_sec"])
    return interpreter


def _time_is_up(_number: int, _frame: object) -> None:
    raise TimeoutError


def _await_release(uuids: list[str], seconds: float) -> None:
    """The kernel wakes this process at the moment that the leases are given up."""
    signal.signal(signal.SIGALRM, _time_is_up)
    with suppress(TimeoutError), ExitStack() as stack:
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        for uuid in uuids:
            with open(open_shared(uuid), "rb", buffering=0) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def await_success(host: Host, spec: Json) -> None:
    """Refuses the follower if the run before it fails, or does not end in time. The broker then decides afresh."""
    before = Run(host, spec["follows"]["id"])
    _await_release([gpu["uuid"] for gpu in spec["gpu_candidates"]], spec["follows"]["wait_sec"])
    if before.note("status") != "0" or before.note("reason"):
        raise taken_by_others()
