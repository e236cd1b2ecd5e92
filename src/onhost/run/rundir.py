"""A run's directory, which is the whole truth about the run.

spec.json     what to run, without secrets
started.json  the supervisor, the reaper, the GPUs and the deadline
outcome.json  how it ended
home          its outcome and outputs have reached the broker
report/       the job may write here: metrics.jsonl is a link to `metrics`, unless the job has replaced it,
              and `signals` has a byte for each signal that its script has handled
collected.json  its own files have left its working folder
heartbeat, log, metrics, metric_files.json

A note is a link whose target is its value, because a short link needs no free block on a full disk.

stop          asks the run to end; the value is the grace period in seconds
deadline      replaces the first deadline; `grace` likewise says how long its TERM lasts
main          the pid and start time of the main process, noted before it runs anything
status        the main process's wait status
reason        why the supervisor ends the run; `term_sent_at` says when it sent the first signal
warned        why Slurm is about to end the run; `signalled_at` says when it last sent the script another signal
had_time_signal  Slurm has sent its warning of the time limit; `cut_short` says that this was well before the run's own
idle_since    since when every reading of its GPUs has shown them idle
report/preload  what its Python says of a preload that it could not use, or that it used too early
disk_full_at  when a disk that the run writes to was last seen full

While the directory cannot be written, notes and the outcome go to a fallback folder in /dev/shm.
"""

from __future__ import annotations

import errno
import hashlib
import os
import time
from contextlib import suppress

from ..files import below, draft_name, encode, read_json, remove, size_of, stamp_of, touch, write_atomic, write_file
from ..host import Host
from ..wire import Json

FORMAT = 1
OUTCOME_BYTES = 2048
REPORTED_METRICS = "report/metrics.jsonl"
PRELOAD_WARNING = "report/preload"
HEARD_SIGNALS = "report/signals"


