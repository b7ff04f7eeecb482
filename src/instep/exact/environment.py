"""The settings that a run pins, and the facts that it can only record."""

import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic

from instep.library import early_settings
from instep.library.hardware import processor_name
from instep.torch_compat import training as internals

_PRECISIONS = "matmul precision", "convolution precision"
_MUST_MATCH = ("torch", "device", "cuda", "cudnn", "threads", "deterministic", *_PRECISIONS)
_undo = ExitStack()
_pins = 0


@contextmanager
def pinned(threads: int, deterministic: bool) -> Iterator[None]:
    """Runs may close in any order, so settings go back only when the last one does."""
    global _pins
    _pins += 1
    finalizing = sys.is_finalizing  # a run that is never closed ends when this module and torch's are half gone
    try:
        _pin(_undo, threads, deterministic)
        yield
    finally:
        _pins -= 1
        if not _pins and not finalizing():
            _undo.close()


def _pin(undo: ExitStack, threads: int, deterministic: bool) -> None:
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    dynamo, wanted = internals.steady_compilation()
    for name, value in wanted.items():
        _set(undo, dynamo, name, value)
    _set(undo, torch.backends.cudnn, "benchmark", False)
    if deterministic:
        early_settings.fix_cublas_workspace()
        enabled, warns = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.callback(torch.use_deterministic_algorithms, enabled, warn_only=warns)
        torch.use_deterministic_algorithms(True)
        if not enabled:
            # Filling each new tensor costs a pass over it, and matters only to code that reads what it never wrote.
            _set(undo, torch.utils.deterministic, "fill_uninitialized_memory", False)


def _set(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def describe(device: torch.device, threads: int, deterministic: bool) -> dict[str, str]:
    instructions = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    facts = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "numpy": np.__version__,
        "torch": torch.__version__,
        "processor": f"{processor_name()} ({instructions})",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({instructions})",
        "threads": threads,
        "deterministic": deterministic,
    }
    if device.type == "cuda":
        facts |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()} | _gpu_facts()
        facts |= precisions(device)
    return {name: str(value) for name, value in facts.items()}


def essential(facts: dict[str, str]) -> list[str]:
    """Those by which ranks would compute different updates from equal gradients."""
    return [f"{name} {facts[name]}" for name in _MUST_MATCH if name in facts]


def warn_of_changes(saved: dict[str, str], now: dict[str, str], stacklevel: int) -> bool:
    """Whether there are any. An older state names fewer facts."""
    changes = [f"{name} was {saved[name]} and is {now.get(name)}" for name in saved if saved[name] != now.get(name)]
    if changes:
        problem = f"the results may not be bitwise identical to those of an uninterrupted run: {'; '.join(changes)}"
        warnings.warn(problem, stacklevel=stacklevel + 1)
    return bool(changes)


def warn_of_processors(of_ranks: list[str]) -> None:
    if len(kinds := sorted(set(of_ranks))) > 1:
        problem = "the ranks' processors differ, so rounding may depend on which rank computes a shard"
        warnings.warn(f"{problem}: {', '.join(kinds)}", stacklevel=3)


def precisions(device: torch.device) -> dict[str, str]:
    """Whether TF32 is on. A script may set that at any time before its first step."""
    if device.type != "cuda":
        return {}
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return {name: str(each.fp32_precision) for name, each in zip(_PRECISIONS, settings, strict=True)}


def _gpu_facts() -> dict[str, str]:
    facts = {}
    with suppress(OSError):
        facts["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    for name in "nvidia-cublas", f"nvidia-cublas-cu{str(torch.version.cuda).partition('.')[0]}":
        with suppress(metadata.PackageNotFoundError):
            facts["cublas"] = metadata.version(name)
    return facts
