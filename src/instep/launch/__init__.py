"""Starts and ends the user's processes."""
