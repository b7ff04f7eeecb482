"""A process that finds the best method that works here, holds its namespaces, and deletes the layer afterwards.

It prints the plan that it settled on and ends when its input does, so it also clears up after a driver that was killed.
"""

import contextlib
import json
import os
import shutil
import stat
import sys

from instep.sandbox import confinement, downloads, overlay
from instep.sandbox import plan as plans
from instep.sandbox.plan import Plan

_READY = "ready"


def main() -> None:
    plan = plans.decode(sys.argv[1])
    reasons = {}
    try:
        for method in sys.argv[2:]:
            plan.method = method  # type: ignore[assignment]
            reasons[method] = _hold(plan)
            if reasons[method] == _READY:
                print(json.dumps({"plan": plan.encode()}), flush=True)
                os.waitpid(plan.holder, 0)
                return
            os.waitpid(plan.holder, 0)
            _remove(plan.layer)
        print(json.dumps({"reasons": reasons}), flush=True)
    finally:
        _remove(plan.scratch)


def _hold(plan: Plan) -> str:
    """Only the child enters the namespaces: deleting the layer from inside them would go through the mounts."""
    os.mkdir(plan.layer)
    answer, tell = os.pipe()
    plan.holder = os.fork()
    if plan.holder:
        os.close(tell)
        with open(answer) as pipe:
            return pipe.read() or "it ended without a word"
    try:
        with open(tell, "w") as pipe:
            pipe.write(outcome := _prepare(plan))
        if outcome == _READY:
            sys.stdin.read()
    finally:
        os._exit(0)


def _prepare(plan: Plan) -> str:
    try:
        if plan.is_overlay:
            overlay.build(plan)
        else:
            os.mkdir(plan.upper)
            downloads.restore(plan)
            confinement.try_out(plan)
    except OSError as error:
        return str(error)
    return _READY


def _remove(folder: str) -> None:
    for parent, children, _ in os.walk(folder):
        for child in children:
            path = os.path.join(parent, child)
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)  # the overlay, and the script, may leave folders locked
    shutil.rmtree(folder, ignore_errors=True)
