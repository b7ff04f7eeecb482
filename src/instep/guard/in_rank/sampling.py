"""Digests slices of tensors that should be equal on several ranks, without making the host wait for a device."""

import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from instep.guard import events
from instep.guard.events import ReplicaSet, Sample
from instep.guard.in_rank.journal import RankJournal
from instep.torch_compat import ddp
from instep.torch_compat.digest import Batch, digest, is_of_zeros

Digests = list[int | torch.Tensor]
Slice = tuple[torch.Tensor, int, int]

_MOST_REPLICA_SETS = 256
_KEPT_SAMPLES = 1024
_ON_THE_HOST = {int}  # the type of such a digest
_DEVICE_SECONDS = 5.0  # for a device to catch up as its rank ends; one that waits for a peer may never do so


def digest_slice(tensor: torch.Tensor | None, start: int, stop: int) -> int | torch.Tensor:
    local = ddp.local(tensor)
    return 0 if local is None else digest(local, start, stop)


def digest_unless_zero(tensor: torch.Tensor | None, start: int, stop: int) -> int | torch.Tensor:
    """It is 0 for zeros on any device. That two ranks both hold zeros does not show that they hold copies."""
    if (local := ddp.local(tensor)) is None:
        return 0
    value = digest(local, start, stop)
    return 0 if is_of_zeros(value, local, start, stop) else value


def digest_whole(tensors: Sequence[torch.Tensor]) -> Digests:
    return [digest_slice(tensor, 0, tensor.numel()) for tensor in tensors]


class Samples:
    """Those on their way from a device, and the latest that have arrived."""

    def __init__(self, journal: RankJournal) -> None:
        self.recent: deque[Sample] = deque(maxlen=_KEPT_SAMPLES)
        self._journal = journal
        self._replica_sets: set[int] = set()
        self._with_rows: set[int] = set()
        self._on_the_way: deque[tuple[Sample, Batch, Callable[[Sample, list[int]], None]]] = deque()

    @property
    def is_full(self) -> bool:
        return len(self._replica_sets) >= _MOST_REPLICA_SETS

    @property
    def are_on_the_way(self) -> bool:
        return bool(self._on_the_way)

    def new_replica_set(self, replica_set: ReplicaSet) -> int:
        while replica_set.key in self._replica_sets:  # a twin network, such as a second critic
            replica_set.key = events.key(replica_set.key)
        self._replica_sets.add(replica_set.key)
        self._with_rows.update([replica_set.key] if replica_set.kind == "possible copies" else [])
        self._journal.log(replica_set)
        return replica_set.key

    def add(self, sample: Sample, digests: Digests, fill: Callable[[Sample, list[int]], None]) -> None:
        """`fill` puts the digests into the sample, once they are on the host."""
        if self._on_the_way or not _ON_THE_HOST.issuperset(map(type, digests)):
            self._on_the_way.append((sample, Batch(digests), fill))
        else:
            fill(sample, digests)  # type: ignore[arg-type]
            self._publish(sample)

    def collect(self) -> None:
        """This queries events, which would break a graph capture."""
        while self._on_the_way and self._on_the_way[0][1].ready():
            sample, batch, fill = self._on_the_way.popleft()
            fill(sample, batch.values())
            self._publish(sample)

    def drain(self) -> bool:
        """Wait a little for all to arrive, and say whether they have."""
        deadline = time.monotonic() + _DEVICE_SECONDS
        self.collect()
        while self._on_the_way and time.monotonic() < deadline:
            time.sleep(0.002)
            self.collect()
        return not self._on_the_way

    def _publish(self, sample: Sample) -> None:
        self.recent.append(sample)
        if sample.replica_set in self._with_rows:
            for index, weights, gradient in zip(sample.chosen, sample.before, sample.gradients, strict=True):
                self._journal.ring.append(events.row(index, gradient), weights)
        value = hash(tuple(sample.before)) >> 1 + events.PART_BITS << events.PART_BITS | sample.part
        self._journal.ring.append(events.SAMPLE | sample.key, value)
