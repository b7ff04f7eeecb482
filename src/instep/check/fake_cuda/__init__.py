"""Simulates CUDA on a CPU, or several GPUs on fewer. It alters the job, so `instep run` never loads it."""

import importlib

from instep.check.fake_cuda.settings import DeviceSettings, NoGpu, Notify

__all__ = ["DeviceSettings", "NoGpu", "install", "preload"]


def preload() -> None:
    """Import what `install` needs, and change nothing. This is for a parent that forks ranks."""
    importlib.import_module("instep.check.fake_cuda.installation")


def install(settings: DeviceSettings, notify: Notify = lambda key, text: None) -> None:
    """Simulate the devices in this process, for good. `notify` hears of each substitution when it is first used.

    A forked child may call it again, to change all but `settings.device` and to draw fresh seeds for the devices.
    """
    from instep.check.fake_cuda import installation

    installation.install(settings, notify)
