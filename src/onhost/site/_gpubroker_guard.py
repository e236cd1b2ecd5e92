"""The Python layer of the guard: an audit hook that explains refusals, and makes them where the kernel cannot.

Annotations are quoted because even `from __future__ import annotations` is an import that every launch would pay for.
"""

import os
import sys

from _gpubroker_borrowed import Borrowed
from _gpubroker_published import make_way
from _gpubroker_writers import NATIVE_WRITER_WATCH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
PLUMBING = ("subprocess", "os", "asyncio", "pty", "_gpubroker_heard", __name__)
STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
AF_INET, AF_INET6, SOCK_DGRAM = 2, 10, 2
EACCES = 13
CHECKPOINT_ENDINGS = (".pt", ".pth", ".ckpt", ".pth.tar", ".safetensors", ".pkl", ".h5", ".keras", ".msgpack")
MAX_NOTED = 100
PEERS = os.environ.get("GPU_BROKER_PEERS", "").split()


def _refuse(action: str, allowed_by: str) -> None:
    """With an OSError, so that libraries which can do without a cache or the network carry on."""
    raise PermissionError(EACCES, f"gpubroker guard: refused to {action} (policy key: {allowed_by})")


def _is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(root + "/")


def _resolve(path: "Any", dir_fd: "int | None" = None, follow: bool = True) -> str:
    if isinstance(path, int):
        return os.path.realpath(f"/proc/self/fd/{path}")
    text = os.fsdecode(path)
    if dir_fd is not None and dir_fd >= 0:
        text = os.path.join(f"/proc/self/fd/{dir_fd}", text)
    folder, name = os.path.split(text.rstrip("/"))
    if follow or name in ("", ".", ".."):
        return os.path.realpath(text)
    return os.path.join(os.path.realpath(folder), name)


def _is_own_address(family: int, host: "str | bytes") -> bool:
    """Loopback, or another address of the job's machines, which torch.distributed likes to use."""
    import _socket

    try:
        addresses = _socket.getaddrinfo(host or "localhost", 0, family, SOCK_DGRAM)
        for *_, address in addresses:
            if str(address[0]).startswith(("127.", "::1", "::ffff:127.")) and not str(address[0]).startswith("::1:"):
                continue
            if str(address[0]).removeprefix("::ffff:") in PEERS:
                continue
            probe = _socket.socket(family, SOCK_DGRAM)
            try:
                # The route to an address starts from that same address only if it is ours. Nothing is sent.
                _probing.add(id(probe))
                probe.connect((address[0], 9, *address[2:]))
                if address[0] not in (probe.getsockname()[0], "0.0.0.0", "::"):
                    return False
            finally:
                _probing.discard(id(probe))
                probe.close()
    except OSError:
        return False
    return True


_probing: "set[int]" = set()


def _spelled(path: "Any", dir_fd: "int | None" = None) -> str:
    """The absolute path, with its links as they are."""
    start = os.path.realpath(f"/proc/self/fd/{dir_fd}") if dir_fd is not None and dir_fd >= 0 else ""
    return "" if isinstance(path, int) else os.path.abspath(os.path.join(start, os.fsdecode(path)))


