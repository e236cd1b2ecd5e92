"""A reaper, a supervisor and a Python that are started ahead of a project's next job, and wait for it.

They hold no GPU and belong to no run. A project has at most one such set on a host, and any helper of the same login
may hand it a start request. Whatever goes wrong before its answer, the helper starts the job in the usual way.
"""

from __future__ import annotations

import functools
import hashlib
import os
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from .. import procs
from ..files import encode, read_text, write_atomic
from ..host import PACKAGE, Host
from ..wire import Call, Json, send, take_frame
from .interpreter import USES_GPU, Interpreter, can_wait_for, is_script
from .launch import Launch
from .reaper import become_subreaper, fork_partner, take_reapers_title
from .rundir import Run
from .runs import start_as
from .startup import FirstSupervisor, HeadStart
from .supervisor import new_post, serve, serve_as_reaper

TITLE = b"gpubroker-waiting"
# USR1 tells of the reaper's death.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
CREDENTIALS = struct.Struct("3i")
# An import that has used the GPU is not tried again for this long.
GPU_USE_REMEMBERED_SEC = 86400
IS_SCRIPT = "its Python is a script that starts another, as pyenv's is. Set python in the policy to the real one"
INHERITED = ("Umask:", "Gid:", "Groups:", "Cpus_allowed:", "Mems_allowed:", "NoNewPrivs:", "Seccomp:")


def _name(host: Host, spec: Json) -> str:
    return f"waiting {host.state} {spec['folder']['base']}"


@functools.cache
def _inheritance() -> list[object]:
    """What a job inherits from the helper that starts it, apart from variables."""
    status = [line for line in read_text("/proc/self/status").splitlines() if line.startswith(INHERITED)]
    limits_and_mounts = [
        read_text("/proc/self/limits"),
        read_text("/proc/self/cgroup"),
        os.readlink("/proc/self/ns/mnt"),
    ]
    return [PACKAGE, sys.executable, os.nice(0), status, limits_and_mounts]


def kind_of(spec: Json) -> str:
    """In the helper's own process. Jobs of one kind can use the same waiting processes."""
    wishes = [spec["python"], spec.get("waiting", {}).get("preload"), spec["gpu_count"] > 0, spec["guard"]]
    return hashlib.sha256(encode([_inheritance(), wishes])).hexdigest()


def _peer(connection: socket.socket) -> int | None:
    """The pid at the other end. None for another user, since anybody can bind or reach such a name."""
    pid, uid, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return pid if uid == os.getuid() else None


def hand_over(host: Host, call: Call) -> tuple[int, int] | None:
    """Passes a start request on. Returns the descriptor on which its answer will come, and the pid that writes it."""
    spec = call.args["spec"]
    if not can_wait_for(spec):
        return None
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
        connection.settimeout(0.1)
        connection.connect(procs.address_of(_name(host, spec)))
        pid = _peer(connection)
        if pid is not None:
            request = {"id": call.id, "op": call.op, "args": call.args, "kind": kind_of(spec), "env": dict(os.environ)}
            send(connection.fileno(), request)
            return connection.detach(), pid
    return None


def _exit_tidily(_number: int, _frame: object) -> None:
    """The exception removes the interpreter's temporary folder, and a second signal must not cut that short."""
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: None)
    sys.exit()


def _fork_supervisor(host: Host) -> Callable[[Run, int], FirstSupervisor]:
    """The caller stays behind as the reaper. The child gets the function that tells both of them their run."""
    become_subreaper()
    reaper = procs.identity(os.getpid())
    reapers_end, supervisors_end = socket.socketpair()
    pid = fork_partner()
    if pid:
        try:
            procs.keep_only(reapers_end.fileno())
            run_id, locks, _, _ = socket.recv_fds(reapers_end, 4096, 1)
            if run_id:
                post = new_post(Run(host, run_id.decode()), locks)
                take_reapers_title(post.run)
                serve(post, serve_as_reaper(post, procs.identity(pid)))
        finally:
            os._exit(0)
    reapers_end.close()
    is_subreaper = become_subreaper()
    handlers = {number: signal.signal(number, _exit_tidily) for number in ENDING_SIGNALS}

    def become(run: Run, lock: int) -> FirstSupervisor:
        post = new_post(run, [lock])
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with supervisors_end:
            socket.send_fds(supervisors_end, [run.id.encode()], [lock])
        procs.set_title(None)
        return FirstSupervisor(post, reaper, is_subreaper)

    return become


