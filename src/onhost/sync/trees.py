"""For runs that are not jobs, a snapshot is a tree of hard links to its blobs.

The guard keeps runs from writing there. A read-only mode would also spread to every copy that a run makes.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
import sys

from .. import scan as scanner
from ..files import below, discard, draft_name, encode, read_json, remove, write_atomic
from ..folder.blobs import put_blob
from ..folder.layouts import snapshot_gone
from ..host import PACKAGE, Host
from ..modules import under_modules
from ..wire import Call, Json, Refusal


def has_tree(host: Host, call: Call) -> bool:
    try:
        os.utime(host.path("trees", call.args["key"]))
    except FileNotFoundError:
        return False
    return True


def _place(blob: str, path: str, executable: bool) -> None:
    if not executable:
        try:
            os.link(blob, path)
            return
        except OSError:
            pass  # No hard links on this file system, or too many to one file.
    shutil.copyfile(blob, path)
    os.chmod(path, 0o755 if executable else 0o644)


def build_tree(host: Host, call: Call) -> None:
    tree = host.path("trees", call.args["key"])
    draft = draft_name(tree)
    folders: set[str] = set()

    def path_of(relative: str) -> str:
        path = below(draft, relative)
        if os.path.dirname(path) not in folders:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            folders.add(os.path.dirname(path))
        return path

    try:
        os.makedirs(draft)
        for relative, digest, executable in call.args["files"]:
            _place(host.path("blobs", digest), path_of(relative), executable)
        for relative, target in call.args["links"]:
            os.symlink(target, path_of(relative))
        os.rename(draft, tree)
    except OSError:
        remove(draft)
        if not os.path.isdir(tree):
            raise


def find_python(_host: Host, call: Call) -> str:
    """The first candidate that exists. Links are not followed, because a virtual environment is one."""
    for candidate in call.args["candidates"]:
        found = shutil.which(os.path.expanduser(candidate))
        if found:
            return os.path.abspath(str(found))
    hint = 'Set python = "/path/to/python" in the policy, at the top or for this host.'
    raise Refusal("PYTHON_UNAVAILABLE", f"the interpreter {call.args['candidates'][-1]} does not exist", hint)


def _scan_in_other_python(python: str, script: str, modules: list[str] | None) -> Json:
    command = [python, "-I", "-S", os.path.join(PACKAGE, "scan.py"), script]
    done = subprocess.run(under_modules(modules, command), capture_output=True, timeout=120)
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()[-500:]
        raise Refusal("PYTHON_UNAVAILABLE", f"{python} does not run: {said}", "Name a Python 3.9+ in the policy.")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def scan(host: Host, call: Call) -> Json:
    """Scans a script under the job's own interpreter, whose grammar may be newer than the helper's.

    A body is the script, for a request that does not wait for the snapshot to arrive.
    """
    python, digest, modules = call.args["python"], call.args["hash"], call.args.get("modules")
    # Environments that were made from one Python have its grammar.
    version = f"{PACKAGE} {os.path.realpath(python)} {os.stat(python).st_mtime_ns} {digest}"
    cache = host.path("scans", hashlib.sha256(version.encode()).hexdigest())
    findings = read_json(cache)
    if findings is None:
        script = put_blob(host, call.body) if call.body else host.path("blobs", digest)
        if not os.path.exists(script):
            discard(host.path("layouts", call.args["key"]))
            raise snapshot_gone()
        is_own_python = os.path.samefile(python, sys.executable) and not modules
        findings = scanner.main(script) if is_own_python else _scan_in_other_python(python, script, modules)
        os.makedirs(host.path("scans"), exist_ok=True)
        write_atomic(cache, encode(findings))
    return findings
