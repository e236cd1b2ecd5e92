"""Removes from this host's own folder what is both safe at home and seven days old."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from .files import discard, is_special, names_in, read_json, remove, touch, walk
from .folder.spares import prune_spares
from .host import PACKAGE, Host
from .run.rundir import Run
from .sync.workspace import Workspace, active_runs
from .wire import Call, Json

KEEP_SEC = 7 * 86400
# A cache that is in use every week would otherwise keep every version of every package.
PACKAGE_CACHE_LIFE_SEC = 30 * 86400


def changed_at(path: str) -> float:
    """0 if nothing is there. A blob is marked as in use by its ctime."""
    try:
        info = os.lstat(path)
    except OSError:
        return 0
    return info.st_ctime if os.path.basename(os.path.dirname(path)) == "blobs" else info.st_mtime


def _is_old(path: str, keep_sec: float = KEEP_SEC) -> bool:
    """False if nothing is there."""
    return 0 < changed_at(path) < time.time() - keep_sec


def outcome_of(run: Run) -> Json | None:
    return run.outcome() or read_json(run.path("verdict.json"))


def needed_by(host: Host, spec: Json) -> set[str]:
    """The real paths of the snapshot, the environments and the helper version that a run uses."""
    paths = [spec.get("cwd"), spec.get("helper"), *map(os.path.dirname, spec.get("environments") or [])]
    if "folder" in spec:
        paths.append(host.path("layouts", spec["folder"]["layout"]))
    return {os.path.realpath(path) for path in paths if path}


def is_building(host: Host) -> bool:
    builds = (Run(host, name) for name in names_in(host.path("runs")) if name.startswith("environment-"))
    return any(outcome_of(run) is None for run in builds)


def named_blobs(host: Host, layouts: Iterable[str]) -> set[str]:
    plans = (read_json(host.path("layouts", key, "items.json")) or {} for key in layouts)
    return {item[1] for plan in plans for item in plan.values() if item[0] == "blob"}


def _prune_runs(host: Host) -> set[str]:
    """Returns the snapshots, working folders, environments and helper versions that unfinished runs still need."""
    in_use = {os.path.dirname(PACKAGE)}
    for name in names_in(host.path("runs")):
        run = Run(host, name)
        spec = run.spec()
        last_signs = ["home"] if spec.get("kind") == "job" else ["outcome.json", "verdict.json"]
        if name.startswith("."):
            if _is_old(run.folder):
                remove(run.folder)
        elif outcome_of(run) is None:
            in_use |= needed_by(host, spec)
        elif any(_is_old(run.path(sign)) for sign in last_signs):
            discard(run.folder)
        if "folder" in spec and run.exists() and not os.path.exists(run.path("home")):
            in_use.add(host.path("work", spec["folder"]["job"]))
            in_use.add(host.path("layouts", spec["folder"]["layout"]))
    for name in names_in(host.path("active")):
        run = Run(host, name)
        if not run.exists() and _is_old(run.active_marker):
            remove(run.active_marker)
    return in_use


def _prune_blobs(host: Host) -> None:
    """A blob is in use while a tree links to it or a layout names it."""
    for name in set(names_in(host.path("blobs"))) - named_blobs(host, names_in(host.path("layouts"))):
        with suppress(OSError):
            if os.stat(host.path("blobs", name)).st_nlink == 1 and _is_old(host.path("blobs", name)):
                os.unlink(host.path("blobs", name))


def _prune_workspace(host: Host, key: str) -> None:
    workspace = Workspace(host, key)
    for name in names_in(workspace.partials):
        if _is_old(os.path.join(workspace.partials, name)):
            remove(os.path.join(workspace.partials, name))
    # A job that has been running for long may still read files that were synced before it began.
    active = active_runs(host, key)
    began = [(Run(host, spec["id"]).started() or {}).get("started_at", time.time()) for spec in active]
    cutoff = min([time.time(), *began]) - KEEP_SEC
    # Listed first, because removing a file renews its folder's time.
    contentless = [
        path
        for path, info in walk(workspace.files)
        if (stat.S_ISDIR(info.st_mode) or is_special(info)) and info.st_mtime < cutoff
    ]
    for relative, entry in workspace.record.entries().items():
        if entry["at"] < cutoff and workspace.stamp(relative) == entry["stamp"]:
            workspace.open_way(relative)
            remove(workspace.path(relative))
    in_use = {folder for spec in active for folder in (spec["output_dir"], *spec["write_roots"], *spec["cache_roots"])}
    for path in map(workspace.path, reversed(contentless)):
        if path not in in_use:
            with suppress(OSError):  # A folder that is not empty stays.
                (os.rmdir if os.path.isdir(path) else os.unlink)(path)
    # The entry of a file that a job has just deleted is how its fetch learns of that.
    workspace.record.rewrite(lambda entry: entry["at"] >= cutoff or workspace.stamp(entry["path"]) is not None)


def _prune_environments(host: Host, in_use: set[str]) -> None:
    """The package cache goes with them, since it holds their files too. The other environments keep their own links."""
    folders = [host.path("environments", key) for key in names_in(host.path("environments"))]
    signs = {path: f"{path}/used" if os.path.exists(f"{path}/used") else path for path in folders}
    unused = [path for path in folders if os.path.realpath(path) not in in_use and _is_old(signs[path])]
    for path in unused:
        discard(path)
    made = host.path("package_cache", "made")
    is_stale = _is_old(host.path("package_cache", "used")) or _is_old(made, PACKAGE_CACHE_LIFE_SEC)
    if (unused or not folders) and is_stale and not is_building(host):
        discard(host.path("package_cache"))
    elif not os.path.exists(made):
        with suppress(OSError):
            touch(made)


def _prune_drafts(host: Host) -> None:
    """What a killed helper left half written, or half removed."""
    workspaces = [host.path("workspaces", key) for key in names_in(host.path("workspaces"))]
    for folder in (host.state, host.path("installers"), *workspaces):
        for name in names_in(folder):
            if name.startswith(".") and _is_old(os.path.join(folder, name)):
                remove(os.path.join(folder, name))


def prune(host: Host, _call: Call) -> None:
    stamp = host.path("pruned")
    if time.time() - changed_at(stamp) < 86400:
        return
    with suppress(OSError):  # A full disk needs pruning most.
        touch(stamp)
    in_use = set(map(os.path.realpath, _prune_runs(host)))
    pools = {Run(host, name).spec().get("batch", {}).get("pool") for name in names_in(host.path("active"))}
    for folder in ("trees", "layouts", "work", "kept", "helper", "scans", "answers", "preloads"):
        for name in names_in(host.path(folder)):
            path = host.path(folder, name)
            if os.path.realpath(path) not in in_use and _is_old(path):
                discard(path)
    for key in names_in(host.path("pools")):
        if all(_is_old(host.path("pools", key, part)) for part in ("waiting", "jobs", "busy")) and key not in pools:
            discard(host.path("pools", key))
    prune_spares(host)
    _prune_environments(host, in_use)
    _prune_blobs(host)
    _prune_drafts(host)
    faults = []
    for key in names_in(host.path("workspaces")):
        try:
            _prune_workspace(host, key)
        except OSError as error:
            faults.append(error)
    if faults:
        raise faults[0]