def _start_interpreter(host: Host, spec: Json, secrets: dict[str, str]) -> HeadStart:
    """Starts it like the job of `spec`. It sees that job's GPUs, so that an import which uses one can be noticed."""
    run, modules = Run(host, spec["id"]), spec["waiting"]["preload"]
    if is_script(spec["python"]):
        return HeadStart(None, IS_SCRIPT if modules else None)
    marker = host.path("preloads", hashlib.sha256(encode([spec["python"], modules])).hexdigest())
    with suppress(OSError):
        if time.time() - os.stat(marker).st_mtime < GPU_USE_REMEMBERED_SEC:
            return HeadStart(None, USES_GPU)
    launch = Launch(host, run, {**spec, "output_dir": None, "files": {}}, makes_folder=False)
    held = [gpu["uuid"] for gpu in (run.started() or {}).get("gpus", [])]
    visible = [gpu["visible_as"] for gpu in spec["gpu_candidates"] if gpu["uuid"] in held]
    interpreter = Interpreter(launch, launch.command(visible or None, secrets), modules)
    try:
        fault = interpreter.await_ready(spec["waiting"]["idle_sec"])
    except SystemExit:
        interpreter.discard()
        raise
    if fault == USES_GPU:
        with suppress(OSError):
            os.makedirs(host.path("preloads"), exist_ok=True)
            write_atomic(marker, b"")
    return HeadStart(interpreter, fault if modules else None)


def _await_request(listener: socket.socket, seconds: float, enders: list[int]) -> tuple[Json, int] | None:
    """The request and the descriptor for its answer. None if the time is up first, or one of `enders` is readable."""
    with listener:
        listener.listen()
        if select.select([listener.fileno(), *enders], [], [], seconds)[0] != [listener.fileno()]:
            return None
        connection, _ = listener.accept()
    received = bytearray()
    while _peer(connection) is not None and (chunk := connection.recv(1 << 18)):
        received.extend(chunk)
        if frame := take_frame(received):
            return frame[0], connection.detach()
    return None


def wait_for_next_job(host: Host, call: Call) -> None:
    """For a worker. The call has the arguments of the job that has just started, and its `kind`."""
    spec, helper = call.args["spec"], procs.identity(os.getppid())
    listener = procs.claim_name(_name(host, spec))
    call.reply(None)
    if listener is None:
        return
    procs.detach()
    procs.set_title(TITLE)
    become = _fork_supervisor(host)
    head_start = _start_interpreter(host, spec, call.args["secrets"])
    interpreter = head_start.interpreter
    try:
        enders = [interpreter.channel.fileno()] if interpreter and interpreter.is_open else []
        # Without a preload it saves too little to stay for a later broker.
        if not spec["waiting"]["preload"]:
            helpers_end = procs.open_pidfd(helper["pid"], helper["start_time"])
            if helpers_end is None:
                return
            enders.append(helpers_end)
        found = _await_request(listener, spec["waiting"]["idle_sec"], enders)
        if found and found[0]["kind"] == call.args["kind"]:
            request, start = found[0], Call(found[0], b"")
            start.fd = found[1]
            os.environ.clear()
            os.environ.update(request["env"])
            start_as(host, start, become, head_start)
        elif found:
            os.close(found[1])  # The helper then starts the job itself, without waiting for the interpreter's exit.
    finally:
        if interpreter:
            interpreter.discard()
