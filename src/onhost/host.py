"""This host's own folder, and the facts about it that a broker needs first."""

from __future__ import annotations

import os
import pwd
import time
from contextlib import suppress

from .files import below, read_text, touch
from .wire import Call, Json

PACKAGE = os.path.dirname(os.path.abspath(__file__))


class Host:
    def __init__(self, state: str, config: Json) -> None:
        self.state = state
        self.config = config
        self.active_at = float("-inf")
        for name in ("runs", "active"):
            os.makedirs(self.path(name), exist_ok=True)

    def note_activity(self) -> None:
        """A rented instance that is moving files, or being set up, is not idle."""
        if time.monotonic() - self.active_at > 0.5:
            self.active_at = time.monotonic()
            with suppress(OSError):
                touch(self.path("activity"))

    def path(self, *parts: str) -> str:
        return below(self.state, "/".join(parts))


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def hello(host: Host, _call: Call) -> Json:
    with suppress(OSError):
        os.utime(os.path.dirname(PACKAGE))  # Marks this version of the helper as in use.
    return {"state": host.state, "home": os.path.expanduser("~"), "user": user_name(os.getuid()), "pid": os.getpid()}


def sees(_host: Host, call: Call) -> bool:
    """Whether a marker file that the broker has just written is visible here."""
    return bool(read_text(call.args["path"]) == call.args["content"])
