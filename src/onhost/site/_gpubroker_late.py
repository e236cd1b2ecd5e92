"""Many modules read variables at their import. A job that sets one first is too late for a preloaded module."""

import builtins
import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SETS_VARIABLES = re.compile(r"environ\[[^\n]*\]\s*=[^=]|environ\.(update|setdefault|pop)|putenv|load_dotenv")
IMPORT = re.compile(r"^[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*\)|[^\n#]*)", re.MULTILINE)
MAX_FILES = 200


def files_of(module: str, folders: "list[str]") -> "list[str]":
    """The files in these folders that an import of the module runs."""
    parts = module.split(".")
    stems = [os.path.join(folder, *parts[: depth + 1]) for folder in folders for depth in range(len(parts))]
    return [path for stem in stems for path in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(path)]


def _imported_files(source: str, file: str, folders: "list[str]") -> "list[str]":
    found = []
    for parent, names in IMPORT.findall(source):
        dots = len(parent) - len(parent.lstrip("."))
        places = [os.path.normpath(os.path.join(file, *[".."] * dots))] if dots else folders
        for name in re.findall(r"[\w.]+", names) or ["*"]:
            found += files_of(f"{parent.lstrip('.')}.{name}".lstrip("."), places)
    return found


def sets_variables_first(module: str, entry_files: "list[str]", folders: "list[str]") -> bool:
    """Whether the project's code may set a variable before it imports the module. It goes by the text."""
    own_import = re.compile(rf"^(import +([\w. ]+, *)*|from +){module.partition('.')[0]}\b", re.MULTILINE)
    files = list(entry_files)
    for file in files:
        try:
            with open(file, encoding="utf-8", errors="replace") as opened:
                source = own_import.split(opened.read(), maxsplit=1)[0]
        except OSError:
            return True
        if SETS_VARIABLES.search(source) or len(files) > MAX_FILES:
            return True
        files += [path for path in dict.fromkeys(_imported_files(source, file, folders)) if path not in files]
    return False


def warn_of_late_variables(modules: "list[str]") -> None:
    """For what the text does not show: says in the log if a variable has changed by the job's import."""
    before, plain_import = os.environ.copy(), builtins.__import__
    awaited = {module.partition(".")[0] for module in modules}

    def watching_import(name: str, *arguments: "Any", **named: "Any") -> "Any":
        if name.partition(".")[0] in awaited:
            awaited.remove(name.partition(".")[0])
            if not awaited and builtins.__import__ is watching_import:
                builtins.__import__ = plain_import
            late = [key for key, value in os.environ.items() if before.get(key) != value]
            late = [key for key in late if not key.startswith(("GPU_BROKER_", "CUDA_VISIBLE_DEVICES"))]
            if late:
                said = f"{', '.join(late)} was set after {name} had been preloaded. Set it in the policy's [env]."
                print(f"gpubroker: {said}", file=sys.stderr)
        return plain_import(name, *arguments, **named)

    builtins.__import__ = watching_import
