"""The driver's side: watches the memory of one launch, and words why it did not fit."""

import re

from instep.check import events
from instep.check.launch.supervisor import Launch
from instep.check.memory.available import AvailableMemory
from instep.report import phrases

_RESERVE = 256 << 20  # bytes; more than the ranks can fill between two looks
_TAKEN = 2 * _RESERVE  # a launch that took less than this is not why memory is short
_ALLOCATION_FAILED = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")
# Bytes for each parameter that Adam trains in float32: weight, gradient, DDP's bucket and two moments,
_BYTES_IN_TRAINING = 20
_BYTES_IN_FLOAT64 = 24  # and in the float64 launches of `scaling`, which keep no moments


class MemoryWatch:
    def __init__(self, full_size: bool) -> None:
        self._full_size = full_size
        self._memory = AvailableMemory()
        self.at_start = self._memory.bytes()
        self._ran_out = False

    def is_running_out(self) -> bool:
        """The estimates know only weights. This catches the rest, such as activations, before the kernel kills."""
        now = self._memory.bytes()
        self._ran_out |= now < _RESERVE and self.at_start - now > _TAKEN
        return self._ran_out

    def shortage(self, launch: Launch, crash_text: str) -> str | None:
        ranks = max(launch.world, 1)
        advice = _advice(ranks, self._full_size and bool(launch.run.everywhere(events.LeftAtFullSize)))
        if needs := launch.run.everywhere(events.MemoryNeeded):
            return f"{_estimate(max(needs, key=lambda each: each.bytes))}; {advice}"
        if self._ran_out:
            return f"the script was stopped as it filled the {_size(self.at_start)} of available memory; {advice}"
        if _ALLOCATION_FAILED.search(crash_text):
            return f"the script could not allocate memory{launch.crash.place}; {advice}"
        return None


def _estimate(need: events.MemoryNeeded) -> str:
    ranks = phrases.count(need.ranks, "rank")
    text = (
        f"the model does not fit in memory: with at least {phrases.large_number(need.parameters)} parameters it needs "
        f"{_size(need.bytes * need.ranks)} on {ranks} for its {need.what}, and {_size(need.available)} is available"
    )
    if need.what != "weights":
        return text
    training, float64 = (_size(need.parameters * need.ranks * each) for each in (_BYTES_IN_TRAINING, _BYTES_IN_FLOAT64))
    return f"{text} (unsharded, about {training} to train it all with Adam, and {float64} for `scaling` in float64)"


def _advice(ranks: int, can_scale_down: bool) -> str:
    ways = ["give the script arguments for fewer or narrower layers or shorter inputs, which show the same faults"]
    ways += ["leave out --full-size"] * can_scale_down + ["use --nproc-per-node 2"] * (ranks > 2)
    return f"{', '.join(ways)}, or use a machine with more memory"


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
