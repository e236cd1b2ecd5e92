"""Working folders that no job has, kept so that the next job need not wait for a copy.

spares/PROJECT/KEY.RANDOM  such a folder; KEY names the plan that it fulfils
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from ..files import discard, draft_name, encode, names_in, remove, write_atomic
from ..host import Host
from ..wire import Call
from .forward import vacate
from .layouts import FOLDER
from .working_folder import Differences, WorkingFolder

# Cleaners of scratch file systems delete old files, so no folder is used for longer than this.
SPARE_LIFE_SEC = 86400
MAX_SPARES = 16


def _is_worn(holder: str) -> bool:
    try:
        return time.time() - os.stat(os.path.join(holder, "made")).st_mtime > SPARE_LIFE_SEC
    except OSError:
        return True


def start_empty(folder: WorkingFolder) -> None:
    os.makedirs(folder.path)
    write_atomic(folder.file("made"), b"")


def take_spare(host: Host, folder: WorkingFolder, key: str) -> str | None:
    """Moves a spare folder into place, if possible one for the plan `key`. Returns the key of the plan that it has."""
    spares = host.path("spares", folder.settings["project"])
    for name in sorted(names_in(spares), key=lambda name: not name.startswith(key)):
        spare = os.path.join(spares, name)
        if not name.startswith(".") and not _is_worn(spare):
            with suppress(OSError):  # Another launch took it first.
                os.rename(spare, folder.holder)
                return name.partition(".")[0]
    return None


def add_spare(host: Host, folder: WorkingFolder, holder: str, key: str) -> None:
    spares = host.path("spares", folder.settings["project"])
    os.makedirs(spares, exist_ok=True)
    if len(names_in(spares)) < MAX_SPARES and not _is_worn(holder):
        os.rename(holder, os.path.join(spares, f"{key}.{os.urandom(6).hex()}"))


def _clean(holder: str, path: str, differences: Differences) -> bool:
    """Takes out all that differs from the record. False if that cannot be done for certain."""
    record, changed, missing, skipped = differences
    if skipped or any(record[relative][0] == FOLDER for relative in changed if relative in record):
        return False
    if os.stat(path).st_mode != os.stat(os.path.dirname(path)).st_mode:
        return False  # The job has changed the mode of the working folder itself.
    for relative in changed:
        remove(os.path.join(path, relative))
        if os.path.lexists(os.path.join(path, relative)):
            return False
    kept = {relative: record[relative] for relative in record.keys() - changed.keys() - missing}
    if len(kept) < len(record):
        write_atomic(os.path.join(holder, "record.json"), encode(kept))
    for name in set(os.listdir(holder)) - {"made", "record.json", "root"}:
        remove(os.path.join(holder, name))
    return True


def give_back(host: Host, folder: WorkingFolder, differences: Differences, call: Call) -> None:
    """Turns a folder whose files are all elsewhere into a spare one. The slow part waits until the call is answered."""
    owner = folder.owner()
    if owner is None:
        return
    moved = vacate(folder)
    is_whole = not differences.missing and differences.record.keys().isdisjoint(differences.changed)
    key = owner["key"] if is_whole else "partial"

    def make_spare() -> None:
        # The files of the job's inputs stay in it, which saves a sweep from copying them for every run.
        with suppress(OSError):
            if _clean(moved, moved + folder.path[len(folder.holder) :], differences):
                add_spare(host, folder, moved, key)
        remove(moved)

    call.afterwards.append(make_spare)


def give_up_unused(host: Host, folder: WorkingFolder, *, keeps_spare: bool) -> None:
    """For the folder of a run that was refused after all."""
    owner = folder.owner()
    if owner is None:
        return
    if not keeps_spare:
        discard(folder.holder)
        return
    moved = draft_name(folder.holder)
    with suppress(OSError):
        os.rename(folder.holder, moved)
        os.unlink(os.path.join(moved, "owner.json"))
        add_spare(host, folder, moved, owner["key"])
    remove(moved)


def prune_spares(host: Host) -> None:
    for project in names_in(host.path("spares")):
        for name in names_in(host.path("spares", project)):
            if _is_worn(host.path("spares", project, name)):
                discard(host.path("spares", project, name))
