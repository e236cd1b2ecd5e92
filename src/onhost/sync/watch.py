"""Tells a broker which paths of a workspace were touched since it last asked, so that it need not look at the rest.

The watches belong to the helper's own process, and so last as long as the broker's connection.
"""

from __future__ import annotations

import errno
import os
import struct
import time
from collections.abc import Generator, Iterator

from .. import libc
from ..files import MAX_DEPTH, is_within, read_text
from ..host import Host
from ..wire import Call, Pause
from .workspace import Workspace

EVENT = struct.Struct("iIII")
# Every event but reading and opening, and only for a folder that is no link.
ANY_CHANGE, ONLY_REAL_FOLDER = 0xFCE, 0x03000000
OVERFLOW, WATCH_REMOVED, IS_FOLDER = 0x4000, 0x8000, 0x40000000
# Of the watches that the kernel allows a user.
SHARE_OF_WATCHES = 8
MAX_PATHS = 1000
STEP_SEC = 0.02


class Watch:
    """Watches `paths` below the folder `top`. Its methods raise OSError when they can no longer answer for them."""

    def __init__(self, top: str, paths: list[str]) -> None:
        self.top, self.paths, self.identity = top, paths, os.stat(top)
        self.limit = int(read_text("/proc/sys/fs/inotify/max_user_watches") or 8192) // SHARE_OF_WATCHES
        self.folders: dict[int, str] = {}
        self.fd = libc.invoke("inotify_init1", (os.O_NONBLOCK | os.O_CLOEXEC,))

    def _matters(self, path: str) -> bool:
        return any(is_within(path, watched) or is_within(watched, path) for watched in self.paths)

    def _add(self, folder: str) -> list[str]:
        """Returns the folders in it."""
        path = os.fsencode(os.path.join(self.top, folder))
        try:
            self.folders[libc.invoke("inotify_add_watch", (self.fd, path, ANY_CHANGE | ONLY_REAL_FOLDER))] = folder
            with os.scandir(path) as entries:
                names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError as error:
            # Such a folder has nothing that could be fetched, and the one above it reports when that changes.
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG):
                return []
            raise
        if len(self.folders) > self.limit:
            raise OSError(errno.ENOSPC, "too many folders to watch")
        return [os.path.join(folder, os.fsdecode(name)) for name in names]

    def add_below(self, folders: list[str]) -> Iterator[Pause]:
        """Pauses from time to time, so that the helper goes on answering."""
        pause_at = time.monotonic() + STEP_SEC
        while folders:
            folders += [
                inner for inner in self._add(folders.pop()) if self._matters(inner) and inner.count("/") < MAX_DEPTH
            ]
            if time.monotonic() > pause_at:
                yield Pause(0, None)
                pause_at = time.monotonic() + STEP_SEC

    def _events(self) -> Iterator[tuple[int, int, str]]:
        while True:
            try:
                data = os.read(self.fd, 1 << 16)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                number, mask, _, size = EVENT.unpack_from(data, offset)
                offset += EVENT.size + size
                yield number, mask, os.fsdecode(data[offset - size : offset].rstrip(b"\0"))

    def touched(self) -> dict[str, bool] | None:
        """By path: whether it is a folder. None if the kernel has lost count, or the top folder was replaced."""
        if not os.path.samestat(self.identity, os.stat(self.top)):
            return None
        touched: dict[str, bool] = {}
        for number, mask, name in self._events():
            if mask & OVERFLOW or len(touched) > MAX_PATHS:
                return None
            if mask & WATCH_REMOVED:
                if self.folders.pop(number, None) == "":
                    return None
            elif name and number in self.folders:
                path = os.path.join(self.folders[number], name)
                touched[path] = touched.get(path, False) or bool(mask & IS_FOLDER)
        return {path: is_folder for path, is_folder in touched.items() if self._matters(path)}


# By workspace and the broker's name for it. None where there are too many folders, so that it is not tried again.
_watches: dict[tuple[str, str], Watch | None] = {}


def _touched(host: Host, key: tuple[str, str], paths: list[str]) -> Generator[Pause, None, list[str] | None]:
    """None means that anything may have changed, as it does at the first call."""
    # A cluster's files are written by other machines, of which this kernel hears nothing.
    if host.config["role"] != "direct" or (key in _watches and _watches[key] is None):
        return None
    watch = _watches.pop(key, None)
    try:
        touched = watch.touched() if watch and watch.paths == paths else None
        if watch and touched is not None:
            yield from watch.add_below([path for path, is_folder in touched.items() if is_folder])
        else:
            if watch:
                os.close(watch.fd)
                watch = None
            top = Workspace(host, key[0]).files
            os.makedirs(top, exist_ok=True)
            watch = Watch(top, paths)
            yield from watch.add_below([""])
    except OSError as error:
        if watch:
            os.close(watch.fd)
            if error.errno == errno.ENOSPC:
                _watches[key] = None
        return None
    _watches[key] = watch
    return None if touched is None else list(touched)


def touched_paths(host: Host, call: Call) -> Generator[Pause, None, list[str] | None]:
    return _touched(host, (call.args["workspace"], call.args["name"]), call.args["paths"])


def touched_since_last_call(host: Host, workspace: str, name: str, paths: list[str]) -> list[str] | None:
    """Like `touched_paths`, without pauses. They are short, since only so many folders are watched."""
    steps = _touched(host, (workspace, name), paths)
    while True:
        try:
            next(steps)
        except StopIteration as done:
            touched: list[str] | None = done.value
            return touched
