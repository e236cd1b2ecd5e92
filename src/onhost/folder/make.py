"""Makes a job's working folder. A spare one needs only what differs."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from ..files import clone_file, discard, encode, read_json, read_text, remove, write_atomic
from ..host import Host
from ..reserve import set_aside
from ..run.rundir import Run
from ..wire import Call, Json
from .carry import published_earlier
from .extras import Extras, is_mlflow_record, plan_extras
from .layouts import FOLDER, Item, add_item, read_layout, snapshot_gone
from .spares import add_spare, start_empty, take_spare
from .working_folder import WorkingFolder, laid_stamp

MAX_NEIGHBOURS = 200
MAX_NAMED = 3


def _follow_mlflow_store(path: str, folder: WorkingFolder) -> None:
    """MLflow writes its store's absolute path into each experiment and run, and would put new artifacts there."""
    text = read_text(path)
    name = re.escape(folder.path[len(folder.holder) :])
    places = rf"/(?!/)\S*/work/job-[^/]+{name}(?=/)|{re.escape(folder.settings['base'])}(?=/)"
    moved = re.sub(places, lambda _: folder.path, text)
    if moved != text:
        write_atomic(path, moved.encode(), 0o644)


def _lay(host: Host, folder: WorkingFolder, relative: str, item: Item, written_at: float) -> None:
    path = os.path.join(folder.path, relative)
    if item == FOLDER:
        os.mkdir(path)
    elif item[0] == "link":
        os.symlink(item[1], path)
    elif item[0] == "blob":
        clone_file(host.path("blobs", item[1]), path, 0o755 if item[2] else 0o644)
        changed_at = written_at if item[3] is None else min(item[3] / 1000, written_at)
        os.utime(path, (changed_at, changed_at))
    else:
        clone_file(item[1], path)
        if is_mlflow_record(relative):
            _follow_mlflow_store(path, folder)


def _fulfil(host: Host, folder: WorkingFolder, extras: Extras) -> None:
    plan = read_layout(host, folder.settings["layout"], "items")
    for path in extras.job_files.deleted:
        plan.pop(path, None)
    for path in sorted(extras.plan):
        add_item(plan, path, extras.plan[path])
    record = read_json(folder.file("record.json")) or {}
    for path in [path for path, (item, _) in record.items() if plan.get(path) != item or is_mlflow_record(path)]:
        remove(os.path.join(folder.path, path))
        del record[path]
    # An earlier time than the present one shows a job's write even where file times are coarse.
    written_at = time.time() - 2
    for path in sorted(plan.keys() - record.keys()):
        try:
            _lay(host, folder, path, plan[path], written_at)
        except FileNotFoundError:
            if plan[path][0] == "copy":
                continue  # It was deleted since the plan was made.
            discard(host.path("layouts", folder.settings["layout"]))
            raise snapshot_gone() from None
        record[path] = [plan[path], laid_stamp(os.lstat(os.path.join(folder.path, path)))]
    write_atomic(folder.file("record.json"), encode(record))


def _link_neighbours(folder: WorkingFolder, parent: str | None, only: list[str] | None) -> None:
    """Lets `../data` lead where it does from the project. With `only`, just those names do."""
    here, own_name = os.path.split(folder.path)
    wanted: set[str] = set()
    with suppress(OSError):
        wanted = {name for name in os.listdir(parent) if not name.startswith(".")} if parent else set()
    wanted = wanted if only is None else wanted.intersection(only)
    wanted = wanted if len(wanted) <= MAX_NEIGHBOURS else set()
    present = set(os.listdir(here))
    for name in present - wanted - {own_name}:
        remove(os.path.join(here, name))
    for name in wanted - present:
        os.symlink(os.path.join(str(parent), name), os.path.join(here, name))


class Made(NamedTuple):
    is_new: bool = False
    # Own files of the earlier attempt that this host does not have.
    missing_files: int = 0
    # Some of the inputs' files that the job does not get.
    withheld: tuple[str, ...] = ()


def _make(host: Host, folder: WorkingFolder) -> Made:
    earlier = folder.settings["earlier"]
    head = read_layout(host, folder.settings["layout"], "head")
    extras = plan_extras(host, folder.settings, head)
    spare_key = take_spare(host, folder, extras.key)
    if spare_key is None:
        start_empty(folder)
    if spare_key != extras.key:
        _fulfil(host, folder, extras)
    _link_neighbours(folder, head["neighbours"], head.get("only_neighbours"))
    files = extras.job_files
    owner = {
        "run": folder.settings["owner"],
        "key": extras.key,
        "carries": list(files.earlier.plan),
        "replaces": files.replaces,
        "deleted": earlier["deleted"] if earlier else {},
        "data": head["data"],
        "published": published_earlier(earlier) if earlier else {},
    }
    write_atomic(folder.file("owner.json"), encode(owner))
    return Made(spare_key is None, len(files.earlier.missing), tuple(files.withheld[:MAX_NAMED]))


def make_folder(host: Host, spec: Json) -> Made:
    folder = WorkingFolder(host, spec)
    if folder.owner():
        return Made()
    os.makedirs(host.path("work"), exist_ok=True)
    with suppress(FileNotFoundError):  # What an earlier attempt left here is kept until it is pruned.
        os.rename(folder.holder, f"{folder.holder}.{os.urandom(6).hex()}")
    set_aside(host)
    try:
        return _make(host, folder)
    except BaseException:
        discard(folder.holder)
        raise


def make_spare(host: Host, call: Call) -> None:
    """Makes a folder like a run's ahead of time, without other jobs' files, which may be large."""
    os.nice(19)
    spec, name = Run(host, call.args["id"]).spec(), f".spare-{os.urandom(6).hex()}"
    settings = {**spec["folder"], "job": name, "inputs": [], "earlier": None}
    cwd = host.path("work", name) + spec["cwd"][len(WorkingFolder(host, spec).holder) :]
    folder = WorkingFolder(host, {**spec, "folder": settings, "cwd": cwd})
    try:
        extras = plan_extras(host, settings, read_layout(host, settings["layout"], "head"))
        start_empty(folder)
        _fulfil(host, folder, extras)
        add_spare(host, folder, folder.holder, extras.key)
    finally:
        remove(folder.holder)
