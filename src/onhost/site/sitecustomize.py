"""Runs first in every interpreter of a job. It imports next to nothing, because each launch pays for it."""

import os
import sys


def _chain() -> None:
    """Runs the sitecustomize that this one hides, if there is one."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _start() -> None:
    settings = os.environ.get("GPU_BROKER_GUARD")
    if "GPU_BROKER_ROOM" in os.environ:
        return  # A waiting interpreter imports this again when it has its job.
    if not settings:
        _chain()
        return
    import _gpubroker_guard
    import _gpubroker_paths

    flags, live_project, main_checkout, state, folder, base, write_root_count, *writable = settings.split("\x1f")
    handlers = _gpubroker_guard.install(flags.split(), folder, base, writable[: int(write_root_count)], writable)
    built = os.environ.get("GPU_BROKER_BUILT", "")
    _gpubroker_paths.redirect(
        [path for path in (live_project, main_checkout, built) if path], folder, f"{state}/trees/"
    )
    if built:
        sys.meta_path.append(_gpubroker_paths.GeneratedFinder(folder, built))
    if "GPU_BROKER_DEVICES" in os.environ:
        import _gpubroker_devices

        _gpubroker_devices.confine(os.environ["GPU_BROKER_DEVICES"])
    if "GPU_BROKER_VRAM_FRACTION" in os.environ:
        import _gpubroker_share

        _gpubroker_share.TorchCap(float(os.environ["GPU_BROKER_VRAM_FRACTION"])).install()
    main_pid, _, signals_file = os.environ.get("GPU_BROKER_SIGNALS", "").partition(" ")
    if main_pid == str(os.getpid()):
        import _gpubroker_heard

        _gpubroker_heard.record(signals_file, handlers)
    _chain()


_start()
