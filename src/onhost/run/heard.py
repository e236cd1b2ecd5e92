"""Tells whether a job's script was told to end by someone else, which its exit status does not show if it handles that.

Python writes the number of each signal that it handles to a file in the run's directory. `site/_gpubroker_heard.py`
sets that up, in the main process only.
"""

from __future__ import annotations

import signal
import time
from contextlib import suppress

from ..files import size_of
from ..wire import Json
from .rundir import Run

# A script that works on for longer than this and its grace has not taken the signal for its end.
MIN_ANSWER_SEC = 60
# In the file, it stands before a signal that the script has sent to itself.
OWN_MARK = 0


class HeardSignals:
    def __init__(self, run: Run, spec: Json, path: str) -> None:
        self.run = run
        self.path = path
        self.ending = {signal.SIGTERM, signal.SIGHUP, signal.Signals[f"SIG{spec.get('checkpoint_signal', 'TERM')}"]}
        self.answer_sec: float = max(spec.get("grace_sec", 0), MIN_ANSWER_SEC)
        self.offset = 0
        self.last: int | None = None
        self.heard_at: float | None = None

    def look(self) -> None:
        if size_of(self.path) <= self.offset:
            return
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(self.offset)
            numbers = file.read()
            self.offset += len(numbers)
            for number in numbers:
                if number in self.ending and self.last != OWN_MARK:
                    self.heard_at = time.monotonic()
                self.last = number

    def was_told_to_end(self) -> bool:
        """For a script that has just exited."""
        self.look()
        if time.time() - (self.run.number("signalled_at") or 0) < self.answer_sec:
            return True
        return self.heard_at is not None and time.monotonic() - self.heard_at < self.answer_sec
