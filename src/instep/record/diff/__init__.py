"""Finds the first place where two recorded runs diverge."""

from instep.record.diff.runs import compare

__all__ = ["compare"]
