"""Who saw which samples and random streams: what a report's picture is drawn from."""

from typing import Literal

from msgspec import Struct


class ProcessEpoch(Struct, frozen=True):
    """One process in one epoch. Equal ids, in any lanes, are the same sample or the same generator state."""

    rank: int
    worker: int | None
    epoch: int
    role: Literal["train", "eval"]
    total: int  # how many samples it had, of which `samples` holds the first
    samples: list[int]
    streams: list[int]