class Run:
    def __init__(self, host: Host, run_id: str) -> None:
        self.id = run_id
        self.folder = host.path("runs", run_id)
        self.active_marker = host.path("active", run_id)
        self.fallback = f"/dev/shm/gpubroker-run-{hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:24]}"
        # A cluster's compute nodes do not see the login host's memory.
        self.may_fall_back = host.config.get("role") != "slurm"

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def readable_file(self, name: str) -> str:
        """The path for `log`, `metrics`, `work/PATH` in the working folder, or `output/PATH` in the output folder."""
        kind, _, relative = name.partition("/")
        if kind in ("work", "output"):
            return below(self.spec()["cwd" if kind == "work" else "output_dir"], relative)
        if name == "metrics" and os.path.exists(self.path(REPORTED_METRICS)):
            return self.path(REPORTED_METRICS)
        return below(self.folder, name)

    def exists(self) -> bool:
        return os.path.isdir(self.folder)

    def spec(self) -> Json:
        return read_json(self.path("spec.json")) or {}

    def started(self) -> Json | None:
        return read_json(self.path("started.json"))

    def outcome(self) -> Json | None:
        # The fallback is read first, because it is removed only after the outcome has reached the disk.
        waiting = read_json(f"{self.fallback}/outcome.json") if self._has_fallback() else None
        return waiting or read_json(self.path("outcome.json"))

    def is_concluded(self) -> bool:
        """True once the outcome is on disk."""
        return os.path.exists(self.path("outcome.json"))

    def _has_fallback(self) -> bool:
        try:
            return os.lstat(self.fallback).st_uid == os.getuid()
        except OSError:
            return False

    def _make_fallback(self) -> bool:
        if self.may_fall_back:
            with suppress(OSError):
                os.mkdir(self.fallback, 0o700)
        return self.may_fall_back and self._has_fallback()

    def create(self, files: dict[str, Json], links: dict[str, str]) -> bool:
        """Makes the directory appear whole. True for one caller only, which is why a run starts at most once."""
        draft = draft_name(self.folder)
        try:
            os.mkdir(draft, 0o700)
            for name, value in files.items():
                write_file(os.path.join(draft, name), encode({"format": FORMAT, **value}))
            for name, target in links.items():
                os.symlink(target, os.path.join(draft, name))
            if "outcome.json" not in files:
                # Space for the outcome is set aside now, because a job may fill the disk.
                write_file(os.path.join(draft, "outcome.draft"), b" " * OUTCOME_BYTES)
                touch(self.active_marker)
            os.rename(draft, self.folder)
        except OSError as error:
            remove(draft)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def forbid(self) -> bool:
        """Makes sure that an unknown run can never start. False if it is known."""
        return not self.exists() and self.create({"outcome.json": ending("never_started")}, {})

    def draft_outcome(self, outcome: Json) -> None:
        with open(os.open(self.path("outcome.draft"), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(encode({"format": FORMAT, **outcome}).ljust(OUTCOME_BYTES))

    def publish_outcome(self) -> None:
        os.rename(self.path("outcome.draft"), self.path("outcome.json"))
        remove(self.active_marker)

    def save_outcome(self, outcome: Json) -> bool:
        """False if the outcome has not reached the disk, so that the caller must try again."""
        try:
            if not self.is_concluded():
                self.draft_outcome(outcome)
                self.publish_outcome()
        except OSError:
            with suppress(OSError):
                if self.outcome() is None and self._make_fallback():
                    write_atomic(f"{self.fallback}/outcome.json", encode({"format": FORMAT, **outcome}))
            return False
        if self._has_fallback():
            remove(self.fallback)
        return True

    def set_note(self, name: str, value: str) -> None:
        try:
            _replace_link(self.path(name), value)
        except OSError:
            if not self.exists() or not self._make_fallback():
                raise
            _replace_link(f"{self.fallback}/{name}", value)
            return
        if self._has_fallback():
            remove(f"{self.fallback}/{name}")

    def note(self, name: str) -> str | None:
        for folder in [self.fallback, self.folder] if self._has_fallback() else [self.folder]:
            with suppress(OSError):
                return os.readlink(f"{folder}/{name}")
        return None

    def set_number(self, name: str, value: float) -> None:
        self.set_note(name, repr(value))

    def number(self, name: str) -> float | None:
        try:
            return float(self.note(name) or "")
        except ValueError:
            return None

    def deadline(self, started: Json) -> float | None:
        return self.number("deadline") or started.get("deadline")

    def beat(self) -> None:
        with suppress(OSError):
            touch(self.path("heartbeat"))

    def report(self, started: Json | None, outcome: Json | None) -> Json:
        # The list of files can be long, and only this host needs it.
        started = started and {key: value for key, value in started.items() if key != "earlier_metric_files"}
        if started and (warning := self.note(PRELOAD_WARNING)):
            started["preload_warning"] = warning
        sizes: Json = {"log_size": size_of(self.path("log")), "metrics_size": 0, "metrics_stamp": ""}
        with suppress(OSError):
            metrics = os.stat(self.readable_file("metrics"))
            sizes.update(metrics_size=metrics.st_size, metrics_stamp=stamp_of(metrics))
        if outcome:
            return {"id": self.id, "state": "over", "started": started, "outcome": outcome, **sizes}
        return {
            "id": self.id,
            "state": "alive",
            "started": started,
            "age_sec": time.time() - (started or {}).get("started_at", time.time()),
            "stopping": self.number("stop") is not None,
            "deadline": self.deadline(started or {}),
            "idle_since": self.number("idle_since"),
            **sizes,
        }


def _replace_link(path: str, target: str) -> None:
    draft = draft_name(path)
    os.symlink(target, draft)
    os.rename(draft, path)


def ending(reason: str, status: int | None = None, **more: object) -> Json:
    """`status` is the main process's wait status, where it is known."""
    code = None if status is None else os.waitstatus_to_exitcode(status)
    return {
        "reason": reason,
        "exit_code": code if code is not None and code >= 0 else None,
        "signal": -code if code is not None and code < 0 else None,
        "ended_at": time.time(),
        **more,
    }
