"""Starts a run: its reaper, its first supervisor, its leases and its directory."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from .. import procs
from ..folder.spares import give_up_unused
from ..folder.working_folder import WorkingFolder
from ..host import Host, user_name
from ..rental import refuse_if_closing
from ..wire import Json, describe
from . import lease
from .conclusion import conclude, try_to_conclude
from .cores import core_places
from .follower import await_success, interpreter_for_follower
from .interpreter import Interpreter
from .launch import Launch, with_helper
from .reaper import (
    become_subreaper,
    fork_supervisor,
)
from .rundir import FORMAT, Run, ending
from .share import acquire_share
from .supervisor import Post, Supervisor, new_post, serve, serve_as_reaper


class FirstSupervisor(NamedTuple):
    post: Post
    reaper: Json
    is_subreaper: bool


def become_supervisor(run: Run, *locks: int) -> FirstSupervisor:
    """Makes the calling process the run's reaper, and returns in its child."""
    post = new_post(run, list(locks))
    become_subreaper()
    reaper = procs.identity(os.getpid())
    pid = fork_supervisor(run)
    if pid == 0:
        return FirstSupervisor(post, reaper, become_subreaper())
    try:
        serve(post, serve_as_reaper(post, procs.identity(pid)))
    finally:
        os._exit(1)


def start_record(launch: Launch, gpus: list[Json], first: FirstSupervisor) -> Json:
    now, limit = time.time(), launch.spec["time_limit_sec"]
    return {
        "supervisor": procs.identity(os.getpid()),
        "reaper": first.reaper,
        "subreaper": first.is_subreaper,
        "notes_main": True,
        "gpus": [{key: gpu.get(key) for key in ("uuid", "index", "name", "vram_gb")} for gpu in gpus],
        "confinement": launch.confinement,
        "started_at": now,
        "deadline": None if limit is None else now + limit,
        "tmp": launch.tmp,
        "missing_files": launch.made.missing_files,
        "withheld_files": launch.made.withheld,
        "is_new_folder": launch.made.is_new,
        "earlier_metric_files": launch.earlier_metric_files,
    }


def run_to_end(
    first: FirstSupervisor,
    started: Json,
    leases: list[lease.Held],
    spawn: Callable[[], int],
    announce: Callable[[], None],
) -> None:
    post = first.post
    try:
        main = spawn()
    except OSError as error:
        outcome = ending("launch_error", error=describe(error))
        try_to_conclude(post.run, started, leases, outcome)
        announce()
        conclude(post.run, started, leases, outcome)
        return
    announce()
    post.main.follow(procs.identity(main))
    serve(post, Supervisor(post, {"format": FORMAT, **started}, leases, is_first=True))


class Taken(NamedTuple):
    gpus: list[Json]
    leases: list[lease.Held]
    # What a later supervisor needs to take the leases over.
    record: Json
    inherited_fds: list[int]


def _take_place(host: Host, run: Run, spec: Json) -> Taken:
    """Whole GPUs, a share of one, or a core."""
    holder = {"run_id": run.id, "user": user_name(os.getuid()), "folder": run.folder, **spec["label"]}
    if spec.get("share_vram_gb"):
        gpu = spec["gpu_candidates"][0]
        share = acquire_share(gpu, spec["share_vram_gb"], holder)
        return Taken([gpu], [share], {"leases": [share.slot.uuid], "shared_gpu": gpu["uuid"]}, [share.fd])
    takes_core = spec["kind"] == "job" and spec["gpu_count"] == 0
    if takes_core:
        taken = lease.acquire(core_places(host), 1, holder)
    else:
        taken = lease.acquire(spec["gpu_candidates"], spec["gpu_count"], holder)
    places = [place for place, _ in taken]
    record = {"leases": [place["uuid"] for place in places]}
    return Taken([] if takes_core else places, [held for _, held in taken], record, [])


class HeadStart(NamedTuple):
    """What a supervisor has made ready before it knew its run."""

    interpreter: Interpreter | None = None
    # Why the interpreter could not import what the policy preloads.
    preload_fault: str | None = None


def supervise(
    host: Host, first: FirstSupervisor, request: Json, head_start: HeadStart, announce: Callable[[], None]
) -> None:
    """Raises only if the run does not exist and has left nothing behind."""
    run, spec, secrets, interpreter = first.post.run, request["spec"], request["secrets"], head_start.interpreter
    taken = None if "follows" in spec else _take_place(host, run, spec)
    created = False
    try:
        refuse_if_closing(host)
        launch = Launch(host, run, spec, tmp=interpreter.tmp if interpreter else None)
        if taken is None:
            interpreter = interpreter or interpreter_for_follower(launch, secrets)
            await_success(host, spec)
            refuse_if_closing(host)
            taken = _take_place(host, run, spec)
        started = {**start_record(launch, taken.gpus, first), **taken.record, "preload_fault": head_start.preload_fault}
        created = run.create({"spec.json": with_helper(spec), "started.json": started}, spec["files"])
    finally:
        if not created:
            for held in taken.leases if taken else []:
                held.release()
            if interpreter:
                interpreter.discard()
            if "folder" in spec:
                give_up_unused(host, WorkingFolder(host, spec), keeps_spare="follows" in spec)
    if created:
        visible, fds = [gpu["visible_as"] for gpu in taken.gpus] or None, taken.inherited_fds
        run_to_end(first, started, taken.leases, lambda: launch.spawn(visible, secrets, fds, interpreter), announce)
