"""Which processes exist, and which of them belong to a run."""

from __future__ import annotations

import hashlib
import os
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .files import read_text
from .wire import Json

RUN_VARIABLE = "GPU_BROKER_RUN_ID"
RLIMIT_LOCKS = 10
BOOT_ID = read_text("/proc/sys/kernel/random/boot_id").strip()


class Stat(NamedTuple):
    pid: int
    parent: int
    group: int
    start_time: int


def stat(pid: int) -> Stat | None:
    """None for a process that is gone. A zombie still counts while it has threads, which may hold the GPU."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) < 20 or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return Stat(pid, int(fields[1]), int(fields[2]), int(fields[19]))


def identity(pid: int) -> Json:
    found = stat(pid)
    return {"boot_id": BOOT_ID, "pid": pid, "start_time": found.start_time if found else None}


def is_alive(process: Json) -> bool:
    found = stat(process["pid"])
    return process["boot_id"] == BOOT_ID and found is not None and found.start_time == process["start_time"]


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _tag(run_id: str) -> int:
    return (1 << 60) | int(hashlib.sha256(run_id.encode()).hexdigest()[:14], 16)


def mark_as_member(run_id: str) -> None:
    """Tags this process and all that it starts, in a resource limit that Linux no longer enforces.

    The environment carries the run's id too, but other users cannot read that, and `env -i` or setproctitle erase it.
    """
    with suppress(ValueError, OSError):
        resource.setrlimit(RLIMIT_LOCKS, (_tag(run_id), resource.getrlimit(RLIMIT_LOCKS)[1]))


def member_test(run_id: str) -> Callable[[int], bool]:
    tag, variable = f" {_tag(run_id)} ", f"{RUN_VARIABLE}={run_id}\0"
    return lambda pid: tag in read_text(f"/proc/{pid}/limits") or variable in read_text(f"/proc/{pid}/environ")


def members(run_id: str, ancestor: int | None = None) -> list[Stat]:
    """The live processes of a run: those that carry its mark, and all that descend from them or from `ancestor`."""
    belongs = member_test(run_id)
    # One pass can miss a process that forks and exits while /proc is being read.
    for _ in range(2):
        living = [found for found in map(stat, all_pids()) if found and found.pid != os.getpid()]
        chosen = {found.pid for found in living if found.parent == ancestor or belongs(found.pid)}
        while children := {found.pid for found in living if found.parent in chosen} - chosen:
            chosen |= children
        if chosen:
            return [found for found in living if found.pid in chosen]
    return []


def send_signal(pid: int, start_time: int, number: int) -> bool:
    """Signals the process only if the pid still belongs to it."""
    found = stat(pid)
    if found is None or found.start_time != start_time:
        return False
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def claim_name(name: str) -> socket.socket | None:
    """A lock that needs no file and ends with the last process that holds it. None when it is taken."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0gpubroker-{hashlib.sha256(name.encode()).hexdigest()[:40]}")
    except OSError:
        lock.close()
        return None
    return lock


def keep_only(*keep: int) -> None:
    """After a fork: drops the channel and every other descriptor, so that none stays open for the child's life."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in keep:
            with suppress(OSError):
                os.close(fd)


def detach() -> None:
    """Continues in a grandchild that no hang-up or signal to the helper's group can reach."""
    os.setsid()
    if os.fork():
        os._exit(0)
    os.chdir("/")
