"""Keeps a launch away from the user's files and from the network."""

from instep.sandbox.box import Sandbox, Unavailable
from instep.sandbox.inside import enter
from instep.sandbox.notes import Resumed
from instep.sandbox.trackers import library_environment

__all__ = ["Resumed", "Sandbox", "Unavailable", "enter", "library_environment"]
