"""The variables that bring instep into every Python process of a job."""

import os
from pathlib import Path

_BOOT = Path(__file__).with_name("boot")


def injecting(*modules: str) -> dict[str, str]:
    """Under these, each new Python calls `attach()` of the named modules before it runs anything else."""
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != str(_BOOT)]
    return {
        "PYTHONPATH": os.pathsep.join([str(_BOOT), *(inherited if any(inherited) else [])]),
        "INSTEP_ATTACH": ",".join(modules),
    }