class Guard:
    def __init__(self, kernel: bool, folder: str, base: str, write_roots: "list[str]", writable: "list[str]") -> None:
        self.kernel = kernel
        self.folder = folder
        self.write_roots = write_roots
        self.writable = writable
        self.borrowed = Borrowed(folder, base, self.is_writable)
        self.noted: set[str] = set()

    def is_writable(self, real: str) -> bool:
        return any(_is_within(real, root) for root in self.writable)

    def entry(self, path: "Any", dir_fd: "int | None" = None) -> str:
        """Where a name that is about to be made or removed really is, once its folder is private if it can be."""
        real = _resolve(path, dir_fd, follow=False)
        if self.is_writable(real):
            return real
        self.borrowed.open_parents(_spelled(path, dir_fd))
        return _resolve(path, dir_fd, follow=False)

    def content(self, path: "Any", dir_fd: "int | None" = None, keep: bool = True) -> str:
        """Where a file that is about to be changed really is, once it is private if it can be."""
        real = _resolve(path, dir_fd)
        if self.is_writable(real):
            return real
        self.borrowed.make_private(_spelled(path, dir_fd), keep)
        return _resolve(path, dir_fd)

    def change(self, verb: str, real: str, written: "Any" = "") -> None:
        if not self.is_writable(real):
            shown = real[len(self.folder) + 1 :] if real.startswith(self.folder + "/") else real
            key = "cache_roots" if "cache" in f"{real} {written}".lower() else "write_roots"
            _refuse(f"{verb} {shown!r}, which is outside the working folder and the write roots", key)

    def take_away(self, verb: str, real: str) -> None:
        if any(_is_within(root, real) for root in self.write_roots):
            _refuse(f"{verb} the whole write root {real!r}; name what is in it instead", "write_roots")
        self.change(verb, real)

    def take_entry(self, verb: str, real: str) -> None:
        # Without its link in the working folder, a write root would quietly stop being shared.
        is_root_link = real.startswith(self.folder + "/") and os.path.realpath(real) in self.write_roots
        self.take_away(verb, os.path.realpath(real) if is_root_link and self.borrowed.is_laid_link(real) else real)

    def note_checkpoint(self, path: str) -> None:
        """Lists the checkpoints that the job reads and did not write, for the warning of old_checkpoints.py."""
        if not path.endswith(CHECKPOINT_ENDINGS) or len(self.noted) >= MAX_NOTED or path in self.noted:
            return
        self.noted.add(path)
        try:
            report, full = os.path.dirname(os.environ["GPU_BROKER_METRICS"]), os.path.abspath(path)
            # The link in the report folder is as old as the run.
            if _is_within(full, self.folder) and os.stat(full).st_mtime < os.lstat(f"{report}/metrics.jsonl").st_mtime:
                with open(f"{report}/checkpoints_read", "ab") as file:
                    file.write(os.fsencode(full[len(self.folder) + 1 :]) + b"\n")
        except (KeyError, OSError):
            pass  # The job's own call reports a missing file.

    def on_open(self, path: "Any", mode: "str | None", flags: int) -> None:
        if isinstance(path, int):
            return
        if not flags & WRITE_FLAGS:
            self.note_checkpoint(os.fsdecode(path))
            return
        real = self.content(path, keep=not flags & os.O_TRUNC)
        # The event does not tell os.open's dir_fd, so the kernel is the better judge of a relative path.
        if not (self.kernel and mode is None and not os.path.isabs(path)):
            self.change("write", real, path)

    def on_mkdir(self, path: "Any", _mode: int, dir_fd: int) -> None:
        if os.path.exists(_resolve(path, dir_fd)):
            return
        real = self.entry(path, dir_fd)
        # A root that this host does not have is a link to nothing.
        self.borrowed.make_private(real, keep_content=False)
        if not os.path.lexists(real):
            self.change("create", real, path)

    def on_remove(self, path: "Any", dir_fd: int) -> None:
        if os.path.lexists(_resolve(path, dir_fd, follow=False)):
            self.take_entry("delete", self.entry(path, dir_fd))

    def on_rmtree(self, path: "Any", dir_fd: "int | None" = None) -> None:
        if os.path.lexists(_resolve(path, dir_fd)):
            self.take_away("delete", self.content(path, dir_fd))

    def on_rename(self, source: "Any", target: "Any", source_fd: int, target_fd: int) -> None:
        real = self.entry(source, source_fd)
        if os.path.isfile(real):
            self.borrowed.make_private(real, keep_content=True)
        self.take_entry("rename", real)
        self.change("rename to", self.entry(target, target_fd))

    def on_link(self, source: "Any", target: "Any", source_fd: int, target_fd: int) -> None:
        self.change("make a hard link to", self.content(source, source_fd))
        self.change("create", self.entry(target, target_fd))

    def on_truncate(self, path: "Any", _size: int) -> None:
        if not isinstance(path, int):
            self.change("truncate", self.content(path))

    def on_sqlite(self, database: "Any") -> None:
        name = os.fsdecode(database)
        # Opening an existing database may be only to read it; the kernel stops a write.
        if name in ("", ":memory:") or name.startswith("file:") or (self.kernel and os.path.exists(name)):
            return
        self.change("open for writing (to read, use a file: URI with mode=ro)", self.content(name))

    def on_scandir(self, path: "Any") -> None:
        # A folder that is read by its descriptor is being deleted.
        if not isinstance(path, int):
            self.borrowed.open_subfolders(_resolve(path or "."))

    def on_move_or_copy_tree(self, source: "Any", target: "Any") -> None:
        make_way(self.folder, os.fsdecode(source), os.fsdecode(target))

    def on_network(self, sock: "Any", address: "Any") -> None:
        if sock.family in (AF_INET, AF_INET6) and address and id(sock) not in _probing:
            if not _is_own_address(sock.family, address[0]):
                _refuse(f"connect to {address[0]!r}, port {address[1]}", "allow_network")

    def on_process(self, action: str) -> None:
        frame = sys._getframe()
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in PLUMBING:
            frame = frame.f_back
        file = frame.f_code.co_filename
        in_library = "/site-packages/" in file or "/dist-packages/" in file
        if not (in_library or file.startswith((STANDARD_LIBRARY, "<frozen"))):
            _refuse(action, "allow_subprocesses")

    def on_kill(self, pid: int, number: int) -> None:
        if number and pid != os.getpid():
            self.on_process(f"send signal {int(number)} to process {pid} (os.kill)")


