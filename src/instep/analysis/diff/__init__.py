"""Finds the first place where two recorded runs part."""

from instep.analysis.diff.runs import compare

__all__ = ["compare"]
