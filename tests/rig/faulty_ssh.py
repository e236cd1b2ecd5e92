#!/usr/bin/python3
"""Stands in front of the real ssh, and strikes once at a chosen step of the protocol.

$HOME/fault.json: {"pid": the broker, "op": a request, "when": "before" or "after", "victim": "broker" or "ssh"}, or
{"after_bytes": n} to cut a transfer. Every channel's traffic is counted in $HOME/traffic.
"""

import json
import os
import select
import signal
import subprocess
import sys

FAULT = os.path.expanduser("~/fault.json")
if sys.argv[-1] != "-s":
    os.execv("/usr/bin/ssh", ["ssh", *sys.argv[1:]])
ssh = subprocess.Popen(["/usr/bin/ssh", *sys.argv[1:]], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
traffic = open(os.path.expanduser("~/traffic"), "a", buffering=1)


def planned():
    try:
        with open(FAULT) as file:
            fault = json.load(file)
    except (OSError, ValueError):
        return {}
    return fault if fault.get("pid", os.getppid()) == os.getppid() else {}


def strike(fault):
    os.unlink(FAULT)
    if fault.get("victim") == "broker":
        os.killpg(fault["pid"], signal.SIGKILL)
    ssh.kill()
    sys.exit(255)


def forward(fd, data):
    while data:
        data = data[os.write(fd, data) :]


armed, total = None, 0
while True:
    source = select.select([0, ssh.stdout.fileno()], [], [])[0][0]
    data = os.read(source, 65536)
    if not data:
        sys.exit(255)
    total += len(data)
    print(len(data), file=traffic)
    fault = planned()
    if total > fault.get("after_bytes", float("inf")):
        strike(fault)
    if source == 0 and f'"op":"{fault.get("op")}"'.encode() in data:
        armed = fault
        if fault["when"] == "before":
            strike(fault)
    elif source != 0 and armed:
        strike(armed)
    forward(1 if source else ssh.stdin.fileno(), data)
