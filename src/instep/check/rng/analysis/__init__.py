"""Judges the events of the `rng` question."""
