"""Which processes exist, and which of them belong to a run."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import resource
import signal
import socket
import struct
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from . import libc
from .files import read_text
from .wire import Json

RUN_VARIABLE = "GPU_BROKER_RUN_ID"
RLIMIT_LOCKS = 10
BOOT_ID = read_text("/proc/sys/kernel/random/boot_id").strip()
PIDFD_OPEN = 434
PIDFD_GET_INFO = 0xC040FF0B
PIDFD_INFO_EXIT = 1 << 3
# The first version of struct pidfd_info: a mask of the fields that are filled, and the wait status at its end.
PIDFD_INFO = struct.Struct("=Q52xi")


class Stat(NamedTuple):
    pid: int
    parent: int
    group: int
    start_time: int
    is_suspended: bool


def _stat_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat, from the third on."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def stat(pid: int, *, even_zombie: bool = False) -> Stat | None:
    """None for a process that is gone. A zombie still counts while it has threads, which may hold the GPU."""
    fields = _stat_fields(pid)
    if len(fields) < 20 or (fields[0] in "ZX" and int(fields[17]) <= 1 and not even_zombie):
        return None
    return Stat(pid, int(fields[1]), int(fields[2]), int(fields[19]), fields[0] == "T")


def cpu_ticks(pid: int) -> int:
    return sum(map(int, _stat_fields(pid)[11:13]))


def identity(pid: int) -> Json:
    found = stat(pid, even_zombie=True)
    return {"boot_id": BOOT_ID, "pid": pid, "start_time": found.start_time if found else None}


def open_pidfd(pid: int, start_time: int) -> int | None:
    """None if the process has been reaped, or the kernel has no pidfd. Some builds of Python lack os.pidfd_open."""
    try:
        fd = libc.syscall(PIDFD_OPEN, pid, 0)
    except OSError:
        return None
    if identity(pid)["start_time"] == start_time:
        return fd
    os.close(fd)
    return None


def exit_status(pidfd: int) -> int | None:
    """The wait status of a process that anybody has reaped. Always None before Linux 6.15."""
    try:
        filled, status = PIDFD_INFO.unpack(fcntl.ioctl(pidfd, PIDFD_GET_INFO, PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(status) if filled & PIDFD_INFO_EXIT else None


def is_alive(process: Json) -> bool:
    found = stat(process["pid"])
    return process["boot_id"] == BOOT_ID and found is not None and found.start_time == process["start_time"]


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _tag(run_id: str) -> int:
    return (1 << 60) | int(hashlib.sha256(run_id.encode()).hexdigest()[:14], 16)


def fork_member(run_id: str) -> int:
    """Forks a child with the run's tag, which all that it starts inherit, in a limit that Linux no longer enforces.

    The environment carries the run's id too, but other users cannot read that, and `env -i` or setproctitle erase it.
    """
    soft, hard = resource.getrlimit(RLIMIT_LOCKS)
    with suppress(ValueError, OSError):
        resource.setrlimit(RLIMIT_LOCKS, (_tag(run_id), hard))  # Before the fork, so that the child never lacks it.
    pid = os.fork()
    if pid:
        resource.setrlimit(RLIMIT_LOCKS, (soft, hard))
    return pid


def make_member(pid: int, run_id: str) -> None:
    """Gives the run's tag to a process that has no children yet."""
    with suppress(ValueError, OSError):
        resource.prlimit(pid, RLIMIT_LOCKS, (_tag(run_id), resource.getrlimit(RLIMIT_LOCKS)[1]))


def member_test(run_id: str) -> Callable[[int], bool]:
    tag, variable = f" {_tag(run_id)} ", f"{RUN_VARIABLE}={run_id}\0"
    return lambda pid: tag in read_text(f"/proc/{pid}/limits") or variable in read_text(f"/proc/{pid}/environ")


def members(run_id: str, ancestors: Collection[int] = ()) -> list[Stat]:
    """The live processes of a run: those that carry its mark, and all that descend from them or from `ancestors`."""
    belongs = member_test(run_id)
    # One pass can miss a process that forks and exits while /proc is being read.
    for _ in range(2):
        living = [found for found in map(stat, all_pids()) if found and found.pid not in (os.getpid(), *ancestors)]
        chosen = {found.pid for found in living if found.parent in ancestors or belongs(found.pid)}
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


def thaw(process: Json) -> None:
    """Lets a process of ours go on if someone has suspended it."""
    found = stat(process["pid"])
    if found and found.is_suspended and process["boot_id"] == BOOT_ID:
        send_signal(found.pid, process["start_time"], signal.SIGCONT)


def _open_files(pid: int) -> set[str]:
    targets = set()
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                targets.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return targets


def thaw_holders(files: Collection[str]) -> None:
    """Lets suspended processes go on if they have one of these locks open, and this user may signal them."""
    for found in map(stat, all_pids()):
        if found and found.is_suspended and not _open_files(found.pid).isdisjoint(files):
            send_signal(found.pid, found.start_time, signal.SIGCONT)


def address_of(name: str) -> str:
    """Where the socket of `claim_name` is."""
    return f"\0{_socket_name(name)}"


def _socket_name(name: str) -> str:
    return f"gpubroker-{hashlib.sha256(name.encode()).hexdigest()[:40]}"


def _sockets_named(name: str) -> list[str]:
    address = f"@{_socket_name(name)}"
    rows = [line.split() for line in read_text("/proc/net/unix").splitlines() if line.endswith(address)]
    return [f"socket:[{row[6]}]" for row in rows]


def thaw_claimant(name: str) -> None:
    """Lets the process that has claimed a name go on, if it is suspended."""
    thaw_holders(_sockets_named(name))


def claimants(name: str) -> list[Stat]:
    """This user's processes that hold the lock of `claim_name`."""
    sockets = _sockets_named(name)
    return [found for found in map(stat, all_pids()) if found and not _open_files(found.pid).isdisjoint(sockets)]


def claim_name(name: str) -> socket.socket | None:
    """A lock that needs no file and ends with the last process that holds it. None when it is taken."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(address_of(name))
    except OSError:
        lock.close()
        return None
    return lock


def await_name(name: str, is_needless: Callable[[], bool]) -> socket.socket | None:
    """Waits for the lock of `claim_name`, and thaws a suspended holder. None if `is_needless` came true first."""
    next_thaw = time.monotonic() + 1
    while not (lock := claim_name(name)) and not is_needless():
        if time.monotonic() > next_thaw:
            next_thaw = time.monotonic() + 1
            thaw_claimant(name)
        time.sleep(0.005)
    return lock


@functools.cache
def _command_line() -> tuple[int, bytes]:
    """Where in memory this process's command line is, and what it was at first. Both hold for its forks too."""
    with open("/proc/self/cmdline", "rb", buffering=0) as file:
        return int(_stat_fields(os.getpid())[45]), file.read()


def set_title(title: bytes | None) -> None:
    """Replaces this process's command line, as `ps` shows it. None brings back the first."""
    with suppress(OSError, IndexError):
        address, first = _command_line()
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            text = first if title is None else title[: len(first) - 1].ljust(len(first), b"\0")
            os.pwrite(memory.fileno(), text, address)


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
