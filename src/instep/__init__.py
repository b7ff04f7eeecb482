"""Any number of devices, one answer. Names load on first use, so importing this imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from instep.training import early_settings as _early_settings

if TYPE_CHECKING:
    from instep.checker.api import check as check
    from instep.checker.compare import compare as compare
    from instep.training.branches import agree as agree
    from instep.training.branches import keep as keep
    from instep.training.distribute import distribute as distribute
    from instep.training.exact import Exact as Exact
    from instep.training.exact import ExactError as ExactError
    from instep.training.fingerprint import fingerprint as fingerprint
    from instep.training.rng_state import RngState as RngState
    from instep.training.sampler import Sampler as Sampler
    from instep.training.seeds import seed as seed

_HOMES = {
    "Exact": "instep.training.exact",
    "ExactError": "instep.training.exact",
    "RngState": "instep.training.rng_state",
    "Sampler": "instep.training.sampler",
    "agree": "instep.training.branches",
    "check": "instep.checker.api",
    "compare": "instep.checker.compare",
    "distribute": "instep.training.distribute",
    "fingerprint": "instep.training.fingerprint",
    "keep": "instep.training.branches",
    "seed": "instep.training.seeds",
}

__all__ = list(_HOMES)

_early_settings.at_import()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'instep' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
