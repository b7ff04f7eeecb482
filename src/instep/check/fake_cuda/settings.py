"""The devices that a script is to see."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

Notify = Callable[[str, str], None]  # a substitution's key, and its sentence for the report


class DeviceSettings(Struct, frozen=True):
    devices: int  # how many GPUs the script sees
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # By default it is on for real GPUs, whose kernels and memory need it, and off for a CPU, which is slow at it.
    autocast: bool | None = None
    grad_scaler: bool = True
    gpus_needed: int = 0  # for "auto" to take them, if more than `devices`: all launches of a check must choose alike


current = DeviceSettings(devices=1)  # read at each use, since a rank may change it after its fork


class NoGpu(Exception):
    """Real GPUs were asked for, and torch sees none."""
