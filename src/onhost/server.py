"""The helper's loop. It has one thread, so that it can fork safely, and it ends when the channel does."""

from __future__ import annotations

import gc
import json
import os
import resource
import select
import signal
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple

from . import procs
from .host import Host
from .ops import QUICK, SLOW, Op
from .run import runs, standby
from .run.end_report import AwaitedEnds
from .run.interpreter import can_wait_for
from .run.watcher import Watcher
from .wire import NO_REQUEST, Call, Json, Pause, Refusal, send, take_frame, write_all

RECOVERY_INTERVAL_SEC = 5
STANDBY_DELAY_SEC = 0.1
# These start programs that load the helper's files anew. A job whose guard is missing would run without one.
NEED_FILES = ("start", "slurm_start", "scan")


class Installation(NamedTuple):
    """The helper's files, which may be purged while it runs."""

    is_whole: Callable[[], bool]
    repair: Callable[[dict[str, str]], None]


class Worker(NamedTuple):
    call: Call
    pid: int
    output: bytearray
    # It has waited for this request, and is no child of the helper.
    is_standby: bool = False


class Sleeper(NamedTuple):
    wake: float
    fd: int | None
    call: Call
    steps: Generator[Pause, None, object]


class Server:
    def __init__(self, host: Host, installation: Installation) -> None:
        self.host = host
        self.installation = installation
        self.poller = select.poll()
        self.watcher = Watcher(host, self.poller, self._on_run_change)
        self.ends = AwaitedEnds(host)
        self.has_started_job = False
        self.workers: dict[int, Worker] = {}
        self.unreaped: set[int] = set()
        # Calls that wait for something: an op that yields is resumed when its pause is over.
        self.sleepers: list[Sleeper] = []
        self.for_transfers: bool = host.config["role"] == "transfer"
        # Each request to a model takes three descriptors. Runs get the login's own limit back.
        self.file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (self.file_limits[1], self.file_limits[1]))
        self.supervises = host.config["role"] == "direct"

    def _perform(self, op: Op, call: Call) -> None:
        try:
            result = op(self.host, call)
            if isinstance(result, Generator):
                self._resume(call, result)
                return
            call.reply(result)
            for work in call.afterwards:
                work()
            if call.op in ("inspect", "report_or_forbid"):
                for state in result if isinstance(result, list) else [result]:
                    if isinstance(state, dict) and state["state"] == "alive":
                        self.watcher.watch(state["id"])
        except Exception as error:
            call.fail(error)

    def _resume(self, call: Call, steps: Generator[Pause, None, object]) -> None:
        try:
            seconds, fd, events = next(steps)
            self.sleepers.append(Sleeper(time.monotonic() + seconds, fd, call, steps))
            if fd is not None:
                self.poller.register(fd, events)
        except StopIteration as done:
            call.reply(done.value)
        except Exception as error:
            call.fail(error)

    def _fork(self, op: Op, call: Call, *kept_fds: int) -> None:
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
                procs.keep_only(writer, *kept_fds)
                resource.setrlimit(resource.RLIMIT_NOFILE, self.file_limits)
                call.fd = writer
                self._perform(op, call)
            finally:
                os._exit(0)
        os.close(writer)
        self._listen_to(reader, Worker(call, pid, bytearray()))

    def _listen_to(self, fd: int, worker: Worker) -> None:
        self.workers[fd] = worker
        self.poller.register(fd, select.POLLIN)

    def _start(self, call: Call) -> None:
        if found := standby.hand_over(self.host, call):
            self._listen_to(found[0], Worker(call, found[1], bytearray(), is_standby=True))
        else:
            self._fork(runs.start, call)

    def _make_standby(self, start: Call) -> Generator[Pause, None, None]:
        spec = start.args["spec"]
        if not spec["waiting"]["preload"]:
            # A shell command starts only one job, and a follower brings its own Python.
            if not self.has_started_job or "follows" in spec:
                return
            yield Pause(STANDBY_DELAY_SEC, None)  # Leaves the processor to the job's own start.
        args = {**start.args, "kind": standby.kind_of(spec)}
        self._fork(standby.wait_for_next_job, Call({"id": NO_REQUEST, "op": "standby", "args": args}, b""))

    def _after_start(self, call: Call, state: object) -> None:
        spec = call.args["spec"]
        has_started = state in ("alive", "over")
        if not has_started:
            self.ends.drop(spec["id"])
        elif report := self.ends.hand_to_worker(spec["id"]):
            self._fork(SLOW[report.op], report, report.args["pipe"])
            os.close(report.args["pipe"])
        self.watcher.watch(spec["id"])
        if has_started and "waiting" in spec and can_wait_for(spec):
            self._resume(Call({"id": NO_REQUEST, "op": "standby", "args": {}}, b""), self._make_standby(call))
            self.has_started_job = True

    def _on_run_change(self, run_id: str) -> None:
        self.ends.on_end(run_id)
        send(1, {"event": "changed", "run_id": run_id})

    def _has_files(self, call: Call) -> bool:
        """If some are missing, the broker is told to repeat the request with the sources as its body."""
        if self.installation.is_whole():
            return True
        if not call.body:
            send(1, {"id": call.id, "lacks_files": True})
            return False
        try:
            self.installation.repair(json.loads(call.body))
        except OSError as error:
            call.fail(error)
            return False
        return True

    def _on_request(self, call: Call) -> None:
        if call.op in NEED_FILES and not self._has_files(call):
            return
        if call.op == "start":
            self._start(call)
        elif call.op == "report_end":
            self.ends.add(call)
        elif call.op in QUICK:
            self._perform(QUICK[call.op], call)
        elif self.for_transfers:
            self.host.note_activity()
            self._perform(SLOW[call.op], call)
        else:
            self._fork(SLOW[call.op], call)

    def _steer(self, order: Json) -> None:
        """Gives a call that waits more credit, or cancels it. The broker has forgotten a call that it cancels."""
        sleeper = next((each for each in self.sleepers if each.call.id == order["steer"]), None)
        if sleeper is None:
            return
        self.sleepers.remove(sleeper)
        if sleeper.fd is not None:
            self.poller.unregister(sleeper.fd)
        if "credit" in order:
            sleeper.call.credit += order["credit"]
            self._resume(sleeper.call, sleeper.steps)
        else:
            sleeper.steps.close()

    def _on_frame(self, header: Json, body: bytes) -> None:
        if "steer" in header:
            self._steer(header)
        else:
            self._on_request(Call(header, body))

    def _on_worker_output(self, fd: int) -> None:
        worker = self.workers[fd]
        try:
            chunk = os.read(fd, 1 << 20)
        except ConnectionResetError:  # The waiting processes have taken another request, or have gone.
            chunk = b""
        worker.output.extend(chunk)
        if chunk:
            return
        self.poller.unregister(fd)
        os.close(fd)
        del self.workers[fd]
        if not worker.is_standby:
            self.unreaped.add(worker.pid)
        frame = take_frame(bytearray(worker.output))
        if worker.call.id == NO_REQUEST:
            return
        if frame:
            write_all(1, bytes(worker.output))
        elif worker.is_standby:
            # This is safe even if they had started the run, because an id starts at most once.
            self._fork(runs.start, worker.call)
            return
        else:
            worker.call.fail(Refusal("NODE_UNREACHABLE", "a helper process was killed", "Try again."))
        if worker.call.op == "start":
            self._after_start(worker.call, frame and frame[0].get("result", {}).get("state"))

    def _timeout_ms(self) -> float:
        wakes = [sleeper.wake - time.monotonic() for sleeper in self.sleepers]
        return 1000 * max(0, min([0.1 if self.watcher.polled else RECOVERY_INTERVAL_SEC, *wakes]))

    def _on_time(self, ready: list[int]) -> None:
        self.watcher.tick()
        self.ends.drop_overdue()
        self.unreaped = {pid for pid in self.unreaped if not os.waitpid(pid, os.WNOHANG)[0]}
        sleepers, self.sleepers = self.sleepers, []
        for sleeper in sleepers:
            if sleeper.wake > time.monotonic() and sleeper.fd not in ready:
                self.sleepers.append(sleeper)
                continue
            if sleeper.fd is not None:
                self.poller.unregister(sleeper.fd)
            self._resume(sleeper.call, sleeper.steps)

    def _recover(self) -> None:
        """Gets stuck work going again: workers that someone has suspended, and runs that have no supervisor."""
        for worker in self.workers.values():
            procs.thaw(procs.identity(worker.pid))
        if self.supervises:
            with suppress(Refusal, OSError):
                runs.recover_all(self.host)

    def _end_if_stuck(self) -> None:
        """A write to a broker that sleeps never returns. The alarm then ends this process, which frees its models."""
        stall_sec = max((sleeper.call.stall_sec for sleeper in self.sleepers), default=0)
        signal.alarm(stall_sec and stall_sec + 2 * RECOVERY_INTERVAL_SEC)

    def run(self) -> None:
        self.poller.register(0, select.POLLIN)
        requests = bytearray()
        next_recovery = 0.0
        while True:
            if time.monotonic() >= next_recovery:
                next_recovery = time.monotonic() + RECOVERY_INTERVAL_SEC
                self._recover()
            ready = [fd for fd, _ in self.poller.poll(self._timeout_ms())]
            self._end_if_stuck()
            # Requests come last, because one may close a descriptor that is in this list, and the next open it anew.
            for fd in sorted(ready, reverse=True):
                if fd in self.workers:
                    self._on_worker_output(fd)
                elif fd in self.watcher.by_fd:
                    self.watcher.on_exit(fd)
                elif fd != 0:
                    continue  # A sleeper's.
                elif chunk := os.read(0, 1 << 18):
                    requests.extend(chunk)
                    while frame := take_frame(requests):
                        self._on_frame(*frame)
                else:
                    return
            self._on_time(ready)


def serve(state: str, config: Json, installation: Installation) -> None:
    os.chdir("/")
    gc.freeze()  # Forked children then copy fewer pages.
    with suppress(BrokenPipeError, KeyboardInterrupt):
        Server(Host(state, config), installation).run()
