"""Training to the same bits on any number of ranks. Read `run.py`, then `shard_loop.py`, then `tree.py`."""

from instep.exact.errors import ExactError
from instep.exact.loader import Loader
from instep.exact.run import Exact
from instep.exact.step import Step

__all__ = ["Exact", "ExactError", "Loader", "Step"]
