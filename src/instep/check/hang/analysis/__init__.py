"""Judges the events of the `hang` question."""
