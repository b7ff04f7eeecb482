"""Reads the script's source together with its live objects, and runs none of it."""
