"""Watches a running job."""

from instep.guard.job import KINDS
from instep.guard.watcher import Listener, Watcher

__all__ = ["KINDS", "Listener", "Watcher"]
