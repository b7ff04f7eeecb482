"""What the driver tells every process of a launch."""

import os
from pathlib import Path
from typing import Any

import msgspec

from instep.check.fake_cuda import DeviceSettings
from instep.check.launch.plan import Limits, Variation
from instep.check.scale_down.settings import ScaleDownSettings

VARIABLE = "INSTEP_CHECK"  # the launch's directory
LINEAGE = "INSTEP_LINEAGE"
REFUSED = 97  # the exit status of a rank that could not be set up
_FILE_NAME = "config.json"


class LaunchConfig(msgspec.Struct, frozen=True, kw_only=True):
    directory: str
    devices: DeviceSettings
    limits: Limits
    variation: Variation
    scale_down: ScaleDownSettings
    memory: int = 0  # bytes that were available when the launch began
    audited: bool  # record whole epochs, survey datasets and list operations
    solo: bool  # the script is started once, and not once for each rank
    probes: tuple[str, ...]  # modules with `install(config)`, which the questions want in every launch
    plugins: dict[str, dict[str, Any]]  # modules with `install(settings, directory)`, for this launch alone
    variables: dict[str, str]  # those that every process of the launch must have
    arguments: tuple[str, ...] = ()  # of the script
    path_files: tuple[str, ...] = ()  # `.pth` files that the warm parents have not seen


def write(config: LaunchConfig) -> None:
    Path(config.directory, _FILE_NAME).write_bytes(msgspec.json.encode(config))


def read() -> LaunchConfig:
    return msgspec.json.decode(Path(os.environ[VARIABLE], _FILE_NAME).read_bytes(), type=LaunchConfig)
