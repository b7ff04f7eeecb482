"""The guard's side in the launcher: it starts the job, follows its ranks and judges them."""

from instep.guard.launcher.job import KINDS
from instep.guard.launcher.watcher import Listener, Watcher

__all__ = ["KINDS", "Listener", "Watcher"]
