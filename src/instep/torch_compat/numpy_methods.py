"""The private function through which the methods `sum`, `mean` and `var` of numpy's arrays add."""

import sys
from types import ModuleType

import numpy  # noqa: F401


def sum_function() -> list[tuple[ModuleType, str]]:
    """Its module and its name, or nothing if numpy has moved it."""
    module = sys.modules.get("numpy._core._methods") or sys.modules.get("numpy.core._methods")
    return [(module, "umr_sum")] if module and hasattr(module, "umr_sum") else []
