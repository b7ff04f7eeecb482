"""`check`'s side of a rank: the warm parent that forks it, and what is set up in it before the script runs."""

import os

import wrapt

from instep.agent.check import orders


def attach() -> None:
    """For a Python that the script started afresh. Nothing happens unless it imports torch."""
    if orders.VARIABLE in os.environ:
        wrapt.register_post_import_hook(_prepare, "torch")


def _prepare(torch: object) -> None:
    from instep.agent.check import rank

    rank.prepare(orders.read(), f"{os.environ[orders.LINEAGE]}/{os.getpid()}", launched=False)
