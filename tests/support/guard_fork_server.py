"""Forks the ranks of one job after another, so that the guard's tests import torch only once."""

import atexit
import json
import os
import signal
import sys
import time
import traceback

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp

from instep.instrument import main_script
from instep.torch_compat import patch


def keep_the_group(destroy, *args):
    """Importing dynamo after the group was made has this effect in a real job. Without it DDP's teardown can freeze."""
    kept.append(dist.group.WORLD)
    destroy(*args)


def rank(request, environment):
    os.chdir(request["folder"])
    os.environ.update(environment)
    log = os.open(f"rank{environment['RANK']}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.seed()
    status = 0
    try:
        main_script.run(request["script"], request["arguments"])
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def supervise(children):
    """As torchrun does, end the others soon after one has failed."""
    statuses, deadline = {}, time.monotonic() + 120
    while len(statuses) < len(children):
        child, status = os.waitpid(-1, os.WNOHANG)
        if child:
            statuses[child] = os.waitstatus_to_exitcode(status)
            deadline = min(deadline, time.monotonic() + 1) if status else deadline
        for late in set(children) - set(statuses) if time.monotonic() > deadline else ():
            os.kill(late, signal.SIGKILL)
        time.sleep(0.005)
    return [statuses[child] for child in children]


kept = []
patch.wrap(dist, "destroy_process_group", keep_the_group)
for line in sys.stdin:
    request = json.loads(line)
    print(json.dumps(supervise([os.fork() or rank(request, each) for each in request["ranks"]])), flush=True)
