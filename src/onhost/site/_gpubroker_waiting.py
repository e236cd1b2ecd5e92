"""A Python that is started ahead of its job. It waits, becomes the job's process, and runs the script.

Where its head start could make any difference to the job, it replaces itself with the job's real command instead.
`onhost/run/interpreter.py` is the other side. Annotations are quoted as in the guard.
"""

import _socket
import marshal
import os
import site
import sys
from _frozen_importlib_external import SourceFileLoader

import _gpubroker_preload

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ROOM = b"GPU_BROKER_ROOM"
PR_SET_NO_NEW_PRIVS, LANDLOCK_RESTRICT_SELF = 38, 446
MAX_DESCRIPTORS = 8
IS_WRAPPER = "its Python is a program that starts another"
# These differ from job to job, or from login to login, and Python does not read them at its start.
OF_ONE_JOB = (b"GPU_BROKER_", b"CUDA_VISIBLE_DEVICES", b"PWD", b"OLDPWD", b"SSH_C", b"XDG_SESSION_", b"PYTHONPATH")
SHELL_BOOKKEEPING = {b"_", b"SHLVL"}


def _receive(channel: "_socket.socket") -> "tuple[Any, list[int]]":
    """The supervisor's one message, and the descriptors that came with it. Exits if it has gone without one."""
    data, extras, _, _ = channel.recvmsg(1 << 16, _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS))
    while more := channel.recv(1 << 16):
        data += more
    try:
        return marshal.loads(data), list(memoryview(extras[0][2]).cast("i"))
    except (EOFError, ValueError, IndexError):
        sys.exit()  # Libraries remove their own files at a normal exit.


def _take_place(order: "Any", descriptors: "list[int]", libc: "Any") -> None:
    """Takes the job's log, folder and confinement. The descriptors that are left over are the job's to keep."""
    log = descriptors.pop(0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.symlink(*order["main_note"])
    os.chdir(order["cwd"])
    if order["is_confined"]:
        ruleset = descriptors.pop(0)
        if libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0):
            raise OSError("the job could not be confined")
        os.close(ruleset)


def _show_in_proc(argv: "list[bytes]", first_env: "list[bytes]", changed: "set[bytes]") -> None:
    """Makes `ps` and /proc show the job's command and variables. Unchanged ones stay, as C code may point at them."""
    with open("/proc/self/stat", "rb") as file:
        argv_start, argv_end, env_start, _ = map(int, file.read().rpartition(b")")[2].split()[45:49])
    added = b"".join(name + b"=" + os.environb[name] + b"\0" for name in changed if name in os.environb)
    with open("/proc/self/mem", "r+b", buffering=0) as memory:

        def write(text: bytes, size: int, address: int) -> None:
            os.pwrite(memory.fileno(), text[:size].ljust(size, b"\0"), address)

        write(b"\0".join(argv), argv_end - argv_start - 1, argv_start)
        for entry in first_env:
            name = entry.partition(b"=")[0]
            if name in changed:
                write(added if name == ROOM else b"", len(entry), env_start)
            env_start += len(entry) + 1


def _search_path(argv: "list[str]", env: "dict[bytes, bytes]") -> "tuple[list[str], list[str]]":
    """What Python would put first in sys.path for this command, and what it would take from PYTHONPATH."""
    first = os.getcwd() if argv[1] == "-m" else os.path.dirname(os.path.realpath(argv[1]))
    named = [os.path.abspath(os.fsdecode(entry)) for entry in env[b"PYTHONPATH"].split(b":")]
    return [] if getattr(sys.flags, "safe_path", False) else [first], named


def _is_plain_command(argv: "list[str]", python: str) -> bool:
    is_script = len(argv) > 1 and argv[1].endswith(".py") and os.access(argv[1], os.R_OK)
    return argv[0] == python and (is_script or (len(argv) > 2 and argv[1] == "-m"))


def _why_start_anew(
    ahead: "_gpubroker_preload.Preloaded", argv: "list[str]", folders: "list[str]", changed: "set[bytes]"
) -> "str | None":
    """None if the job gets the same in this process as in a new one."""
    if others := sorted(name for name in changed - SHELL_BOOKKEEPING if not name.startswith(OF_ONE_JOB)):
        return f"its {os.fsdecode(others[0])} differs from the last job's"
    why = ahead.why_wrong_for(folders, changed)
    if why or not ahead.modules:
        return why
    from _gpubroker_late import AFFECTS_IMPORTS, files_of, late_import
    from _gpubroker_paths import installed_folders

    for file in files_of("sitecustomize", folders + sys.path[1:]):
        with open(file, errors="replace") as opened:
            if AFFECTS_IMPORTS.search(opened.read()):
                return "a sitecustomize.py must run before the import"
    *checkouts, trees = ahead.checkouts
    folders = folders + installed_folders([checkout[:-1] for checkout in checkouts], os.getcwd(), trees)
    entry_files = files_of(f"{argv[2]}.__main__", folders) if argv[1] == "-m" else [os.path.abspath(argv[1])]
    return late_import(ahead.modules, entry_files, folders)


