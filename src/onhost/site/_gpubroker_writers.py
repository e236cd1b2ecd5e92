"""Tells the guard of the files that libraries are about to write from native code, which no audit hook sees."""

import os
import sys

from _gpubroker_loading import after_loading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# By module: the function, and the name of its second parameter, the path.
NATIVE_WRITERS = {
    "torch.serialization": ("save", "f"),
    "torch.jit._serialization": ("save", "f"),
    "safetensors.torch": ("save_file", "filename"),
    "safetensors.numpy": ("save_file", "filename"),
}


class NativeWriterWatch:
    def __init__(self) -> None:
        # Set by the guard, which comes later than the import of a preloaded module.
        self.before_write: Callable[[str], object] = lambda _path: None

    def _wrap(self, module: "ModuleType") -> None:
        from functools import wraps

        name, parameter = NATIVE_WRITERS[module.__name__]
        save = getattr(module, name, None)
        if save is None:
            return

        @wraps(save)
        def save_privately(*arguments: "Any", **named: "Any") -> "Any":
            path = arguments[1] if len(arguments) > 1 else named.get(parameter)
            if isinstance(path, (str, os.PathLike)):
                self.before_write(os.path.abspath(path))
            return save(*arguments, **named)

        setattr(module, name, save_privately)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        """As an import hook, wraps each native writer once its module has been loaded."""
        if name not in NATIVE_WRITERS:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        after_loading(spec.loader, self._wrap)
        return spec

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)


NATIVE_WRITER_WATCH = NativeWriterWatch()
