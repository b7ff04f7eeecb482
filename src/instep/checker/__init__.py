"""Decides which runs of a script to make, and turns them into a report."""
