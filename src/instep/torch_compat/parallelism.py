"""Which of the libraries for parallelism a call came from."""

from types import FrameType
from typing import Literal

Library = Literal["", "dtensor", "context_parallel", "pipelining"]

_WRAPPERS = (
    "/torch/distributed/fsdp/",
    "/torch/nn/parallel/",
    "/torch/distributed/utils.py",
    "/torch/distributed/algorithms/",
    "/torch/distributed/checkpoint/",
    "/torch/nn/modules/_functions.py",  # SyncBatchNorm
    "/deepspeed/runtime/zero/",
)
_LIBRARIES: dict[str, Library] = {
    "/torch/distributed/tensor/experimental/_context_parallel/": "context_parallel",
    "/torch/distributed/tensor/experimental/_attention.py": "context_parallel",  # before torch 2.10
    "/torch/distributed/tensor/": "dtensor",
    "/torch/distributed/pipelining/": "pipelining",
}
_CALLS_USER_CODE = "/torch/nn/modules/module.py", "/torch/autograd/graph.py"


def library_of(frames: list[FrameType]) -> Library | Literal["wrapper"]:
    """`frames` are innermost first. "wrapper" is DDP, FSDP and the like, which move weights and not activations."""
    files = []
    for frame in frames:
        if frame.f_code.co_filename.endswith(_CALLS_USER_CODE):
            break  # what lies beyond only runs the model
        files.append(frame.f_code.co_filename)
    if any(folder in file for file in files for folder in _WRAPPERS):
        return "wrapper"
    return next((name for folder, name in _LIBRARIES.items() if any(folder in file for file in files)), "")
