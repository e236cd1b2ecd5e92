"""Imports modules ahead of a job, and tells afterwards whether the job would have got just the same."""

import os
import sys

from _gpubroker_writers import NATIVE_WRITER_WATCH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from importlib.machinery import ModuleSpec
    from typing import Any, NoReturn

GPU_DEVICES = ("/dev/nvidia", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost")
# `onhost/run/interpreter.py` knows this fault by its words.
USES_GPU = "its import uses the GPU"
# By these, torch and all that is built on it first reach the driver.
TORCH_CUDA_CALLS = ("_cuda_getDeviceCount", "_cuda_init")
# By module: the file that it looks for in the current folder when it is imported.
READ_AT_IMPORT = {"matplotlib": "matplotlibrc", "dotenv": ".env"}
GUARD_MODULES = ("_gpubroker_guard", "_gpubroker_paths", "_gpubroker_devices", "_gpubroker_heard", "_gpubroker_share")


def _stamp(path: str) -> "tuple[int, int] | None":
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_ctime_ns


def _names_in(folder: str) -> "list[str]":
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _has_gpu_open() -> bool:
    return any(os.path.realpath(f"/proc/self/fd/{fd}").startswith(GPU_DEVICES) for fd in _names_in("/proc/self/fd"))


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _has_other_threads() -> bool:
    """Landlock confines one thread. A fork makes OpenBLAS end the pool that it starts at its import."""
    if len(_names_in("/proc/self/task")) > 1:
        child = os.fork()
        if child == 0:
            os._exit(0)
        os.waitpid(child, 0)
    return len(_names_in("/proc/self/task")) > 1


class Preloaded:
    """`checkouts` hold the project's code, which is never imported ahead. `report` is told why it gives up."""

    def __init__(self, checkouts: "list[str]", report: "Callable[[str], object]") -> None:
        self.checkouts = tuple(f"{checkout}/" for checkout in checkouts)
        self.report = report
        self.modules: list[str] = []
        # The top-level names that were looked for, whether or not they were found.
        self.sought: set[str] = set()
        self.read_variables: set[bytes] = set()
        self.torch_calls: dict[str, object] = {}
        path_files = [f"{folder}/{name}" for folder in sys.path for name in _names_in(folder) if name.endswith(".pth")]
        self.stamps = {path: _stamp(path) for path in (sys.executable, *sys.path[1:], *path_files)}

    def give_up(self, fault: str) -> "NoReturn":
        self.report(USES_GPU if _has_gpu_open() else fault[:300])
        os._exit(0)

    def _is_in_project(self, path: str) -> bool:
        real = os.path.realpath(path)
        is_installed = "site-packages" in real or real.startswith(os.path.dirname(os.path.realpath(os.__file__)))
        return real.startswith(self.checkouts) and not is_installed

    def _keep_torch_off_gpu(self) -> None:
        native = sys.modules.get("torch._C")
        for name in TORCH_CUDA_CALLS:
            if name not in self.torch_calls and hasattr(native, name):
                self.torch_calls[name] = getattr(native, name)
                setattr(native, name, lambda *_: self.give_up(USES_GPU))

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        """As an import hook, notes each file before it is loaded."""
        self.sought.add(name.partition(".")[0])
        self._keep_torch_off_gpu()
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                places = [spec.origin] if spec.has_location else spec.submodule_search_locations
                for place in filter(None, places or []):
                    if self._is_in_project(place):
                        self.give_up(f"it imports {name}, which is the project's own code")
                    self.stamps[place] = _stamp(place)
                return spec
        return None

    def _import_modules(self) -> None:
        import gc
        import weakref

        plain = type(os.environ)
        # The values that were read along with all others, as for a subprocess. They matter only if they are kept.
        copied: list[tuple[bytes, Callable[[], object]]] = []
        read = self.read_variables

        class Copied(str):
            pass

        class Watched(plain):  # type: ignore[misc, valid-type]
            def __iter__(self) -> "Iterator[str | bytes]":
                return (Copied(name) if isinstance(name, str) else name for name in super().__iter__())

            def __getitem__(self, name: "str | bytes") -> "str | bytes":
                value: str | bytes = super().__getitem__(name)
                if isinstance(value, bytes) or not isinstance(name, Copied):
                    read.add(os.fsencode(name))
                    return value
                value = Copied(value)
                copied.append((os.fsencode(name), weakref.ref(value)))
                return value

        os.environ.__class__ = os.environb.__class__ = Watched
        for module in self.modules:
            try:
                __import__(module)
            except BaseException as error:
                self.give_up(f"the import of {module} failed: {error!r}")
        os.environ.__class__ = os.environb.__class__ = plain  # type: ignore[assignment]
        gc.collect()
        read.update(name for name, value in copied if value() is not None)
        if b"GPU_BROKER_ROOM" in read:
            self.give_up("its import keeps a copy of the variables, which would be another job's")
        for name, call in self.torch_calls.items():
            setattr(sys.modules["torch._C"], name, call)

    def load(self, modules: "list[str]") -> "Any":
        """Returns the C library. Exits if no job could use this process."""
        self.modules = modules
        NATIVE_WRITER_WATCH.install()
        sys.meta_path.insert(0, self)
        import ctypes

        if modules:
            __import__("_gpubroker_late")
            self._import_modules()
        sys.meta_path.remove(self)
        for name in GUARD_MODULES:
            __import__(name)
        if _has_gpu_open():
            self.give_up(USES_GPU)
        if _has_children() or _has_other_threads():
            self.give_up("its import starts a thread or a process, which could not be confined")
        # A finder that is kept for a folder of the project would go round the guard's redirection.
        for folder in [folder for folder in sys.path_importer_cache if self._is_in_project(f"{folder}/_")]:
            del sys.path_importer_cache[folder]
        return ctypes.CDLL(None)

    def why_wrong_for(self, folders: "list[str]", changed_variables: "set[bytes]") -> "str | None":
        """None if it is right for the job. It searches `folders` ahead of the installed packages."""
        names = {name.partition(".")[0] for folder in folders for name in _names_in(folder)}
        names.update(module for module, file in READ_AT_IMPORT.items() if os.path.lexists(file))
        if own := sorted(names & {*self.sought, "usercustomize"}):
            return f"the project has its own {READ_AT_IMPORT.get(own[0], own[0])}"
        if not all(map(os.path.isdir, filter(os.path.exists, folders))):
            return "its PYTHONPATH has an archive"
        if read := sorted(changed_variables & self.read_variables):
            return f"the import had read another job's {os.fsdecode(read[0])}"
        if any(_stamp(path) != stamp for path, stamp in self.stamps.items()):
            return "the installed packages have changed since the import"
        return None
