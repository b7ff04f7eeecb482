"""`check`'s side of a rank: the warm parent that forks it, and what is set up in it before the script runs."""

import os

from instep.check.launch import launch_config, torch_first


def attach() -> None:
    """For a Python that the script started afresh. Nothing happens unless it imports torch."""
    if launch_config.VARIABLE in os.environ:
        torch_first.after_importing_torch(_prepare)


def _prepare(torch: object) -> None:
    from instep.check.launch import rank

    rank.prepare(launch_config.read(), f"{os.environ[launch_config.LINEAGE]}/{os.getpid()}", launched=False)
