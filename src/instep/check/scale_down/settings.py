"""What the driver tells a launch about scaling models down."""

from typing import Literal

from msgspec import Struct

from instep.check.events import ScaledDown

Part = Literal["vocabulary", "layers", "widths"]

MOST_PARAMETERS = 150_000_000  # GPT-2 and BERT run as they are; a larger model would take minutes and over 8 GB
MOST_IN_FALLBACK = 500_000_000  # a model that got its widths back runs up to this size, which takes minutes


class ScaleDownSettings(Struct, frozen=True, kw_only=True):
    above: int | None = MOST_PARAMETERS  # models with more parameters are scaled down; None is none
    ranks: int = 2  # of the check, and so the same in a launch of one process
    kept: frozenset[Part] = frozenset()
    early: tuple[ScaledDown, ...] = ()  # the configs of these models are scaled down as soon as they are made
