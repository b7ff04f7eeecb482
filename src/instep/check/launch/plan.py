"""What `check` asks of one launch: how much of the job to run, and what to vary."""

from msgspec import Struct

EVERYTHING = "*"


class Resumable(Struct, frozen=True, kw_only=True):
    """Shortening that counts nothing from the start of a launch, so that a resumed one can go on as an unbroken one."""

    period: int  # optimizer steps between a trainer's saves
    batches_a_step: int = 1
    intervals: dict[str, int] = {}  # by the site of a `count % interval == 0`, the interval that it gets
    lengths: dict[int, int] = {}  # by a training dataset's size, the size that it shows
    dataset_kinds: tuple[str, ...] = ()  # the classes of those datasets
    seconds_a_step: float = 0.0  # that each step adds to the clock that the user's code reads
    cuts_epochs: bool = False  # for saves at the end of an epoch that no dataset's size decides


class Limits(Struct, frozen=True, kw_only=True):
    """How much of a job runs. None is no limit."""

    whole: int | None  # an epoch or a loop of at most this many iterations runs in full
    head: int  # a longer one runs this many, and then its last
    samples: int | None  # in a batch
    epochs: int
    steps: int
    workers: int
    # A job that passes one of these is too heavy for these limits.
    parameters: int | None = None
    elements: int | None = None  # in the inputs of one forward pass
    work: int | None = None  # multiply-adds of all forward passes, as `WorkCounter` counts them
    seconds: float | None = None  # of CPU time from the first forward pass, for work that is not counted
    finishes: bool = True  # a framework's trainer is asked to finish, where it would otherwise be stopped
    tightest: bool = False  # there is nothing to fall back on, so such a job is stopped and not tried again
    resumable: Resumable | None = None


class Variation(Struct, frozen=True, kw_only=True):
    """Every known source of nondeterminism gives the same values in each launch, unless it is varied here."""

    varied: frozenset[str] = frozenset()  # keys of sources, or EVERYTHING
    clock: float = 0.0  # seconds added to the clock that the user's code reads
    fixed_seeds: frozenset[str] = frozenset()  # lines whose seeds are replaced by constants
    whole_loaders: frozenset[int] = frozenset()  # these are neither shortened nor cut
    swaps: tuple[tuple[int, int], ...] = ()  # (rank, loader): the last sample of each pass is replaced by another
    swap_choice: int = 0
    longer: frozenset[tuple[int, int | str]] = (
        frozenset()
    )  # (rank, loader or loop's line): shortened by one iteration less
    skims: bool = False  # a stream that is ended early is read on for a while, out of the script's sight
    unread: frozenset[tuple[int, int]] = frozenset()  # (rank, loader): streams that the script opens and never reads
    frozen_draws: frozenset[str] = frozenset()  # lines that draw the same for every sample of a stream

    def varies(self, key: str) -> bool:
        return key in self.varied or EVERYTHING in self.varied
