"""Frames on the channel: two big-endian lengths, a JSON header, then raw bytes."""

from __future__ import annotations

import errno
import json
import os
import select
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]
LENGTHS = struct.Struct(">II")
# The id of a call that the helper makes to itself. The broker hears nothing of it.
NO_REQUEST = 0


class Pause(NamedTuple):
    """What an op yields to wait: for this long, or until one of the poll `events` happens on `fd`."""

    seconds: float
    fd: int | None
    events: int = select.POLLIN


class Refusal(Exception):
    """A failure that the broker reports as it is, under one of its error codes."""

    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(message)
        self.code = code
        self.hint = hint


def describe(error: BaseException) -> Json:
    if isinstance(error, Refusal):
        return {"code": error.code, "message": str(error), "hint": error.hint}
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return {"code": "DISK_FULL", "message": str(error), "hint": "Free some space on the host, then try again."}
    if isinstance(error, OSError) and error.errno == errno.EROFS:
        hint = "The disk is read-only, as after a disk error. Ask the host's administrator, or use another host."
        return {"code": "HOST_ERROR", "message": str(error), "hint": hint}
    if isinstance(error, OSError):
        hint = "Check that the path exists on the host and that the login may use it."
        return {"code": "HOST_ERROR", "message": str(error), "hint": hint}
    return {"code": "INTERNAL_ERROR", "message": repr(error), "hint": "This is a fault in gpubroker. Please report it."}


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def send(fd: int, header: Json, body: bytes = b"") -> None:
    text = json.dumps(header, separators=(",", ":")).encode()
    head = LENGTHS.pack(len(text), len(body)) + text
    if len(body) < 65536:
        write_all(fd, head + body)
    else:
        write_all(fd, head)
        write_all(fd, body)


def take_frame(buffer: bytearray) -> tuple[Json, bytes] | None:
    """Removes and returns the first frame, once all of it has arrived."""
    if len(buffer) < LENGTHS.size:
        return None
    header_size, body_size = LENGTHS.unpack_from(buffer)
    body_start = LENGTHS.size + header_size
    end = body_start + body_size
    if len(buffer) < end:
        return None
    frame = json.loads(buffer[LENGTHS.size : body_start]), bytes(buffer[body_start:end])
    del buffer[:end]
    return frame


class Call:
    """One request, answered at most once."""

    def __init__(self, header: Json, body: bytes) -> None:
        self.id: int = header["id"]
        self.op: str = header["op"]
        self.args: Json = header["args"]
        self.body = body
        # For an answer that is paced by its reader: how many more bytes of it the broker has room for.
        self.credit: int = header.get("credit", 0)
        # How long such a reader may read nothing.
        self.stall_sec: int = header.get("stall_sec", 0)
        self.fd = 1
        self.answered = False
        # Slow work that the answer does not depend on. It is done once the answer has gone.
        self.afterwards: list[Callable[[], None]] = []
        # What one inner call has found out, so that the next need not.
        self.findings: Json = {}

    def inner(self, args: Json) -> Call:
        """The call for another op, whose result becomes part of this one's answer."""
        inner = Call({"id": self.id, "op": self.op, "args": args}, b"")
        inner.afterwards, inner.findings = self.afterwards, self.findings
        return inner

    def emit(self, body: bytes) -> None:
        """Sends a piece of a streamed answer. An empty one only shows that the helper is still working."""
        send(self.fd, {"id": self.id, "more": True}, body)

    def reply(self, result: object, body: bytes = b"") -> None:
        self._answer({"result": result}, body)

    def fail(self, error: BaseException) -> None:
        self._answer({"error": describe(error)}, b"")

    def _answer(self, fields: Json, body: bytes) -> None:
        if self.answered or (self.id == NO_REQUEST and self.fd == 1):
            return
        self.answered = True
        try:
            send(self.fd, {"id": self.id, **fields}, body)
        except BrokenPipeError:
            pass  # The broker is gone. What was started goes on without it.
        if self.fd != 1:
            os.close(self.fd)
