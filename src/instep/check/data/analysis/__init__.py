"""Judges the events of the `data` question."""
