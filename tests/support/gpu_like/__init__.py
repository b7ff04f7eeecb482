"""A test mode in which a CPU behaves as a GPU with NCCL does. `pytest --gpu-like` turns it on for the tests' jobs.

- Backward runs on a thread that has no Python frame, with sequence numbers of its own (`engine`).
- Collectives return at once and queue on streams. Batched sends and receives are coalesced into one Work. Calls that do
  not match hang, and a timeout aborts the process (`nccl`).
- The host blocks where it reads a value or synchronizes, and where an operation needs a collective's result, as it does
  on a full launch queue. Values are therefore always right (`tensors`).
- Events are not complete at once, and a graph capture forbids queries, syncs and reads (`streams`).
- An operation on both host and device tensors raises (`tensors`).

A script that asks for CUDA gets the simulated device of `instep check`. In one that does not, every tensor counts as on
the device and every group as NCCL's, so that ordinary test scripts run unchanged. instep's probes take their CUDA
paths. A probe that hides from dispatch modes must call `streams.wait_for` where a GPU would order its reads.

Call `install()` in a rank before instep attaches, or start the job with `environment()`.
"""

import os
from pathlib import Path

VARIABLE = "INSTEP_TEST_GPU_LIKE"
FOLDER = Path(__file__).parent


def is_on():
    return bool(os.environ.get(VARIABLE))


def environment():
    """Variables under which each rank of a job installs the mode, whatever launches it."""
    return {VARIABLE: "1", "PYTHONPATH": str(FOLDER / "site")}


def sharing_one_gpu(rank):
    """Variables for a real GPU. NCCL refuses two ranks on one device unless it takes them to be on different hosts."""
    return {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}


def install(devices=8):
    from instep.instrument import user_code

    # These files stand for C++, so no line of theirs may count as the user's.
    user_code._OWN = user_code._OWN, str(FOLDER) + os.sep
    user_code.is_user_file.cache_clear()
    from support.gpu_like import engine, nccl, streams, tensors

    from instep.check import fake_cuda

    tensors.before_simulated_device()
    fake_cuda.install(fake_cuda.DeviceSettings(devices, "cpu", autocast=True))
    for part in streams, tensors, nccl, engine:
        part.install()
