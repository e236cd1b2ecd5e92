"""The static layer of the guard: prints a script's syntax error or plain shell-outs as JSON."""

from __future__ import annotations

import ast
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator

SHELL_OUT = re.compile(
    r"os\.(system|popen|exec[lv]p?e?|spawn[lv]p?e?|posix_spawnp?)"
    r"|subprocess\.(run|call|check_call|check_output|Popen|getoutput|getstatusoutput)"
    r"|asyncio\.create_subprocess_(exec|shell)|pty\.spawn"
)


def imported_names(tree: ast.AST) -> dict[str, str]:
    """What each name stands for, leaving out names that the script also binds in another way."""
    names, rebound = {}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.split(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            rebound.add(node.name)
        elif isinstance(node, ast.arg):
            rebound.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            rebound.add(node.id)
    return {name: meaning for name, meaning in names.items() if name not in rebound}


def dotted(node: ast.AST, names: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value, names)}.{node.attr}"
    return names.get(node.id, "") if isinstance(node, ast.Name) else ""


def survives_refusal(handler: ast.ExceptHandler) -> bool:
    caught = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)} if handler.type else None
    return caught is None or bool(caught & {"BaseException", "Exception", "OSError", "PermissionError"})


def unguarded_calls(tree: ast.AST) -> Iterator[ast.Call]:
    """Calls outside any `try` that would catch the refusal, such as the usual one around `git rev-parse`."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call):
            yield node
        if isinstance(node, ast.Try) and any(map(survives_refusal, node.handlers)):
            pending.extend([*node.handlers, *node.orelse, *node.finalbody])
        else:
            pending.extend(ast.iter_child_nodes(node))


def scan(path: str) -> dict[str, object]:
    with open(path, "rb") as file:
        source = file.read()
    try:
        compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        found = {"line": getattr(error, "lineno", None) or 1, "message": getattr(error, "msg", str(error))}
        return {"syntax_error": found, "shell_outs": []}
    tree = ast.parse(source)
    names = imported_names(tree)
    calls = sorted((call.lineno, dotted(call.func, names)) for call in unguarded_calls(tree))
    shell_outs = [{"line": line, "call": name} for line, name in calls if SHELL_OUT.fullmatch(name)]
    return {"syntax_error": None, "shell_outs": shell_outs[:20]}


def _compile_guard() -> None:
    """Jobs cannot write byte code for the guard, and compiling it at every start would slow each launch."""
    folder = os.path.join(os.path.dirname(__file__), "site")
    if not os.path.exists(f"{folder}/__pycache__/sitecustomize.{sys.implementation.cache_tag}.pyc"):
        import compileall

        compileall.compile_dir(folder, quiet=2)


def main(path: str) -> dict[str, object]:
    warnings.simplefilter("ignore")
    _compile_guard()
    return scan(path)


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
