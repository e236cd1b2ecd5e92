"""Tells the broker at once when a run that it has asked about may have ended."""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from contextlib import suppress

from .. import procs
from ..host import Host
from .rundir import Run


class Watcher:
    def __init__(self, host: Host, poller: select.poll, on_change: Callable[[str], None]) -> None:
        self.on_change = on_change
        self.host = host
        self.poller = poller
        self.by_fd: dict[int, str] = {}
        # Adopted runs, and all runs on kernels without pidfd.
        self.polled: dict[str, bool] = {}

    def _supervised(self, run: Run) -> int | None:
        supervisor = (run.started() or {}).get("supervisor")
        return supervisor["pid"] if supervisor and procs.is_alive(supervisor) else None

    def watch(self, run_id: str) -> None:
        run = Run(self.host, run_id)
        if run_id in self.polled or run_id in self.by_fd.values() or not run.exists():
            return
        pid = self._supervised(run)
        if pid:
            with suppress(OSError, AttributeError):
                fd = os.pidfd_open(pid)
                self.by_fd[fd] = run_id
                self.poller.register(fd, select.POLLIN)
                return
        self.polled[run_id] = pid is not None
        self.tick()

    def on_exit(self, fd: int) -> None:
        self.poller.unregister(fd)
        os.close(fd)
        self.on_change(self.by_fd.pop(fd))

    def tick(self) -> None:
        for run_id, was_supervised in list(self.polled.items()):
            run = Run(self.host, run_id)
            if run.outcome() or not run.exists() or (was_supervised and not self._supervised(run)):
                del self.polled[run_id]
                self.on_change(run_id)
