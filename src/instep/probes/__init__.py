"""Observers inside the user's processes. They record, and never judge."""
