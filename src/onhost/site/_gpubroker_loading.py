"""Lets an import hook act on a module as soon as it has been loaded."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.abc import Loader
    from types import ModuleType


def after_loading(loader: "Loader", act: "Callable[[ModuleType], None]") -> None:
    load = loader.exec_module

    def load_and_act(module: "ModuleType") -> None:
        load(module)
        act(module)

    loader.exec_module = load_and_act  # type: ignore[method-assign]
