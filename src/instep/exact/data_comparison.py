"""For which loaders every rank loads every sample, to compare them. Of the others a few an epoch are compared."""

import warnings
from typing import Literal

from instep.exact import data_check, held_data
from instep.exact.control_channel import ControlChannel
from instep.exact.errors import some
from instep.library import nested

_SMALL = 4096  # samples; a rank reads so many small ones in about a second


class DataComparison:
    """By the loaders' names."""

    def __init__(self, channel: ControlChannel) -> None:
        self._channel = channel
        self._known: set[str] = set()
        self.pending: dict[str, dict[str, str]] = {}  # digests of what the dataset holds, until the first step
        self.differing: set[str] = set()  # in what their datasets hold
        self.small: set[str] = set()  # and in their first epoch

    def note(self, name: str, dataset: object, collate: object, samples: int) -> None:
        """Before anything is loaded, which may fill a cache. One rank may do this alone, to look at a batch."""
        if name in self._known or self._channel.size == 1:
            return
        self._known.add(name)
        found = held_data.digests({"dataset": dataset, "collate_fn": collate}, settings=False)
        self.pending[name] = {f"{path[0]}{nested.subscripts(path[1:])}": each for path, each in found.items() if path}
        if samples <= _SMALL and not data_check.holds_only_tensors(dataset):
            self.small.add(name)

    def compares(self, name: str) -> Literal["", "if small", "always"]:
        """Whether a step's every shard is loaded for a digest."""
        return "always" if name in self.differing else "if small" if name in self.small else ""

    def may_compare(self, name: str) -> bool:
        return name in self.differing or name in self.small or name in self.pending

    def compare_held(self, name: str) -> None:
        """All ranks call this together, before a step's shards."""
        if (own := self.pending.pop(name, None)) is None:
            return
        self._channel.synchronize(f"the first step of [{name}]")
        first = self._channel.share(own)
        everyone = self._channel.collect([path for path in own.keys() & first.keys() if own[path] != first[path]])
        if paths := sorted({path for each in everyone for path in each}):
            self.differing.add(name)
            if name not in self.small and self._channel.rank == 0:
                warnings.warn(
                    f"{some(paths)} differs between ranks, so every rank loads every sample of [{name}] to compare "
                    "them, which is slower. If that holds no data, pass Exact(compare_data=False)",
                    stacklevel=1,
                )

    def end_epoch(self, name: str, had_every_sample: bool) -> None:
        self.small.discard(name)
        if had_every_sample:
            self.differing.discard(name)
