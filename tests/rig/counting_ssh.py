#!/usr/bin/python3
"""Stands in front of the real ssh, and lets a broker's requests through only in the round trips that a test names.

$HOME/trips.json: {"pid": the broker, "trips": for each round trip, the requests that it must have}. Requests are
held back until the next trip is complete, and for good after the last. A broker that needs one more round trip hangs,
however fast the machine is. What is held back is listed in $HOME/held.
"""

import json
import os
import re
import select
import subprocess
import sys

PLAN = os.path.expanduser("~/trips.json")
if sys.argv[-1] != "-s":
    os.execv("/usr/bin/ssh", ["ssh", *sys.argv[1:]])
ssh = subprocess.Popen(["/usr/bin/ssh", *sys.argv[1:]], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def forward(fd, data):
    while data:
        data = data[os.write(fd, data) :]


def is_released(held):
    try:
        with open(PLAN) as file:
            plan = json.load(file)
    except FileNotFoundError:
        return True
    if plan["pid"] != os.getppid():
        return False
    ops = [op.decode() for op in re.findall(rb'"op":"(\w+)"', held)]
    with open(os.path.expanduser("~/held"), "w") as file:
        file.write(" ".join(ops))
    if not plan["trips"] or not all(set(wanted.split("|")) & set(ops) for wanted in plan["trips"][0]):
        return False
    with open(f"{PLAN}.new", "w") as file:
        json.dump({**plan, "trips": plan["trips"][1:]}, file)
    os.rename(f"{PLAN}.new", PLAN)
    return True


held = b""
while True:
    for source in select.select([0, ssh.stdout.fileno()], [], [], 0.05 if held else None)[0]:
        data = os.read(source, 65536)
        if not data:
            sys.exit(255)
        if source == 0:
            held += data
        else:
            forward(1, data)
    if held and is_released(held):
        forward(ssh.stdin.fileno(), held)
        held = b""