def _warn(note: bytes, text: str) -> None:
    """The first such text becomes a warning of the job."""
    try:
        os.symlink(text[:300], note)
    except OSError:
        pass


def _script_runner(argv: "list[str]") -> "Callable[[], object]":
    """Sets `__main__` up as Python would for this command."""
    sys.argv[:] = ["-m", *argv[3:]] if argv[1] == "-m" else argv[1:]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = argv
    if argv[1] == "-m":
        import runpy

        return lambda: runpy._run_module_as_main(argv[2])  # type: ignore[attr-defined]
    path, names = os.path.join(os.getcwd(), argv[1]), vars(sys.modules["__main__"])
    names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with open(path, "rb") as file:
        source = file.read()
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), names)


def _hide_own_frames(error: BaseException) -> None:
    """Python goes on to report the error and to exit as usual, with a traceback that begins in the script."""
    frames, report = error.__traceback__, sys.excepthook
    kept = []
    while frames:
        if frames.tb_frame.f_globals.get("__name__") not in (__name__, "_gpubroker_late"):
            kept.append(frames)
        frames = frames.tb_next
    for entry in reversed(kept):
        entry.tb_next, frames = frames, entry
    sys.excepthook = lambda kind, value, _: report(kind, value.with_traceback(frames), frames)


def _await_job() -> "Callable[[], object]":
    """Returns only if the script can run in this process."""
    descriptor, python, modules, *checkouts = sys.argv[1:-1]
    channel = _socket.socket(fileno=int(descriptor))
    channel.setblocking(True)
    sys.path[:] = filter(None, sys.path)
    with open("/proc/self/environ", "rb") as file:
        first_env = file.read().split(b"\0")[:-1]
    own_env = dict(entry.partition(b"=")[::2] for entry in first_env)
    ahead = _gpubroker_preload.Preloaded(checkouts, lambda fault: channel.send(fault.encode(errors="replace")))
    if not os.path.samefile(python, "/proc/self/exe"):
        ahead.give_up(IS_WRAPPER)
    cores = os.sched_getaffinity(0)
    libc = ahead.load(modules.split())
    channel.send(b"ready")

    order, descriptors = _receive(channel)
    channel.close()
    said = os.pread(2, 1 << 16, 0)
    argv, env = list(map(os.fsdecode, order["argv"])), order["env"]
    try:
        _take_place(order, descriptors, libc)
        changed = {name for name, _ in env.items() ^ own_env.items()}
        first, named = _search_path(argv, env) if _is_plain_command(argv, python) else ([], [])
        why = (
            _why_start_anew(ahead, argv, first + named[1:], changed) if named else "it is not a plain script or module"
        )
        if why:
            if ahead.modules:
                _warn(order["warning_note"], f"The job started without the policy's preload, because {why}.")
            for number in order["default_signals"]:
                libc.signal(number, 0)
            os.sched_setaffinity(0, cores)  # With OMP_PROC_BIND, an import binds the process to one core.
            os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(2, f"gpubroker: could not start {argv[0]}: {error}\n".encode(errors="replace"))
        os._exit(127)

    os.write(2, said)
    for name in changed:
        if name in env:
            os.environb[name] = env[name]
        else:
            os.environb.pop(name, None)
    try:
        _show_in_proc(order["argv"], first_env, changed)
    except OSError:
        pass  # Some kernels let no process write its own memory this way.
    sys.path[:] = dict.fromkeys(named + sys.path)
    del sys.modules["sitecustomize"]
    site.execsitecustomize()  # This time it installs the guard.
    sys.path[:0] = first
    if "multiprocessing.process" in sys.modules:
        vars(sys.modules["multiprocessing.process"])["ORIGINAL_DIR"] = os.getcwd()
    if ahead.modules:
        sys.modules["_gpubroker_late"].warn_of_late_changes(
            ahead.modules, lambda text: _warn(order["warning_note"], text)
        )
    return _script_runner(argv)


def main() -> None:
    run_script = _await_job()
    try:
        run_script()
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_own_frames(error)
        raise
