"""Where this process stands among the ranks, also before a process group exists and without one."""

import os

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None  # None is the default group


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if joined() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if joined() else int(os.environ.get("WORLD_SIZE", 1))


def alone(caller: str, group: Group = None) -> bool:
    """Whether there is nobody to talk to. A rank of a larger job that has joined no group yet is an error."""
    if joined():
        return dist.get_world_size(group) == 1
    if world_size() > 1:
        raise RuntimeError(f"{caller} talks to the other ranks, so call torch.distributed.init_process_group first")
    return True


def communication_device(group: Group = None) -> torch.device:
    """The device whose tensors the group can carry."""
    devices = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in devices:
        return torch.device("cpu")
    return torch.device(devices[0], torch.accelerator.current_device_index())
