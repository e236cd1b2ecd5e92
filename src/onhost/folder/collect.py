"""Takes a job's own files out of its working folder: the finished ones while it runs, and all of them at its end."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from .. import procs
from ..files import (
    NOT_A_FILE,
    Skipped,
    encode,
    is_disk_full,
    is_skipped,
    is_special,
    is_within,
    read_json,
    reason_of,
    remove,
    touch,
    write_atomic,
)
from ..host import Host
from ..reserve import with_reserve
from ..run.rundir import Run
from ..wire import Call, Json
from .carry import CLASH_FOLDER
from .deletions import find_deleted
from .old_checkpoints import old_checkpoints_read
from .publish import Publisher, link_or_copy
from .rotation import is_excluded, is_quiet, open_for_writing, replaced
from .spares import give_back
from .working_folder import Differences, WorkingFolder

MAX_NAMED = 3


class Collection:
    """One look at a working folder."""

    def __init__(self, host: Host, spec: Json, owner: Json, differences: Differences) -> None:
        self.host = host
        self.folder = WorkingFolder(host, spec)
        self.replaces: dict[str, str] = owner["replaces"]
        self.is_fetched = is_within(spec["output_dir"], host.path("workspaces"))
        self.publisher = Publisher(self.folder, owner["published"])
        self.differences = differences
        self.changed = self.folder.own_changes(self.differences)
        self.present = dict(self.changed)
        for path in set(owner["carries"]) - self.changed.keys():
            with suppress(OSError):
                self.present[path] = os.lstat(os.path.join(self.folder.path, path))
        self.excluded = {path for path in self.present if is_excluded(path, self.folder.settings["exclude"])}
        # What stays in the working folder for good, and what stays there until the disk has room.
        self.left: Skipped = dict(self.differences.skipped)
        self.without_room: list[str] = []

    def own_paths(self) -> dict[str, str | None]:
        """With the hash of the snapshot's file that each replaces. A folder's path ends in a slash."""
        own: dict[str, str | None] = {}
        for path, info in self.present.items():
            laid = self.differences.record.get(path, [["new"]])[0]
            replaces = laid[1] if laid[0] == "blob" else self.replaces.get(path)
            own[f"{path}/" if stat.S_ISDIR(info.st_mode) else path] = replaces
        # What was published before its folder became unreadable is still the job's.
        for path in self.publisher.published() if self.differences.skipped else ():
            if is_skipped(self.differences.skipped, path):
                own.setdefault(path, self.replaces.get(path))
        return own

    def _deleted(self) -> dict[str, str]:
        published = self.publisher.published()
        return {
            path: stamp
            for path, stamp in published.items()
            if path not in self.present
            and (source := path.removeprefix(f"{CLASH_FOLDER}/")) not in self.present
            and not is_skipped(self.differences.skipped, source)
        }

    def _unpublished(self) -> dict[str, os.stat_result]:
        return {
            path: info
            for path, info in self.changed.items()
            if path not in self.excluded and not self.publisher.is_current(path, info)
        }

    def _for_each(self, paths: Iterable[str], take_out: Callable[[str], None]) -> None:
        """Smallest first. A file that cannot be taken out is noted, and holds up no other."""
        for path in sorted(paths, key=lambda path: self.present[path].st_size):
            try:
                take_out(path)
            except OSError as error:
                if is_disk_full(error):
                    self.without_room.append(path)
                else:
                    self.left[path] = reason_of(error)

    def _publish(self, path: str, *, may_link: bool) -> None:
        publish = partial(self.publisher.publish, path, self.changed[path], may_link=may_link)
        # A job that still writes would take the reserve for itself.
        if may_link:
            with_reserve(self.host, publish)
        else:
            publish()

    def while_running(self) -> None:
        if self.changed:
            with suppress(OSError):  # On a full disk, a fetch can still read the working folder.
                touch(self.publisher.journal)  # Shows at the end that the job has had files, even if none is left.
        if self.is_fetched:
            # A fetch reads the working folder itself. What an earlier attempt left must not stand in its way.
            for path in self.publisher.published().keys() - (self.present.keys() - self.changed.keys()):
                if not path.startswith(f"{CLASH_FOLDER}/"):
                    self.publisher.withdraw(path)
            return
        being_written = open_for_writing() if self.changed else set()
        finished = [
            path
            for path, info in self._unpublished().items()
            if is_quiet(info) and os.path.join(self.folder.path, path) not in being_written
        ]
        self._for_each(finished, partial(self._publish, may_link=False))
        files = {path: info for path, info in self.present.items() if not stat.S_ISDIR(info.st_mode)}
        unfinished = [path for path in self._unpublished() if path in files]
        for path in files.keys() & {*unfinished, *self.excluded}:
            del files[path]
        for path in replaced(self._deleted(), files, unfinished):
            self.publisher.withdraw(path)

    def _keep_excluded(self, kept: str) -> int:
        """Returns their size."""
        files = [path for path in self.excluded if stat.S_ISREG(self.present[path].st_mode)]

        def keep(path: str) -> None:
            target = os.path.join(kept, path)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            remove(target)
            link_or_copy(os.path.join(self.folder.path, path), target)

        self._for_each(files, lambda path: with_reserve(self.host, partial(keep, path)))
        return sum(self.present[path].st_size for path in files)

    def at_end(self, *, is_last_use: bool) -> Json:
        self._for_each(self._unpublished(), partial(self._publish, may_link=is_last_use))
        # An old checkpoint stays until the new one is there.
        if is_last_use and not self.without_room:
            for path in self._deleted():
                self.publisher.withdraw(path)
        kept = self.host.path("kept", self.folder.settings["owner"])
        clashes = [path for path in self.changed if f"{CLASH_FOLDER}/{path}" in self.publisher.versions]
        kept_bytes = self._keep_excluded(kept)
        special = {path: NOT_A_FILE for path, info in self.differences.changed.items() if is_special(info)}
        left = [*sorted(self.left.items()), *sorted(special.items())]
        without_room = [[path[:200], self.present[path].st_size] for path in self.without_room]
        return {
            "kept": {"folder": kept, "bytes": kept_bytes} if self.excluded else None,
            "clashes": clashes[:MAX_NAMED],
            "left": [{"path": path[:200], "reason": reason} for path, reason in left[:MAX_NAMED]],
            "left_count": len(left),
            # The working folder has the only copy of these.
            "unreadable": [path[:200] for path in sorted(self.left)[:MAX_NAMED]],
            "without_room": without_room[-1] if without_room else None,
        }


def collect(host: Host, call: Call) -> Json | None:
    """Safe to repeat. None if the folder is gone although its files were never taken out."""
    run = Run(host, call.args["id"])
    spec = run.spec()
    if "folder" not in spec:
        return None
    os.nice(10)  # The next job's start goes first.
    folder = WorkingFolder(host, spec)
    receipt = Run(host, folder.settings["owner"]).path("collected.json")
    lock = procs.await_name(receipt, lambda: False)
    assert lock
    with lock:
        owner, result = folder.owner(), read_json(receipt)
        # A human who has mended what was in the way may ask again.
        is_final = result is not None and not (call.args["again"] and result.get("unreadable"))
        if is_final or owner is None or not os.path.isdir(folder.path):
            return result
        differences = call.findings.get("differences") or folder.differences(is_over=call.args["moment"] != "running")
        collection = Collection(host, spec, owner, differences)
        result = {"own": collection.own_paths()}
        if call.args["moment"] == "running":
            collection.while_running()
            return result
        result["deleted"] = find_deleted(folder, collection.differences, owner["deleted"])
        old_checkpoints = old_checkpoints_read(run, folder, collection.differences, collection.present)
        result["old_checkpoints"] = old_checkpoints[:MAX_NAMED]
        result.update(collection.at_end(is_last_use=call.args["moment"] == "end"))
        if call.args["moment"] != "end" or collection.without_room:
            return result
        if result["unreadable"]:
            os.utime(folder.holder)  # The folder now has the only copy of some files, and its seven days begin.
        try:
            with_reserve(host, lambda: write_atomic(receipt, encode(result)))
        except OSError:
            return result  # The disk is full. The folder stays, so that this can be asked again.
        if not result["unreadable"]:
            give_back(host, folder, collection.differences, call)
        return result
