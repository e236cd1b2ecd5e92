"""A follower is a run that is sent just before another ends, to take over its GPUs without a word from the broker."""

from __future__ import annotations

import os
import select
import time

from .. import procs
from ..host import Host
from ..wire import Json
from .interpreter import Interpreter, can_wait_for
from .launch import Launch
from .lease import taken_by_others
from .rundir import Run

POLL_SEC = 0.005


def interpreter_for_follower(launch: Launch, secrets: dict[str, str]) -> Interpreter | None:
    if not can_wait_for(launch.spec):
        return None
    visible = [gpu["visible_as"] for gpu in launch.spec["gpu_candidates"]]
    interpreter = Interpreter(launch, launch.command(visible, secrets), [])
    interpreter.await_ready(launch.spec["follows"]["wait_sec"])
    return interpreter


def await_success(host: Host, follows: Json) -> None:
    """Refuses the follower if the run before it fails, or does not end in time. The broker then decides afresh."""
    before, give_up = Run(host, follows["id"]), time.monotonic() + follows["wait_sec"]
    supervisor = (before.started() or {}).get("supervisor")
    pidfd = procs.open_pidfd(supervisor["pid"], supervisor["start_time"]) if supervisor else None
    if pidfd is not None:
        select.select([pidfd], [], [], follows["wait_sec"])
        os.close(pidfd)
    while (outcome := before.outcome()) is None and time.monotonic() < give_up:
        time.sleep(POLL_SEC)
    if not outcome or outcome["reason"] != "exit" or outcome["exit_code"] != 0:
        raise taken_by_others()
