"""Judges whether N ranks computed what one process did, and finds the line at which they diverged."""


class NoVerdict(Exception):
    """No fair comparison exists. The message says why, and where."""
