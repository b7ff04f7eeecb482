"""`instep.make_exact`: a framework's own Trainer, on `Exact`.

The framework is told that it accumulates nothing, and is given a whole step as one batch. So its counters count
optimizer steps on any number of ranks. Read `job.py`, then `huggingface.py` or `lightning.py`.
"""

from instep.exact.trainers.api import make_exact

__all__ = ["make_exact"]
