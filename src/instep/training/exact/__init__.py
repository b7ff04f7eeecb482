"""Training to the same bits on any number of ranks. Read `run.py`, then `sweep.py`, then `tree.py`."""

from instep.training.exact.errors import ExactError
from instep.training.exact.loader import Loader
from instep.training.exact.run import Exact
from instep.training.exact.step import Step

__all__ = ["Exact", "ExactError", "Loader", "Step"]
