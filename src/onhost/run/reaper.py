"""Keeps the exit status of a run when its supervisor is killed.

Linux gives a process's exit status to its parent, or else to the nearest living ancestor that is a subreaper. So a run
starts as reaper -> supervisor -> main process, and both ancestors are subreapers. The reaper does little but wait.

The two replace each other: the reaper forks a new supervisor, and the supervisor a new reaper. A replacement is no
ancestor of the main process. It learns the status from the ancestor that is left, or, from Linux 6.15 on,
from a pidfd.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from .. import libc, procs
from ..wire import Json
from .rundir import Run

TICK_SEC = 2
# Asks for a stop where the request cannot be written down. A process that does not wait for this signal ignores it.
STOP_SIGNAL = signal.SIGURG
ENDING_SIGNALS = {signal.SIGTERM, STOP_SIGNAL}
WAKE_SIGNALS = {signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, *ENDING_SIGNALS}
# A `pkill` of the helper's name also hits the supervisor. The reaper has another name, so that one of the two survives.
TITLE = "gpubroker-reaper"
QUICK_REPLACEMENTS = 10


class MainProcess:
    """The process whose exit status is the run's. Whoever learns the status notes it in the run, for the other."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.identity: Json | None = None
        self.pidfd: int | None = None
        self.known_status: int | None = None

    def track(self) -> None:
        """Finds the main process once it is on record, and opens a pidfd. The kernel keeps a status only for one."""
        if not self.identity and (noted := self.run.note("main")):
            pid, start_time = map(int, noted.split())
            self.follow({"pid": pid, "start_time": start_time})

    def follow(self, identity: Json) -> None:
        self.identity = identity
        self.pidfd = procs.open_pidfd(identity["pid"], identity["start_time"])

    def descriptors(self) -> list[int]:
        return [] if self.pidfd is None else [self.pidfd]

    def _remember(self, status: int) -> None:
        self.known_status = status
        with suppress(OSError):
            self.run.set_note("status", str(status))

    def status(self) -> int | None:
        """The wait status, once the process has ended and somebody has learned how."""
        if self.known_status is None and (noted := self.run.note("status")):
            self.known_status = int(noted)
        if self.known_status is None and self.pidfd is not None:
            status = procs.exit_status(self.pidfd)
            if status is not None:
                self._remember(status)
        return self.known_status

    def reap(self) -> bool:
        """Reaps every child that has ended. True while children remain."""
        with suppress(ChildProcessError):
            # WNOWAIT leaves the status with the kernel until it is noted, in case this process is killed in between.
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.track()
                if self.identity and child.si_pid == self.identity["pid"] and self.status() is None:
                    self._remember(child.si_status << 8 if child.si_code == os.CLD_EXITED else child.si_status)
                os.waitpid(child.si_pid, 0)
            return True
        return False


def fork_partner() -> int:
    """Forks the other of the pair. The parent hears of its partner's death by SIGCHLD, and the child by SIGUSR1."""
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)  # So that a signal to the group of one does not reach the other.
        with suppress(OSError):
            libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGUSR1)
    return pid


def take_reapers_title(run: Run) -> None:
    procs.set_title(f"{TITLE} {run.id}".encode())


def fork_supervisor(run: Run) -> int:
    """The caller is the reaper. It takes its title first, so that the two never both have the helper's."""
    take_reapers_title(run)
    pid = fork_partner()
    if pid == 0:
        procs.set_title(None)
    return pid


def fork_reaper(run: Run) -> int:
    pid = fork_partner()
    if pid == 0:
        take_reapers_title(run)
    return pid


def await_signal(seconds: float, partner: Json) -> signal.struct_siginfo | None:
    woken_by = signal.sigtimedwait(WAKE_SIGNALS, max(seconds, 0.001))
    if woken_by and woken_by.si_signo == signal.SIGUSR1 and woken_by.si_pid == partner.get("pid"):
        time.sleep(0.01)  # The news of a parent's death comes just before /proc shows it.
    return woken_by


def become_subreaper() -> bool:
    """True if orphans among this process's descendants will become its children."""
    try:
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    except OSError:
        return False
    return True


class Reaper:
    def __init__(self, run: Run, main: MainProcess, supervisor: Json, requests: set[int]) -> None:
        self.run = run
        self.main = main
        self.supervisor = supervisor
        # The signals by which someone has asked for the run to end. A new supervisor must know of them too.
        self.requests = requests

    def _pause(self, seconds: float) -> None:
        """A signal to the reaper is meant for the run, so it is passed on."""
        woken_by = await_signal(seconds, self.supervisor)
        if woken_by is None or woken_by.si_signo == signal.SIGCHLD or woken_by.si_pid == self.supervisor["pid"]:
            return
        if woken_by.si_signo != signal.SIGUSR1:
            self.requests.add(woken_by.si_signo)
        procs.send_signal(self.supervisor["pid"], self.supervisor["start_time"], woken_by.si_signo)

    def _await_supervisors_end(self) -> None:
        while True:
            self.main.track()
            self.main.reap()
            if not procs.is_alive(self.supervisor):
                return
            procs.thaw(self.supervisor)
            self._pause(TICK_SEC)

    def keep_run_supervised(self, *held: int) -> None:
        """Returns only in a new child, which must become the supervisor. `held` are the descriptors to keep open."""
        procs.keep_only(*held, *self.main.descriptors())
        replacements = 0
        while True:
            self._await_supervisors_end()
            if self.run.is_concluded():
                os._exit(0)
            if not os.path.exists(self.run.path("started.json")):
                os._exit(1)  # The run was refused, or its directory has been deleted.
            replacements += 1
            if replacements > QUICK_REPLACEMENTS:
                time.sleep(1)  # A supervisor that dies at once must not keep a core busy.
            self.main.track()
            with suppress(OSError):  # The host may be out of memory or of processes for a while.
                pid = fork_supervisor(self.run)
                if pid == 0:
                    return
                self.supervisor = procs.identity(pid)
