"""Small file operations that stay correct when the process dies halfway."""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress

from .wire import Json, Refusal


def draft_name(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:100]}.{os.urandom(6).hex()}.tmp")


def write_file(path: str, data: bytes, mode: int = 0o600) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)


def write_atomic(path: str, data: bytes, mode: int = 0o600) -> None:
    draft = draft_name(path)
    try:
        write_file(draft, data, mode)
        os.rename(draft, path)
    except OSError:
        remove(draft)
        raise


def write_once(path: str, data: bytes) -> bool:
    """True for exactly one of any number of racing writers, on NFS too."""
    draft = draft_name(path)
    try:
        write_file(draft, data)
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        remove(draft)
    return True


def encode(value: object) -> bytes:
    return json.dumps(value).encode()


def read_json(path: str) -> Json | None:
    try:
        with open(path, "rb") as file:
            value = json.load(file)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def read_text(path: str) -> str:
    """Empty when the file cannot be read, as happens all the time under /proc."""
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def touch(path: str) -> None:
    with open(path, "ab"):
        os.utime(path)


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            os.unlink(path)


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip("/") + "/")


def below(root: str, relative: str) -> str:
    if any(part in ("", ".", "..") for part in relative.split("/")):
        raise Refusal("INVALID_ARGUMENT", f"{relative!r} is not a plain relative path", "Use a path in the project.")
    return os.path.join(root, relative)
