"""What a job does before an import, such as setting a variable or the path, is too late for a preloaded module."""

import ast
import builtins
import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

AFFECTS_IMPORTS = re.compile(
    "|".join(
        [
            r"environb?\s*(\[[^=]{0,300}?\])?\s*[+|]?=(?!=)",
            r"environb?\.(update|setdefault|pop|clear)",
            r"\bdel [^\n]{0,100}environ",
            r"putenv|unsetenv|dotenv",
            r"sys\.(path|meta_path|modules[\[.])|from sys import|addsitedir|chdir",
            r"random\.seed\(",
        ]
    )
)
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


def _is_inert(statement: ast.stmt) -> bool:
    """Whether it only gives something a name."""
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Pass)):
        return True
    acts = (node for node in ast.walk(statement) if isinstance(node, (ast.Call, ast.Attribute, ast.Subscript)))
    return isinstance(statement, (ast.Expr, ast.Assign, ast.AnnAssign)) and not any(acts)


class Code:
    """The project's files that a job's entry leads to, as far as their text shows."""

    def __init__(self, entry_files: "list[str]", folders: "list[str]") -> None:
        self.folders = folders
        self.sources: dict[str, str] = {}
        # What is imported before the first statement that does anything else.
        self.first_imports: set[str] = set()
        self.visited: set[str] = set()
        self.entry_files = entry_files
        all(map(self._has_only_imports, entry_files))

    def _source(self, file: str) -> str:
        if file not in self.sources:
            with open(file, encoding="utf-8-sig", errors="replace") as opened:
                self.sources[file] = opened.read()
        return self.sources[file]

    def _has_only_imports(self, file: str) -> bool:
        """Goes through the file in the order in which it runs, and notes its imports."""
        if file in self.visited:
            return True
        self.visited.add(file)
        for statement in ast.parse(self._source(file)).body:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                if not all(map(self._has_only_imports, _imported_files(ast.unparse(statement), file, self.folders))):
                    return False
                parent = f"{'.' * statement.level}{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
                self.first_imports.update(f"{parent}{alias.name}." for alias in statement.names)
            elif not _is_inert(statement):
                return False
        return True

    def _all_sources(self) -> "list[str] | None":
        """None if there are too many to read."""
        files = list(self.entry_files)
        for file in files:
            if len(files) > MAX_FILES:
                return None
            imported = _imported_files(self._source(file), file, self.folders)
            files += [path for path in dict.fromkeys(imported) if path not in files]
        return list(map(self._source, files))

    def may_act_before(self, module: str) -> bool:
        """Whether some of this code may run before the module's import, and so affect it."""
        if any(name.startswith(f"{module}.") for name in self.first_imports):
            return False
        # A module that the project never names may still be imported by another package.
        named = re.compile(rf"^[ \t]*(import|from) [^\n#]*\b{module.rpartition('.')[2]}\b", re.MULTILINE)
        sources = self._all_sources()
        return sources is None or any(named.search(source) or AFFECTS_IMPORTS.search(source) for source in sources)


def late_import(modules: "list[str]", entry_files: "list[str]", folders: "list[str]") -> "str | None":
    """Why the job must import the modules itself, if it must."""
    try:
        code = Code(entry_files, folders)
        late = next(filter(code.may_act_before, modules), None)
    except (OSError, SyntaxError, ValueError):
        return "its code could not be read ahead"
    return late and f"some of its code runs before it imports {late}"


def warn_of_late_changes(modules: "list[str]", warn: "Callable[[str], None]") -> None:
    """For what the text does not show: says what has changed by the job's own import of a module."""
    variables, path, plain_import = os.environ.copy(), sys.path[:], builtins.__import__
    awaited = set(modules)

    def watching_import(name: str, *arguments: "Any", **named: "Any") -> "Any":
        for module in [module for module in awaited if f"{name}.".startswith(f"{module}.")]:
            awaited.discard(module)
            if not awaited and builtins.__import__ is watching_import:
                builtins.__import__ = plain_import
            changed = {key for key, _ in variables.items() ^ os.environ.copy().items()}
            late = sorted(key for key in changed if not key.startswith(("GPU_BROKER_", "CUDA_VISIBLE_DEVICES")))
            late += ["sys.path"] if sys.path[: len(path)] != path else []
            if late:
                warn(
                    f"{', '.join(late)} changed before the job's import of {module}, which was preloaded without that."
                )
        return plain_import(name, *arguments, **named)

    builtins.__import__ = watching_import
