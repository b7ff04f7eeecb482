"""Learns how the ranks divide a model, proves it, and finds the line at which they diverge from one process."""
