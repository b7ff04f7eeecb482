"""Finds the first place where two recorded runs part."""

from instep.record.diff.runs import compare

__all__ = ["compare"]
