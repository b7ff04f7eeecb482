"""Keeps a launch away from the user's files and from the network.

Names load on first use: each launch waits for its namespace holder to start, which needs none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from instep.check.sandbox.box import Sandbox as Sandbox
    from instep.check.sandbox.box import Unavailable as Unavailable
    from instep.check.sandbox.inside import enter as enter
    from instep.check.sandbox.trackers import library_environment as library_environment

_HOMES = {"Sandbox": "box", "Unavailable": "box", "enter": "inside", "library_environment": "trackers"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