def install(
    flags: "list[str]", folder: str, base: str, write_roots: "list[str]", writable: "list[str]"
) -> "dict[str, Callable[..., None]]":
    """Returns the hook's handlers, by event. `base` is empty for a run that is no job, whose folder is read-only."""
    guard = Guard("kernel" in flags, folder, base, write_roots, writable)
    handlers: dict[str, Callable[..., None]] = {
        "open": guard.on_open,
        "os.mkdir": guard.on_mkdir,
        "os.remove": guard.on_remove,
        "os.rmdir": guard.on_remove,
        "shutil.rmtree": guard.on_rmtree,
        "os.rename": guard.on_rename,
        "os.link": guard.on_link,
        "os.symlink": lambda _source, path, dir_fd: guard.change("create", guard.entry(path, dir_fd)),
        "os.truncate": guard.on_truncate,
        "os.chmod": lambda path, _mode, dir_fd: guard.change("change the mode of", guard.content(path, dir_fd)),
        "os.chown": lambda path, _user, _group, fd: guard.change("change the owner of", guard.content(path, fd)),
        "sqlite3.connect": guard.on_sqlite,
    }
    if base:
        handlers["os.scandir"] = guard.on_scandir
        handlers["shutil.move"] = handlers["shutil.copytree"] = guard.on_move_or_copy_tree
        NATIVE_WRITER_WATCH.before_write = lambda path: guard.borrowed.make_private(path, keep_content=False)
        NATIVE_WRITER_WATCH.install()
    if "allow_network" not in flags:
        handlers.update(dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), guard.on_network))
    if "allow_subprocesses" not in flags:
        for name in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "pty.spawn"):
            handlers[name] = lambda program, *_, call=name: guard.on_process(f"run {program!r:.200} ({call})")
        handlers["os.kill"] = guard.on_kill
        handlers["os.killpg"] = lambda group, number: guard.on_kill(-group, number)

    def hook(event: str, arguments: "tuple[Any, ...]") -> None:
        if event in handlers:
            handlers[event](*arguments)

    sys.addaudithook(hook)
    return handlers
