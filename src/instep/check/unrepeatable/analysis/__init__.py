"""Judges the events of the `unrepeatable` question."""
