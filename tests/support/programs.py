"""Runs a program's source on forked ranks. It needs only instep's public names, so any version can run under it."""

import contextlib
import io
import os
import platform
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from support.forked_ranks import on_ranks
from torch.distributed import TCPStore


def printed(script, ranks, folder, *arguments):
    """What each rank prints. The script starts the process group, as under torchrun."""
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def work():
        os.chdir(folder)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
        sys.argv = [str(script), *arguments]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(script), run_name="__main__")
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        return output.getvalue()

    return on_ranks(ranks, work, join=False)


def arithmetic():
    """What decides how floating-point kernels round."""
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("model", "cpu family"))
    ]
    processor = [" ".join(name.split()) for name in sorted(set(names))]
    kernels = [platform.machine(), torch.backends.cpu.get_cpu_capability(), *platform.libc_ver()]
    return [str(torch.__version__), f"numpy {np.__version__.partition('.')[0]}", *kernels, *processor]
