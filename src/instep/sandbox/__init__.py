"""Keeps a launch away from the user's files and from the network."""
