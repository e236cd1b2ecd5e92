"""Keeps PyTorch within the job's share of a GPU. Other frameworks read their limit from the environment."""

import sys

from _gpubroker_loading import after_loading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class TorchCap:
    """Waits for the import of torch.cuda, and has the cap set when the job first uses CUDA."""

    def __init__(self, fraction: float) -> None:
        self.fraction = fraction

    def install(self) -> None:
        if "torch.cuda" in sys.modules:  # It was preloaded.
            self._cap_at_first_use(sys.modules["torch.cuda"])
        else:
            sys.meta_path.insert(0, self)

    def _cap_at_first_use(self, cuda: "ModuleType") -> None:
        if hasattr(cuda, "_lazy_call"):
            cuda._lazy_call(lambda: self._cap(cuda))

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, _target: object = None) -> "ModuleSpec | None":
        if name != "torch.cuda":
            return None
        sys.meta_path.remove(self)
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            after_loading(spec.loader, self._cap_at_first_use)
        return spec

    def _cap(self, cuda: "ModuleType") -> None:
        try:
            cuda.set_per_process_memory_fraction(self.fraction, 0)
        except Exception as error:  # An error here would fail the job's own first use of CUDA.
            print(f"gpubroker: PyTorch's memory could not be capped: {error}", file=sys.stderr)
