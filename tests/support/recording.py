"""Records scripts in forked ranks, as `instep run --record` would but without importing torch again."""

import atexit
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch.distributed as dist
from support import gpu_like
from support.forked_ranks import on_ranks

from instep.record import diff, events, reader

SCRIPTS = Path(__file__).parents[1] / "record" / "scripts"


def record(folder, script, *arguments, depth="op", ranks=1, steps=(0, None), like_gpu=False):
    """Each rank's global `result`. With no depth, nothing is attached."""
    folder.mkdir(parents=True, exist_ok=True)
    path = str(SCRIPTS / script)
    plan = depth and events.RecordPlan(folder.name, depth, *steps, (Path(script).name, *arguments))
    return on_ranks(ranks, _rank, folder, plan, path, arguments, like_gpu or gpu_like.is_on(), join=ranks > 1)


def _rank(folder, plan, path, arguments, like_gpu):
    from instep.record.in_rank import attach

    atexit._clear()
    if like_gpu:
        _behave_as_a_gpu()
    if plan:
        os.environ[events.PLAN_VARIABLE] = msgspec.json.encode((str(folder), plan)).decode()
        attach.attach()
    sys.argv = [path, *arguments]
    try:
        names = runpy.run_path(path, run_name="__main__")  # they live until exit, as a script's globals do
        return names.get("result")
    except ZeroDivisionError as error:  # how these scripts crash
        sys.last_value = error
    finally:
        atexit._run_exitfuncs()


def _behave_as_a_gpu():
    from support.gpu_like import nccl, streams

    from instep.record.in_rank import operations, reading

    gpu_like.install()
    if dist.is_initialized():
        nccl._communicators[dist.group.WORLD.group_name] = nccl.Communicator()
    digest = reading.digest

    def in_stream_order(tensor):
        streams.forbid_in_capture("a kernel that the job did not launch")
        streams.wait_for(tensor)
        return digest(tensor)

    def kernel_frame():
        """The simulated device stands between an operation and its caller."""
        caller = sys._getframe(1).f_back
        while caller and any(part in caller.f_code.co_filename for part in streams._PLUMBING):
            caller = caller.f_back
        return SimpleNamespace(f_back=caller)

    reading.digest = in_stream_order
    operations.sys = SimpleNamespace(_getframe=kernel_frame, modules=sys.modules)


def compare(a, b):
    return diff.compare(reader.open_folder(a), reader.open_folder(b))


def line_of(script, mark):
    """The line that ends in `# mark`."""
    lines = (SCRIPTS / script).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}")]
    return number
