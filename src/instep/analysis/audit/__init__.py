"""Judges the records of `check`: repeatability, data and randomness."""
