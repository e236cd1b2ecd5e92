"""Has Python write down each signal that the job's main process handles, for the supervisor to read."""

import _signal  # type: ignore[import-not-found]  # `signal` takes longer to import, and every launch would pay for that.
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Far from the numbers that a script's own files get, in case the script closes this one.
DESCRIPTOR = 255
# It stands before a signal that the script has sent to itself. `onhost/run/heard.py` knows it too.
OWN_MARK = b"\0"


def _mark_own_signals(audit_handlers: "dict[str, Callable[..., None]]") -> None:
    main = os.getpid()

    def watch(event: str, own_targets: "tuple[int, ...]") -> None:
        check = audit_handlers.get(event)

        def on_event(target: int, number: int) -> None:
            if check:
                check(target, number)
            is_own = os.getpid() == main and target in own_targets
            if is_own and 0 < number < _signal.NSIG and callable(_signal.getsignal(number)):
                try:
                    os.write(DESCRIPTOR, OWN_MARK)
                except OSError:
                    pass

        audit_handlers[event] = on_event

    watch("os.kill", (main, 0, -main))
    watch("os.killpg", (main, 0))


def record(path: str, audit_handlers: "dict[str, Callable[..., None]]") -> None:
    """`audit_handlers` are the guard's, by event."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600)
        os.dup2(fd, DESCRIPTOR, inheritable=False)
        os.close(fd)
    except OSError:
        return  # A full disk must not keep the script from starting.
    _signal.set_wakeup_fd(DESCRIPTOR, warn_on_full_buffer=False)
    # A script ends its own workers with TERM.
    os.register_at_fork(after_in_child=lambda: _signal.set_wakeup_fd(-1))
    _mark_own_signals(audit_handlers)
