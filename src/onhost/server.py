"""The helper's loop. It has one thread, so that it can fork safely, and it ends when the channel does."""

from __future__ import annotations

import gc
import os
import select
import time
from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple

from . import procs, runs
from .host import Host
from .ops import QUICK, SLOW, Op
from .watcher import Watcher
from .wire import Call, Json, Refusal, take_frame, write_all

RECOVERY_INTERVAL_SEC = 5


class Worker(NamedTuple):
    call: Call
    pid: int
    output: bytearray


class Server:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.poller = select.poll()
        self.watcher = Watcher(host, self.poller)
        self.workers: dict[int, Worker] = {}
        self.unreaped: set[int] = set()
        # Calls that wait for something: an op that yields is resumed after the seconds that it names.
        self.sleepers: list[tuple[float, Call, Generator[float, None, object]]] = []
        self.for_transfers: bool = host.config["role"] == "transfer"
        self.supervises = host.config["role"] == "direct"

    def _perform(self, op: Op, call: Call) -> None:
        try:
            result = op(self.host, call)
            if isinstance(result, Generator):
                self._resume(call, result)
                return
            call.reply(result)
            if call.op in ("inspect", "settle"):
                for state in result if isinstance(result, list) else [result]:
                    if isinstance(state, dict) and state["state"] == "alive":
                        self.watcher.watch(state["id"])
        except Exception as error:
            call.fail(error)

    def _resume(self, call: Call, steps: Generator[float, None, object]) -> None:
        try:
            self.sleepers.append((time.monotonic() + next(steps), call, steps))
        except StopIteration as done:
            call.reply(done.value)
        except Exception as error:
            call.fail(error)

    def _fork(self, op: Op, call: Call) -> None:
        reader, writer = os.pipe()
        try:
            pid = os.fork()
        except OSError as error:
            os.close(reader)
            os.close(writer)
            call.fail(error)
            return
        if pid == 0:
            try:
                procs.keep_only(writer)
                call.fd = writer
                self._perform(op, call)
            finally:
                os._exit(0)
        os.close(writer)
        self.workers[reader] = Worker(call, pid, bytearray())
        self.poller.register(reader, select.POLLIN)

    def _on_request(self, call: Call) -> None:
        if call.op in QUICK:
            self._perform(QUICK[call.op], call)
        elif self.for_transfers:
            self.host.note_activity()
            self._perform(SLOW[call.op], call)
        else:
            self._fork(SLOW[call.op], call)

    def _on_worker_output(self, fd: int) -> None:
        worker = self.workers[fd]
        chunk = os.read(fd, 1 << 20)
        worker.output.extend(chunk)
        if chunk:
            return
        self.poller.unregister(fd)
        os.close(fd)
        del self.workers[fd]
        self.unreaped.add(worker.pid)
        if take_frame(bytearray(worker.output)):
            write_all(1, bytes(worker.output))
        else:
            worker.call.fail(Refusal("NODE_UNREACHABLE", "a helper process was killed", "Try again."))
        if worker.call.op == "start":
            self.watcher.watch(worker.call.args["spec"]["id"])

    def _timeout_ms(self) -> float:
        wakes = [wake - time.monotonic() for wake, _, _ in self.sleepers]
        return 1000 * max(0, min([0.1 if self.watcher.polled else RECOVERY_INTERVAL_SEC, *wakes]))

    def _on_time(self) -> None:
        self.watcher.tick()
        self.unreaped = {pid for pid in self.unreaped if not os.waitpid(pid, os.WNOHANG)[0]}
        sleepers, self.sleepers = self.sleepers, []
        for wake, call, steps in sleepers:
            if wake <= time.monotonic():
                self._resume(call, steps)
            else:
                self.sleepers.append((wake, call, steps))

    def run(self) -> None:
        self.poller.register(0, select.POLLIN)
        requests = bytearray()
        next_recovery = 0.0
        while True:
            if self.supervises and time.monotonic() >= next_recovery:
                next_recovery = time.monotonic() + RECOVERY_INTERVAL_SEC
                with suppress(Refusal):
                    runs.recover_all(self.host)
            for fd, _ in self.poller.poll(self._timeout_ms()):
                if fd in self.workers:
                    self._on_worker_output(fd)
                elif fd in self.watcher.by_fd:
                    self.watcher.on_exit(fd)
                elif chunk := os.read(0, 1 << 18):
                    requests.extend(chunk)
                    while frame := take_frame(requests):
                        self._on_request(Call(*frame))
                else:
                    return
            self._on_time()


def serve(state: str, config: Json) -> None:
    os.chdir("/")
    gc.freeze()  # Forked children then copy fewer pages.
    with suppress(BrokenPipeError, KeyboardInterrupt):
        Server(Host(state, config)).run()
