"""Everything that a broker can ask of a host."""

from __future__ import annotations

from collections.abc import Callable

from . import checkup, clean, gpus, host, modules, prune, rental
from .environment import cuda, installers, state
from .folder import blobs, collect, layouts, make, metric_files
from .inference import models, tasks
from .run import cores, end_report, find, runs
from .slurm import jobs, queries, start, submit
from .sync import incoming, outgoing, trees, watch, workspace
from .wire import Call

Op = Callable[[host.Host, Call], object]

# Answered in the helper's own loop, so they must not take long.
QUICK: dict[str, Op] = {
    "hello": host.hello,
    "ping": lambda _host, _call: None,
    "inspect": runs.inspect,
    "report_or_forbid": runs.report_or_forbid,
    "stop": runs.stop,
    "read": runs.read,
    "mark_home": runs.mark_home,
    "nvidia_smi": gpus.nvidia_smi,
    "leases": gpus.leases,
    "processes": gpus.processes,
    "signal_process": gpus.signal_process,
    "rental_timer": rental.timer,
    "renew": tasks.renew,
    "submit_task": tasks.submit,
    "task_result": tasks.result,
    "cancel_task": tasks.cancel,
    "forward": models.forward,
    "await_model": models.await_model,
    "close_if_idle": models.close_if_idle,
    "reservation_use": models.reservation_use,
    "has_tree": trees.has_tree,
    "has_layout": layouts.has_layout,
    "count_cores": cores.count_cores,
    "environment_state": state.environment_state,
    "find_python": trees.find_python,
    "touched_paths": watch.touched_paths,
}

# Each answered by a forked worker, except on a transfer channel, which does one thing at a time.
SLOW: dict[str, Op] = {
    "start": runs.start,
    "report_end": end_report.report_end,
    "find_runs": find.find_runs,
    "sees": host.sees,
    "checkup": checkup.checkup,
    "missing_blobs": blobs.missing_blobs,
    "put_blobs": blobs.put_blobs,
    "build_tree": trees.build_tree,
    "put_layout": layouts.put_layout,
    "amend_layout": layouts.amend_layout,
    "make_spare": make.make_spare,
    "collect": collect.collect,
    "find_metric_files": metric_files.find_metric_files,
    "synced_files": incoming.synced_files,
    "held_files": incoming.held_files,
    "drop_files": incoming.drop_files,
    "drop_outdated": incoming.drop_outdated,
    "check_driver": cuda.check_driver,
    "drop_installer_parts": installers.drop_installer_parts,
    "has_installer": installers.has_installer,
    "scan": trees.scan,
    "list_changes": outgoing.list_changes,
    "send_file": outgoing.send_file,
    "note_synced": workspace.note_synced,
    "offer_files": incoming.offer_files,
    "receive_file": incoming.receive_file,
    "receive_link": incoming.receive_link,
    "prune": prune.prune,
    "list_held": clean.list_held,
    "clean": clean.clean,
    "slurm_start": start.start,
    "slurm_inspect": jobs.inspect,
    "slurm_report_or_forbid": jobs.report_or_forbid,
    "slurm_stop": jobs.stop,
    "sinfo": queries.sinfo,
    "count_pending": queries.count_pending,
    "test_submission": submit.test_submission,
    "python_of_modules": modules.python_of_modules,
}
