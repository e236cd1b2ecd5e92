"""Run as a job by `gpubroker doctor`: says which Python this is, and whether CUDA starts under the guard."""

import ctypes
import json
import platform
from typing import Optional


def cuda_status() -> Optional[int]:
    try:
        return int(ctypes.CDLL("libcuda.so.1").cuInit(0))
    except OSError:
        return None


print(json.dumps({"python": platform.python_version(), "cu_init": cuda_status()}))
