"""Attaches the record's probes to one of the job's processes."""

import os
import sys
from pathlib import Path
from types import ModuleType

import msgspec
import wrapt

from instep.record.events import PLAN_VARIABLE, RecordPlan

_attached = False


def attach() -> None:
    """Torch is not imported here."""
    global _attached
    if not _attached and PLAN_VARIABLE in os.environ:
        _attached = True
        wrapt.register_post_import_hook(_install, "torch")


def _install(torch: ModuleType) -> None:
    try:
        from instep.record.in_rank import loop, modules, operations, recorder, saves

        folder, plan = msgspec.json.decode(os.environ[PLAN_VARIABLE], type=tuple[str, RecordPlan])
        shared = recorder.Recorder(Path(folder), plan)
        training = loop.TrainingLoopProbe(shared)
        calls = modules.ModuleProbe(shared)
        calls.install()
        calls.on_new_model.append(training.leaves.watch_model)
        saving = saves.SaveProbe(shared)
        saving.install()
        training.on_exit.append(saving.at_exit)
        if plan.depth == "op":
            each_operation = operations.OperationProbe(shared)
            each_operation.install()
            calls.on_outermost.append(each_operation.catch_up)
            training.on_step_end.append(each_operation.forget)
        training.install()  # this switches the others on, so that a missing seam leaves them all idle
    except Exception as error:
        print(f"instep: process {os.getpid()} is not recorded: {error!r}", file=sys.stderr)
