"""Sends imports that point into the live project, as editable installs do, to the job's snapshot."""

import os
import sys


def redirect(live_project: str, snapshot: str) -> None:
    trees = os.path.dirname(snapshot) + "/"

    def mapped(path: str) -> str:
        if not os.path.isabs(path):
            return path
        real = os.path.realpath(path)
        # A rental's setup may have installed the project from an earlier snapshot.
        if real.startswith(trees):
            real = os.path.join(live_project, *real[len(trees) :].split("/")[1:])
        if real != live_project and not real.startswith(live_project + "/"):
            return path
        prefixes = {os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix)}
        in_environment = "site-packages" in real or any(
            prefix.startswith(live_project + "/") and real.startswith(prefix + "/") for prefix in prefixes
        )
        candidate = snapshot + real[len(live_project) :]
        is_there = os.path.exists(candidate) or os.path.exists(candidate + ".py")
        return candidate if is_there and not in_environment and not real.startswith(snapshot) else path

    def finder_for(path: str):  # type: ignore[no-untyped-def]  # noqa: ANN202  # Its type is costly to import.
        """Covers what a script adds to sys.path later."""
        target = mapped(path)
        if target == path or not os.path.isdir(target):
            raise ImportError
        return sys.path_hooks[-1](target)

    sys.path[:] = map(mapped, sys.path)
    sys.path_hooks.insert(0, finder_for)
    # setuptools and hatchling can also install a project as a table of module paths.
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            namespaces = getattr(module, "NAMESPACES", {})
            namespaces.update({key: list(map(mapped, paths)) for key, paths in namespaces.items()})
            table = getattr(module, "MAPPING", {})
        elif name == "editables.redirector":
            table = getattr(module.RedirectingFinder, "_redirections", {})
        else:
            continue
        table.update({key: mapped(path) for key, path in table.items()})
