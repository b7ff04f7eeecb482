"""Judges a resumed run by the run that wrote its checkpoint. Nothing here imports torch or starts a launch."""
