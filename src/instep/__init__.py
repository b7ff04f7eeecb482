"""Any number of devices, one answer. Names load on first use, so importing this imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from instep.library import early_settings as _early_settings

if TYPE_CHECKING:
    from instep.check.api import check as check
    from instep.compare.verdicts import compare as compare
    from instep.exact import Exact as Exact
    from instep.exact import ExactError as ExactError
    from instep.exact.trainers import make_exact as make_exact
    from instep.library.branches import agree as agree
    from instep.library.branches import keep as keep
    from instep.library.distribute import distribute as distribute
    from instep.library.fingerprint import fingerprint as fingerprint
    from instep.library.rng_state import RngState as RngState
    from instep.library.sampler import Sampler as Sampler
    from instep.library.seeds import seed as seed

_HOMES = {
    "Exact": "instep.exact",
    "ExactError": "instep.exact",
    "RngState": "instep.library.rng_state",
    "Sampler": "instep.library.sampler",
    "agree": "instep.library.branches",
    "check": "instep.check.api",
    "compare": "instep.compare.verdicts",
    "distribute": "instep.library.distribute",
    "fingerprint": "instep.library.fingerprint",
    "keep": "instep.library.branches",
    "make_exact": "instep.exact.trainers",
    "seed": "instep.library.seeds",
}

__all__ = list(_HOMES)

_early_settings.at_import()

# Python binds a subpackage here when it is first imported, which would hide the function of the same name.
for _name in "check", "compare":
    import_module(f"{__name__}.{_name}")
    del globals()[_name]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'instep' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
