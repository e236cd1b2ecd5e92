"""Finds the files in which a job's libraries record metrics. The broker reads them."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress

from ..files import encode, read_json, stamp_of, walk, write_atomic
from ..host import Host
from ..run.rundir import Run
from ..wire import Call, Json
from .layouts import Item
from .spares import give_back
from .working_folder import WorkingFolder

MAX_FILES = 200
COMPARED_BYTES = 4096
# A large folder is searched for at most this share of the time.
SEARCH_SHARE = 0.05


def _records_metrics(path: str, info: os.stat_result) -> bool:
    name = os.path.basename(path)
    return stat.S_ISREG(info.st_mode) and (name == "metrics.csv" or ".tfevents." in name)


def metric_files_in(output_dir: str) -> dict[str, str]:
    """With their stamps."""
    return {path: stamp_of(info) for path, info in walk(output_dir) if _records_metrics(path, info)}


def _written_to_output_dir(run: Run, spec: Json, own: set[str]) -> list[str]:
    """Leaves out those from earlier attempts, and the copies of own files."""
    before = (run.started() or {}).get("earlier_metric_files", {})
    found = metric_files_in(spec["output_dir"])
    return [path for path, stamp in found.items() if before.get(path) != stamp and path not in own]


def _inherited_bytes(host: Host, folder: WorkingFolder, path: str, item: Item) -> int:
    """How much of a file was there before the job appended to it. That part is not the job's."""
    source = host.path("blobs", item[1]) if item[0] == "blob" else os.path.join(folder.settings["base"], path)
    source = item[1] if item[0] == "copy" else source
    with suppress(OSError), open(source, "rb") as before, open(os.path.join(folder.path, path), "rb") as now:
        size = os.fstat(before.fileno()).st_size
        if os.fstat(now.fileno()).st_size > size:
            start = max(0, size - COMPARED_BYTES)
            if os.pread(before.fileno(), size - start, start) == os.pread(now.fileno(), size - start, start):
                return size
    return 0


def _describe(run: Run, names: list[str], inherited: dict[str, int]) -> list[Json]:
    files = []
    for name in names[:MAX_FILES]:
        with suppress(OSError):
            info = os.stat(run.readable_file(name))
            if not os.access(run.readable_file(name), os.R_OK):
                continue
            file = {"name": name, "size": info.st_size, "stamp": stamp_of(info), "written_at": info.st_mtime}
            files.append({**file, "inherited": inherited.get(name, 0)})
    return files


def find_metric_files(host: Host, call: Call) -> Json:
    """Also tells whether the job has own files. At the end of a job that has none, its folder is given back."""
    run = Run(host, call.args["id"])
    spec = run.spec()
    folder = WorkingFolder(host, spec) if "folder" in spec else None
    owner = folder.owner() if folder else None
    last = read_json(run.path("metric_files.json"))
    os.nice(10)  # The next job's start goes first.
    began, differences = time.time(), None
    if folder and owner and (call.args["is_over"] or not last or began >= last["search_at"]):
        with suppress(FileNotFoundError):  # Another broker's call has just given the folder back.
            differences = call.findings["differences"] = folder.differences(is_over=call.args["is_over"])
    if folder is None or owner is None or differences is None:
        last = read_json(run.path("metric_files.json")) or {"names": [], "is_empty": False}
        return {"files": _describe(run, last["names"], last.get("inherited", {})), "is_empty": last["is_empty"]}
    own = folder.own_changes(differences)
    names = [f"work/{path}" for path, info in sorted(own.items()) if _records_metrics(path, info)]
    names += [f"output/{path}" for path in sorted(_written_to_output_dir(run, spec, set(own)))]
    inherited = {
        f"work/{path}": _inherited_bytes(host, folder, path, differences.record.get(path, [["new"]])[0])
        for path in own
        if path.endswith(".csv") and _records_metrics(path, own[path]) and path not in owner["carries"]
    }
    is_unchanged = not (differences.changed or differences.missing or differences.skipped)
    had_files = owner["carries"] or owner["deleted"] or os.path.exists(folder.file("published.jsonl"))
    is_empty = call.args["is_last_use"] and is_unchanged and not had_files
    # A warning of what the job has read comes with the collection of its files.
    is_empty = is_empty and not os.path.exists(run.path("report/checkpoints_read"))
    result = {"files": _describe(run, names, inherited), "is_empty": is_empty}
    search_at = began + (time.time() - began) / SEARCH_SHARE
    found = {"names": names, "inherited": inherited, "is_empty": is_empty, "search_at": search_at}
    with suppress(OSError):  # The disk may be full.
        write_atomic(run.path("metric_files.json"), encode(found))
        if is_empty:
            write_atomic(Run(host, owner["run"]).path("collected.json"), encode({"own": {}}))
            give_back(host, folder, differences, call)
    return result
