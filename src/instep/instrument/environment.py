"""The variables that bring instep into every Python process of a job."""

import os
from collections.abc import Mapping
from pathlib import Path

_BOOT = Path(__file__).with_name("boot")


def python_path(variables: Mapping[str, str]) -> list[str]:
    """The user's own entries. An empty one stands for the working folder."""
    given = variables.get("PYTHONPATH")
    return [entry for entry in given.split(os.pathsep) if entry != str(_BOOT)] if given else []


def injecting(*modules: str, variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Under these, each new Python calls `attach()` of the named modules before it runs anything else."""
    return {
        "PYTHONPATH": os.pathsep.join([str(_BOOT), *python_path(variables)]),
        "INSTEP_ATTACH": ",".join(modules),
    }
