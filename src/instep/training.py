"""Lets pickle find the classes of objects that instep 0.1 stored, which it names by their modules of that time."""

import sys
from types import ModuleType

from instep.library.rng_state import RngState
from instep.library.sampler import Sampler

__path__: list[str] = []


class _StoredIteration:
    """What a pickled Sampler holds of its latest iteration."""


def _provide(name: str, **classes: type) -> None:
    sys.modules[f"{__name__}.{name}"] = module = ModuleType(f"{__name__}.{name}")
    vars(module).update(classes)


_provide("rng_state", RngState=RngState)
_provide("sampler", Sampler=Sampler, _Reading=_StoredIteration)
