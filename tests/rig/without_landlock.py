"""Runs a command on what looks like a kernel without Landlock: a seccomp filter answers its calls with ENOSYS."""

import ctypes
import os
import struct
import sys

LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ENOSYS, ALLOW = 0x00050026, 0x7FFF0000
PR_SET_SECCOMP, FILTER_MODE = 22, 2

steps = [(LOAD_NUMBER, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, 444), (RETURN, 0, 0, ENOSYS), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
if ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_long(FILTER_MODE), program):
    sys.exit("could not install the filter")
os.execvp(sys.argv[1], sys.argv[1:])
