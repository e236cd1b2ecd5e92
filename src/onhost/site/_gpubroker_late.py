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

# For a sitecustomize.py, which seldom consists of imports alone.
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
# Calls and decorators that change nothing which an import could see.
HARMLESS_CALL = re.compile(
    r"print|(time\.)?(time|perf_counter|monotonic)|os\.(getpid|getcwd|getenv|environ\.get|path\.\w+)"
    r"|logging\.getLogger|(dataclasses\.)?(dataclass|field)|property|staticmethod|classmethod"
)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
PLAIN_STATEMENTS = (*FUNCTIONS, ast.ClassDef, ast.Pass, ast.Expr, ast.Assign, ast.AnnAssign)


def files_of(module: str, folders: "list[str]") -> "list[str]":
    """The files in these folders that an import of the module runs."""
    parts = module.split(".")
    stems = [os.path.join(folder, *parts[: depth + 1]) for folder in folders for depth in range(len(parts))]
    return [path for stem in stems for path in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(path)]


def _is_inert(node: ast.AST) -> bool:
    """Whether running it only reads things and gives them names."""
    if isinstance(node, ast.stmt) and not isinstance(node, PLAIN_STATEMENTS):
        return False
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return False
    decorators = [each for each in getattr(node, "decorator_list", []) if not isinstance(each, ast.Call)]
    called = [node.func] if isinstance(node, ast.Call) else decorators
    if not all(HARMLESS_CALL.fullmatch(ast.unparse(each)) for each in called):
        return False
    parts = [node.args, *node.decorator_list] if isinstance(node, FUNCTIONS) else ast.iter_child_nodes(node)
    return all(map(_is_inert, parts))


class FirstImports:
    """What a job imports before its first statement that does anything else. `folders` hold the project's modules."""

    def __init__(self, entry_files: "list[str]", folders: "list[str]") -> None:
        self.folders = folders
        # Each ends in a dot.
        self.names: set[str] = set()
        self.visited: set[str] = set()
        all(map(self._follow_file, entry_files))

    def _follow_import(self, statement: "ast.Import | ast.ImportFrom", file: str) -> bool:
        parent, dots = (statement.module, statement.level) if isinstance(statement, ast.ImportFrom) else (None, 0)
        folders = [os.path.normpath(os.path.join(file, *[".."] * dots))] if dots else self.folders
        for alias in statement.names:
            name = f"{parent}.{alias.name}" if parent else alias.name
            if not all(map(self._follow_file, files_of(name, folders))):
                return False
            if not dots:
                self.names.add(f"{name}.")
        return True

    def _follow_file(self, file: str) -> bool:
        """Goes through the file in the order in which it runs. False at a statement that does something else."""
        if file in self.visited:
            return True
        self.visited.add(file)
        with open(file, "rb") as opened:
            statements = ast.parse(opened.read()).body
        return all(
            self._follow_import(each, file) if isinstance(each, (ast.Import, ast.ImportFrom)) else _is_inert(each)
            for each in statements
        )


def late_import(modules: "list[str]", entry_files: "list[str]", folders: "list[str]") -> "str | None":
    """Why the job must start without the modules, if it must."""
    try:
        names = FirstImports(entry_files, folders).names
    except (OSError, SyntaxError, ValueError, RecursionError):
        return "its code could not be read ahead"
    late = [module for module in modules if not any(name.startswith(f"{module}.") for name in names)]
    return f"it does not import {late[0]} before its other code" if late else None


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
