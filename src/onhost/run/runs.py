"""What a broker can ask about runs that this host supervises itself."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress

from .. import procs
from ..files import names_in, remove, touch
from ..host import Host
from ..wire import Call, Json, Pause, describe
from .reaper import STOP_SIGNAL
from .rundir import Run
from .startup import FirstSupervisor, HeadStart, become_supervisor, supervise
from .supervisor import recover

RETRY_SEC = 5


def state_of(run: Run) -> Json:
    if not run.exists():
        # Someone may have deleted the directory of a run that goes on.
        return {"id": run.id, "state": "unknown", "has_processes": bool(procs.members(run.id))}
    started, outcome = run.started(), run.outcome()
    if outcome and run.is_concluded():
        return run.report(started, outcome)
    if started and procs.is_alive(started["supervisor"]):
        procs.thaw(started["supervisor"])
    else:
        with suppress(OSError):  # As when the host is out of processes. The next look tries again.
            recover(run, started or {})
    return run.report(started, run.outcome())


def start_as(host: Host, call: Call, become: Callable[[Run, int], FirstSupervisor], head_start: HeadStart) -> None:
    """`become` makes this process, or a child of it, the run's supervisor. It is given the lock on the run's name."""
    run = Run(host, call.args["spec"]["id"])
    # Of two requests for one id, the second waits to see what became of the first.
    lock = procs.await_name(run.folder, run.exists)

    def announce() -> None:
        call.reply(run.report(run.started(), run.outcome()))

    if lock and not run.exists():
        try:
            supervise(host, become(run, lock.fileno()), call.args, head_start, announce)
        except Exception as error:
            if not run.exists():
                call.reply({"id": run.id, "state": "refused", "error": describe(error)})
    if not call.answered:
        announce()


def start(host: Host, call: Call) -> None:
    procs.detach()
    start_as(host, call, become_supervisor, HeadStart())


def inspect(host: Host, call: Call) -> list[Json]:
    return [state_of(Run(host, run_id)) for run_id in call.args["ids"]]


def report_or_forbid(host: Host, call: Call) -> Json:
    """Reports the run, or makes sure that it never starts."""
    run = Run(host, call.args["id"])
    run.forbid()
    return state_of(run)


def request_stop(run: Run, grace: float) -> None:
    earlier = run.number("stop")
    run.set_number("stop", grace if earlier is None else min(grace, earlier))


def _signal_stop(run: Run) -> None:
    """Stops a run without a write, and so with the default grace. Its supervisor holds the lock on its name."""
    for process in procs.claimants(run.folder):
        procs.send_signal(process.pid, process.start_time, STOP_SIGNAL)


def stop(host: Host, call: Call) -> None:
    run = Run(host, call.args["id"])
    if not run.exists() and (strays := procs.members(run.id)):
        _signal_stop(run)
        for process in strays:
            procs.send_signal(process.pid, process.start_time, signal.SIGTERM)
        return
    if run.forbid() or state_of(run)["state"] != "alive":
        return
    try:
        request_stop(run, call.args["grace_sec"])
    except OSError:
        _signal_stop(run)
    started = run.started() or {}
    supervisor = started["supervisor"]
    # A supervisor of the first release has no reaper. It knows neither the fallback nor the signal, but ends on TERM.
    needs_term = "reaper" not in started and not os.path.islink(run.path("stop"))
    if procs.is_alive(supervisor):
        procs.send_signal(supervisor["pid"], supervisor["start_time"], signal.SIGTERM if needs_term else signal.SIGUSR1)


def read(host: Host, call: Call) -> None:
    try:
        with open(Run(host, call.args["id"]).readable_file(call.args["file"]), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            call.reply({"size": size}, os.pread(file.fileno(), call.args["length"], call.args["offset"]))
    except FileNotFoundError:
        call.reply({"size": 0})


def mark_home(host: Host, call: Call) -> Iterator[Pause]:
    """Answers at once, and keeps trying for as long as the disk refuses and the helper lives."""
    run = Run(host, call.args["id"])
    while run.exists():
        with suppress(OSError):
            touch(run.path("home"))
            return
        call.reply(None)
        yield Pause(RETRY_SEC, None)


def recover_all(host: Host) -> None:
    """Any helper looks after the runs of dead supervisors, whichever broker started them."""
    for run_id in names_in(host.path("active")):
        run = Run(host, run_id)
        with suppress(OSError):
            if run.exists() and state_of(run)["state"] == "over" and run.is_concluded():
                remove(run.active_marker)
