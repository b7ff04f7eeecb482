"""A process that finds the best method that works here, holds its namespaces, and deletes the layer afterwards.

It prints the plan that it settled on and ends when its input does, so it also clears up after a driver that was killed.
"""

import contextlib
import json
import os
import shutil
import stat
import sys
import time

from instep.check.sandbox import confinement, downloads, overlay, read_only
from instep.check.sandbox import plan as plans
from instep.check.sandbox.plan import SHARED_MEMORY, SandboxPlan

_READY = "ready"
_REMOVAL_SECONDS = 10.0  # processes that are being killed may still add files for a moment


def main() -> None:
    plan = plans.decode(sys.argv[1])
    # Made here and not by the driver, so that there is no moment at which a kill would leave them.
    own = [plan.scratch, os.path.join(SHARED_MEMORY, f"{os.path.basename(plan.scratch)}-shm")]
    made = []
    try:
        for folder in own if os.access(SHARED_MEMORY, os.W_OK) else own[:1]:
            os.mkdir(folder, 0o700)
            made.append(folder)
        for folder in plan.notes, plan.temporary:
            os.mkdir(folder)
        _try_methods(plan, sys.argv[2:], "".join(made[1:]))
    except OSError as error:
        _tell({"reasons": {"scratch space": str(error)}})
    finally:
        for folder in made:
            _remove(folder)


def _try_methods(plan: SandboxPlan, methods: list[str], in_shared_memory: str) -> None:
    reasons = {}
    for method in methods:
        plan.method = method  # type: ignore[assignment]
        plan.memory = os.path.join(plan.layer, "memory") if plan.is_overlay else in_shared_memory
        reasons[method] = _hold(plan)
        if reasons[method] == _READY:
            _tell({"plan": plan.encode()})
            os.waitpid(plan.holder, 0)
            return
        os.waitpid(plan.holder, 0)
        _remove(plan.layer)
    _tell({"reasons": reasons})


def _tell(answer: dict[str, object]) -> None:
    with contextlib.suppress(BrokenPipeError), open(1, "w", closefd=False) as driver:  # which may have been killed
        print(json.dumps(answer), file=driver)


def _hold(plan: SandboxPlan) -> str:
    """Only the child enters the namespaces: deleting the layer from inside them would go through the mounts."""
    os.mkdir(plan.layer)
    answer, tell = os.pipe()
    plan.holder = os.fork()
    if plan.holder:
        os.close(tell)
        with open(answer) as pipe:
            return pipe.read() or "it exited without an error message"
    try:
        with open(tell, "w") as pipe:
            pipe.write(outcome := _prepare(plan))
        if outcome == _READY:
            sys.stdin.read()
    finally:
        os._exit(0)


def _prepare(plan: SandboxPlan) -> str:
    try:
        if plan.is_overlay:
            overlay.build(plan)
        else:
            os.mkdir(plan.upper)
            os.makedirs(plan.in_layer(SHARED_MEMORY), exist_ok=True)
            downloads.restore(plan)
            if plan.has_own_mounts:
                read_only.build(plan)
        confinement.try_out(plan)
    except OSError as error:
        return str(error)
    return _READY


def _remove(folder: str) -> None:
    deadline = time.monotonic() + _REMOVAL_SECONDS
    _try_to_remove(folder)
    while os.path.exists(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
        _try_to_remove(folder)


def _try_to_remove(folder: str) -> None:
    for parent, children, _ in os.walk(folder):
        for child in children:
            path = os.path.join(parent, child)
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)  # the overlay, and the script, may leave folders locked
    shutil.rmtree(folder, ignore_errors=True)
