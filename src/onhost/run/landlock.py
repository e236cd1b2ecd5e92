"""Kernel confinement of writes, for a process and all that it starts."""

from __future__ import annotations

import os
import struct

from .. import libc

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
QUERY_VERSION = 1
RULE_PATH_BENEATH = 1

WRITE_FILE = 1 << 1
REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
REFER = 1 << 13
TRUNCATE = 1 << 14


def _version() -> int:
    try:
        return libc.syscall(CREATE_RULESET, None, 0, QUERY_VERSION)
    except OSError:
        return 0


def confinement() -> str:
    # Version 1 refuses every rename between folders, which breaks checkpointing.
    return "kernel" if _version() >= 2 else "python"


def make_ruleset(writable: list[str]) -> int:
    on_files = WRITE_FILE | (TRUNCATE if _version() >= 3 else 0)
    on_folders = on_files | REMOVE_AND_MAKE | REFER
    ruleset = libc.syscall(CREATE_RULESET, struct.pack("Q", on_folders), 8, 0)
    for path in writable:
        fd = os.open(path, os.O_PATH)
        rights = on_folders if os.path.isdir(path) else on_files
        libc.syscall(ADD_RULE, ruleset, RULE_PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
        os.close(fd)
    return ruleset


def confine(writable: list[str]) -> None:
    ruleset = make_ruleset(writable)
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.syscall(RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
