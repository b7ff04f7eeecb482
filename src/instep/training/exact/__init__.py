"""Training to the same bits on any number of ranks. Read `run.py`, then `sweep.py`, then `tree.py`."""

from instep.training.exact.errors import ExactError
from instep.training.exact.loader import Loader, Step
from instep.training.exact.run import Exact, live

__all__ = ["Exact", "ExactError", "Loader", "Step", "live"]
