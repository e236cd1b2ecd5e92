"""Tells a broker that waits for a job all that it would ask once the job has ended, so that it need not ask."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from typing import NamedTuple

from ..files import encode, nearest_in, parents_of, stamp_of
from ..folder.collect import collect
from ..folder.metric_files import find_metric_files
from ..host import Host
from ..sync.outgoing import list_changes
from ..sync.watch import MAX_PATHS, touched_since_last_call
from ..sync.workspace import Workspace
from ..wire import Call, Json
from .rundir import Run

# More would hold up the other answers on the channel.
MAX_BYTES = 256 * 1024
# A pipe takes this much without a reader.
PIPE_BYTES = 4096


class Awaited(NamedTuple):
    call: Call
    give_up: float
    # The paths of the workspace that were touched since the request came. None stands for all of them.
    touched: set[str | None]


class AwaitedEnds:
    """The `report_end` requests of one helper. Each comes just ahead of its run's start."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.by_run: dict[str, Awaited] = {}
        # By run id: the pipe on which the request's worker hears that the run has ended.
        self.pipes: dict[str, int] = {}

    def _catch_up(self, fetch: Json | None) -> None:
        """Tells each request for that workspace what has been touched there."""
        if fetch is None:
            return
        touched = touched_since_last_call(self.host, fetch["workspace"], "ends", fetch["roots"])
        for awaited in self.by_run.values():
            if (awaited.call.args["fetch"] or {}).get("workspace") == fetch["workspace"]:
                is_too_many = len(awaited.touched) > MAX_PATHS
                awaited.touched.update([None] if touched is None or is_too_many else touched)

    def add(self, call: Call) -> None:
        self._catch_up(call.args["fetch"])
        self.by_run[call.args["id"]] = Awaited(call, time.monotonic() + call.args["wait_sec"], set())

    def hand_to_worker(self, run_id: str) -> Call | None:
        """The request for a run that has started. Its `pipe` must be kept open in its worker, and closed here."""
        if run_id not in self.by_run:
            return None
        call = self.by_run[run_id].call
        call.args["pipe"], self.pipes[run_id] = os.pipe()
        return call

    def on_end(self, run_id: str) -> None:
        """Tells the worker which paths the job may have changed."""
        if run_id not in self.pipes:
            return
        call, _, touched = self.by_run[run_id]
        self._catch_up(call.args["fetch"])
        news = encode(list(touched))
        with suppress(OSError):  # The worker was killed.
            os.write(self.pipes[run_id], b"null" if None in touched or len(news) > PIPE_BYTES else news)
        self.drop(run_id)

    def drop(self, run_id: str) -> None:
        awaited = self.by_run.pop(run_id, None)
        if run_id in self.pipes:
            os.close(self.pipes.pop(run_id))
        elif awaited:
            awaited.call.reply(None)

    def drop_overdue(self) -> None:
        for run_id in [run_id for run_id, awaited in self.by_run.items() if awaited.give_up < time.monotonic()]:
            self.drop(run_id)


class Parcel:
    """The small files that travel with a report, one after another."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.sizes: list[tuple[str, int]] = []

    def add(self, name: str, path: str, stamp: str | None = None) -> None:
        """Leaves out a file that is too large, or that no longer has the stamp."""
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if len(self.body) + os.fstat(file.fileno()).st_size > MAX_BYTES:
                return
            data = file.read(MAX_BYTES)
            if stamp in (None, stamp_of(os.fstat(file.fileno()))):
                self.body += data
                self.sizes.append((name, len(data)))


def _changes(host: Host, call: Call, touched: list[str] | None, parcel: Parcel) -> Json:
    fetch = call.args["fetch"]
    paths = fetch["roots"] if touched is None else _outermost([*touched, fetch["output_dir"]], fetch["roots"])
    changes = list_changes(host, call.inner({**fetch, "run": call.args["id"], "paths": paths, "again_since": None}))
    workspace = Workspace(host, fetch["workspace"])
    for file in changes["files"] if sum(file["size"] for file in changes["files"]) <= MAX_BYTES else []:
        if file["link"] is None:
            parcel.add(f"workspace/{file['path']}", workspace.path(file["path"]), file["stamp"])
    return changes


def _outermost(paths: list[str], roots: list[str]) -> list[str]:
    """Those of the paths that lie in a root, and the roots that lie below one, without any that another covers."""
    wanted = {path for path in paths if nearest_in(roots, path)}
    wanted.update(root for root in roots if nearest_in(paths, root))
    return [path for path in wanted if wanted.isdisjoint(parents_of(path))]


def report_end(host: Host, call: Call) -> None:
    """For a worker that `AwaitedEnds.hand_to_worker` has made ready."""
    news = os.read(call.args["pipe"], PIPE_BYTES)
    if not news:
        return
    run, parcel = Run(host, call.args["id"]), Parcel()
    started, outcome = run.started(), run.outcome()
    if not started or not outcome or not run.is_concluded():
        return
    found = find_metric_files(host, call.inner({"id": run.id, "is_over": True, "is_last_use": True}))
    report: Json = {"state": run.report(started, outcome), "metric_files": found}
    for name in ("metrics", "log"):
        parcel.add(name, run.readable_file(name))
    # The broker reads metric files where the job has left them, so they must stay there for now.
    if outcome["reason"] == "exit" and not found["files"]:
        report["collected"] = collect(host, call.inner({"id": run.id, "moment": "end", "again": False}))
        if call.args["fetch"]:
            report["changes"] = _changes(host, call, json.loads(news), parcel)
    call.reply({**report, "sizes": parcel.sizes}, bytes(parcel.body))
