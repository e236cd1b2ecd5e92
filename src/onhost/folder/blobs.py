"""The files of code snapshots, each kept once under the hash of its content."""

from __future__ import annotations

import hashlib
import os

from ..files import write_atomic
from ..host import Host
from ..wire import Call


def missing_blobs(host: Host, call: Call) -> list[str]:
    missing = []
    for digest in call.args["hashes"]:
        try:
            os.chmod(host.path("blobs", digest), 0o644)  # Renews the ctime, which keeps pruning away.
        except FileNotFoundError:
            missing.append(digest)
    return missing


def put_blob(host: Host, data: bytes) -> str:
    """Returns its path."""
    os.makedirs(host.path("blobs"), exist_ok=True)
    path = host.path("blobs", hashlib.sha256(data).hexdigest())
    write_atomic(path, data, 0o644)
    return path


def put_blobs(host: Host, call: Call) -> None:
    offset = 0
    for size in call.args["sizes"]:
        put_blob(host, call.body[offset : offset + size])
        offset += size
