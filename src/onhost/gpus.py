"""Raw readings of the host's GPUs and their processes. The broker does the parsing."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Generator

from . import procs
from .files import names_in, read_text
from .host import PACKAGE, Host, user_name
from .run import lease
from .wire import Call, Json, Pause, Refusal

# WSL2 and container runtimes keep nvidia-smi in folders that an SSH login has no PATH to.
EXTRA_FOLDERS = ["/usr/lib/wsl/lib", "/usr/local/nvidia/bin", "/usr/bin"]


def find_nvidia_smi() -> str | None:
    return shutil.which("nvidia-smi", path=os.pathsep.join([os.environ.get("PATH", ""), *EXTRA_FOLDERS]))


def _command(host: Host) -> list[str]:
    simulated = host.config["simulated_gpus"]
    if simulated:
        return ["sh", os.path.join(PACKAGE, "simulated_smi.sh"), simulated]
    found = find_nvidia_smi()
    if not found:
        raise Refusal(
            "GPU_UNAVAILABLE",
            "nvidia-smi is not installed",
            "Install the NVIDIA driver or use another host. A job with gpu_count 0 needs no GPU.",
        )
    return [found]


def _await_lock(host: Host, give_up: float) -> Generator[Pause, None, socket.socket]:
    name, next_thaw = f"nvidia-smi {host.state}", time.monotonic() + 1
    while not (lock := procs.claim_name(name)):
        if time.monotonic() > give_up:
            raise TimeoutError
        if time.monotonic() > next_thaw:
            next_thaw = time.monotonic() + 1
            procs.thaw_claimant(name)
        yield Pause(0.005, None)
    return lock


def _spawn(command: list[str], lock: socket.socket) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, pass_fds=[lock.fileno()]
    )


def _await_output(child: subprocess.Popen[bytes], give_up: float) -> Generator[Pause, None, Json]:
    assert child.stdout
    fd, text = child.stdout.fileno(), b""
    os.set_blocking(fd, False)
    while time.monotonic() < give_up:
        try:
            chunk = os.read(fd, 65536)
        except BlockingIOError:
            yield Pause(give_up - time.monotonic(), fd)
            continue
        text += chunk
        if not chunk and child.poll() is not None:
            return {"text": text.decode(errors="replace"), "exit_code": child.returncode}
        if not chunk:
            yield Pause(0.001, None)
    raise TimeoutError


def nvidia_smi(host: Host, call: Call) -> Generator[Pause, None, Json]:
    """Also has the leases of the GPUs in `uuids`, as they are afterwards."""
    command, give_up = _command(host), time.monotonic() + call.args["timeout_sec"]
    children, outputs = [], []
    try:
        # A hung nvidia-smi cannot be killed. It inherits this lock, so no others pile up behind it.
        with (yield from _await_lock(host, give_up)) as lock:
            for query in call.args["queries"]:
                children.append(_spawn([*command, *query], lock))
        for child in children:
            outputs.append((yield from _await_output(child, give_up)))
    except TimeoutError:
        hint = "The driver is hung; the host may need a reboot."
        raise Refusal("GPU_UNAVAILABLE", "nvidia-smi does not answer", hint) from None
    finally:
        for child in children:
            child.kill()
            assert child.stdout
            child.stdout.close()
    memory = {line.split(":")[0]: int(line.split()[1]) for line in read_text("/proc/meminfo").splitlines()[:3]}
    return {
        "outputs": outputs,
        "load_avg": os.getloadavg()[0],
        "memory_kib": memory,
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "holders": leases(host, call),
    }


def leases(_host: Host, call: Call) -> dict[str, Json]:
    found = lease.holders(call.args["uuids"])
    for holder in [each for first in found.values() for each in [first, *first.get("shares", [])]]:
        try:
            holder["heartbeat_age_sec"] = time.time() - os.stat(f"{holder.get('folder')}/heartbeat").st_mtime
        except OSError:
            holder["heartbeat_age_sec"] = None
    return found


def _uses_gpu(pid: int) -> bool:
    try:
        fds = names_in(f"/proc/{pid}/fd")
    except PermissionError:
        return False
    for fd in fds:
        try:
            if os.readlink(f"/proc/{pid}/fd/{fd}").startswith(("/dev/nvidia", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost")):
                return True
        except OSError:
            continue
    return False


def _in_first_pid_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"
    except OSError:
        return False


def describe_process(pid: int, run_ids: list[str]) -> Json | None:
    found = procs.stat(pid)
    uids = [line.split()[1] for line in read_text(f"/proc/{pid}/status").splitlines() if line.startswith("Uid:")]
    if found is None or not uids:
        return None
    run_id = next((run_id for run_id in run_ids if procs.member_test(run_id)(pid)), None)
    return {
        **procs.identity(pid),
        "ppid": found.parent,
        "pgid": found.group,
        "owner": user_name(int(uids[0])),
        "command": read_text(f"/proc/{pid}/cmdline").rstrip("\0").replace("\0", " ")[:4096],
        "run_id": run_id,
        # In a container nvidia-smi may print the outer host's pids, which name other processes here.
        "same_as_listed": _in_first_pid_namespace() or run_id is not None or _uses_gpu(pid),
    }


def processes(_host: Host, call: Call) -> list[Json]:
    described = (describe_process(pid, call.args["run_ids"]) for pid in call.args["pids"])
    return [process for process in described if process]


def signal_process(_host: Host, call: Call) -> bool:
    process = call.args["process"]
    return procs.is_alive(process) and procs.send_signal(process["pid"], process["start_time"], call.args["signal"])
