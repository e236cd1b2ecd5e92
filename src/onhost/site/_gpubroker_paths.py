"""Sends imports that point into the live project, as editable installs do, to the job's working folder."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec


class ProjectFinder:
    """Finds a project that its own code imports by the name of its folder."""

    def __init__(self, folder: str, checkouts: "list[str]") -> None:
        self.folder = folder
        self.checkouts = checkouts
        self.names = set(map(os.path.basename, checkouts))

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> "ModuleSpec | None":
        if name not in self.names:
            return None
        from importlib.machinery import ModuleSpec, PathFinder
        from importlib.util import spec_from_file_location

        usual = PathFinder.find_spec(name)
        places = [os.path.realpath(place) for place in (usual and usual.submodule_search_locations) or []]
        if usual and not any(place in self.checkouts for place in places):
            return None
        # An editable install of a package with the folder's name has a finder that comes later.
        for later in [] if usual else sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if later.find_spec(name, None):
                return None
        start = os.path.join(self.folder, "__init__.py")
        if os.path.exists(start):
            return spec_from_file_location(name, start, submodule_search_locations=[self.folder])
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [self.folder]
        return spec


class GeneratedFinder:
    """Finds the modules that installing the project generated, such as compiled ones, which its code does not have."""

    def __init__(self, folder: str, built: str) -> None:
        self.folder = folder
        self.built = built

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, _target: object = None) -> "ModuleSpec | None":
        for entry in sys.path if path is None else path:
            if isinstance(entry, str) and (entry + "/").startswith(self.folder + "/"):
                # The plain finder of a folder, since the first hook would lead back to the working folder.
                try:
                    spec = sys.path_hooks[-1](self.built + entry[len(self.folder) :]).find_spec(name)
                except ImportError:
                    continue
                if spec and spec.loader:
                    return spec
        return None


def _mapper(checkouts: "list[str]", snapshot: str, trees: str) -> "Callable[[str], str]":
    """The function that gives a path's counterpart in the working folder, or else the path itself."""

    def mapped(path: str) -> str:
        if not os.path.isabs(path):
            return path
        real = os.path.realpath(path)
        # A rental's setup may have installed the project from an earlier snapshot.
        if real.startswith(trees):
            real = os.path.join(checkouts[0], *real[len(trees) :].split("/")[1:])
        live_project = next((checkout for checkout in checkouts if (real + "/").startswith(checkout + "/")), None)
        if live_project is None or (path + "/").startswith(snapshot + "/"):
            return path
        prefixes = {os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix)}
        in_environment = "site-packages" in real or any(
            prefix.startswith(live_project + "/") and real.startswith(prefix + "/") for prefix in prefixes
        )
        candidate = snapshot + real[len(live_project) :]
        is_there = os.path.exists(candidate) or os.path.exists(candidate + ".py")
        return candidate if is_there and not in_environment and not real.startswith(snapshot) else path

    return mapped


def _editable_tables() -> "list[dict[str, str]]":
    """setuptools and hatchling can also install a project as a table of module paths."""
    tables = []
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            tables.append(getattr(module, "MAPPING", {}))
        elif name == "editables.redirector":
            tables.append(getattr(module.RedirectingFinder, "_redirections", {}))
    return tables


def installed_folders(checkouts: "list[str]", snapshot: str, trees: str) -> "list[str]":
    """The parts of the working folder in which `redirect` will have the installed project's modules found."""
    mapped = _mapper(checkouts, snapshot, trees)
    modules = [path.removesuffix("/__init__.py") for table in _editable_tables() for path in table.values()]
    entries = [*sys.path, *map(os.path.dirname, modules)]
    return [target for entry in entries if (target := mapped(entry)) != entry]


def redirect(checkouts: "list[str]", snapshot: str, trees: str) -> None:
    """`checkouts` are the live project, a worktree's main checkout, and the folder that a build installed it from.

    `trees` holds older snapshots.
    """
    mapped = _mapper(checkouts, snapshot, trees)

    def finder_for(path: str):  # type: ignore[no-untyped-def]  # noqa: ANN202  # Its type is costly to import.
        """Covers what a script adds to sys.path later."""
        target = mapped(path)
        if target == path or not os.path.isdir(target):
            raise ImportError
        return sys.path_hooks[-1](target)

    sys.path[:] = map(mapped, sys.path)
    sys.path_hooks.insert(0, finder_for)
    # After the finders of built-in and frozen modules, and ahead of the one that searches sys.path.
    position = [getattr(finder, "__name__", "") for finder in sys.meta_path].index("PathFinder")
    sys.meta_path.insert(position, ProjectFinder(snapshot, checkouts))
    for name, module in list(sys.modules.items()):
        namespaces = getattr(module, "NAMESPACES", {}) if name.startswith("__editable__") else {}
        namespaces.update({key: list(map(mapped, paths)) for key, paths in namespaces.items()})
    for table in _editable_tables():
        table.update({key: mapped(path) for key, path in table.items()})
