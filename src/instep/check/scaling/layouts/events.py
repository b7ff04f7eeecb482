"""What the launches of a model-parallel comparison are asked to do, and the events that they write."""

from typing import Literal

import numpy as np
from msgspec import Struct

from instep.check.events import BatchKey
from instep.report.places import Place

PADDING = -1  # the index of an element that one process does not have
IDENTITY_BUCKETS = 8  # of a sketch that only tells whether two tensors are equal

Runs = tuple[tuple[int, int], ...]  # indices along one dimension, as the start and length of each run


def runs_of(indices: np.ndarray) -> Runs:
    is_padding = indices == PADDING
    goes_on = np.where(is_padding[:-1], is_padding[1:], indices[1:] == indices[:-1] + 1)
    runs = np.split(indices, np.flatnonzero(~goes_on) + 1)
    return tuple((int(run[0]), len(run)) for run in runs if len(run))


def indices_of(runs: Runs) -> np.ndarray:
    parts = [np.full(size, PADDING) if start == PADDING else np.arange(start, start + size) for start, size in runs]
    return np.concatenate([np.zeros(0, int), *parts])


class Piece(Struct, frozen=True, array_like=True):
    """One rank's parameter, and where its elements lie in a parameter of one process."""

    rank: int
    key: str
    target: str
    index: tuple[Runs, ...]

    @property
    def in_target(self) -> tuple[np.ndarray, ...]:
        return np.ix_(*(each[each != PADDING] for each in map(indices_of, self.index)))

    @property
    def in_local(self) -> tuple[np.ndarray, ...]:
        """The same elements in the rank's own tensor."""
        return np.ix_(*(np.flatnonzero(indices_of(each) != PADDING) for each in self.index))


class Flattening(Struct, frozen=True, array_like=True):
    """A parameter takes the values of `source`, made constant along these dimensions."""

    source: str
    dims: tuple[int, ...]


class LayoutConfig(Struct, frozen=True, kw_only=True):
    role: Literal["survey", "compare"] = "survey"
    iterations: int = 0
    weights: str = ""  # the directory of the reference's survey, which has its initial weights
    given: tuple[Piece, ...] = ()  # by which the ranks take their weights
    pieces: tuple[Piece, ...] = ()  # the same in order, as the reference puts them together
    flat: dict[str, Flattening] = {}  # by target
    traced: int = 0  # the iteration whose values are recorded
    samples: int = 0  # of each tensor's values
    loss_scales: tuple[float, ...] = ()  # by iteration
    consecutive: int = 1  # batches of each rank that the reference joins; with 0 it loads its own
    redraws: bool = False  # draws that are not replayed get other values,
    batch_site: str = ""  # except here, where the batches are verified


class _LayoutEvent(Struct, tag=True, array_like=True, frozen=True):
    pass


class HeldParameter(_LayoutEvent, frozen=True):
    """A parameter that a process uses, as it was before the first step."""

    key: str  # the same in every launch of this process
    paths: tuple[str, ...]  # a tied one has several
    shape: tuple[int, ...]  # of a DTensor, the whole
    index: tuple[Runs, ...]  # of this process's elements within that
    sketch: bytes = b""  # of those, with `IDENTITY_BUCKETS`
    is_constant: bool = False
    moments: tuple[int, float, float] = (0, 0, 0)  # of elements that are not zero: how many, their mean square and 4th
    root: int = 0  # the outermost module around it, in the order in which they were made
    stage: int | None = None  # of torch.distributed.pipelining
    owner: str = ""  # its module's class
    made_at: Place | None = None  # that module
    ordinal: int = 0  # among the modules of that class that were made there
    filled_at: tuple[Place, ...] = ()  # the stack that last wrote its values
    mesh: tuple[int, ...] = ()  # the ranks of a DTensor
    shards: tuple[tuple[int, int, int], ...] = ()  # not FSDP's: a dimension, its number of shards, and this one's
    is_used: bool = True
    is_trained: bool = True  # it requires a gradient, and an optimizer holds it
    wrapped_at: Place | None = None  # by DDP


class LayoutSetup(_LayoutEvent, frozen=True):
    optimizer_at: Place | None
    steps_other_tensors: bool  # an optimizer has gradients of tensors that no module holds, such as master weights
    loaded_state: bool  # the script loaded a state_dict


class IterationStep(_LayoutEvent, frozen=True):
    """An optimizer step. Those with no forward pass between them belong to one iteration."""

    iteration: int
    place: Place | None
    backward_at: Place | None
    backwards: int
    batches: list[BatchKey]


class Data(_LayoutEvent, frozen=True):
    """What may be a batch: a loader's samples, or without a loader some rows or a draw."""

    site: str
    place: Place | None
    key: BatchKey | None  # of a loader's batch, whose iteration is the one that it is delivered in
    iteration: int
    digest: int
    checksum: int  # it adds up over any split of the values
    sample_shapes: int = 0  # a digest, or 0 if the samples differ in shape


class GradientState(Struct, frozen=True, array_like=True):
    """A gradient just before a call changed it, or at the step."""

    call: str
    stack: tuple[Place, ...]
    backwards: int  # in this iteration so far
    sketches: list[bytes]  # float64, for each piece that this process stands for; none if it could not be read


class ParameterStep(_LayoutEvent, frozen=True):
    iteration: int
    key: str
    has_gradient: bool
    states: list[GradientState]  # the last is what the optimizer got
    before: list[bytes]  # sketches of the weights
    after: list[bytes]
    settings: dict[str, float]


class TracedValue(_LayoutEvent, frozen=True):
    """A tensor of the traced iteration. Its number is its position among these events of its process."""

    name: str  # of the call, or "parameter", "constant", "apply" or "backward"
    inputs: list[int]
    stack: tuple[Place, ...] = ()
    key: str = ""  # of a parameter
    shape: tuple[int, ...] = ()
    values: bytes = b""  # float64: the distinct values with the lowest hashes
    is_whole: bool = True  # those are all
    requires_grad: bool = False
    numbers: list[float] = []  # Python's, among the call's arguments
    backward_at: Place | None = None  # the last line of the `backward` of a user's autograd.Function


class TracedGradient(_LayoutEvent, frozen=True):
    number: int
    values: bytes  # float64, at the positions of the value's own; NaN where that occurs more than once


class SlicedView(_LayoutEvent, frozen=True):
    """A view of a part of one dimension of a traced value, as a fused projection's result is taken apart."""

    number: int
    start: int
    size: int  # of that dimension
    stride: int


class BackwardCollective(_LayoutEvent, frozen=True):
    stack: tuple[Place, ...]


class TraceCutShort(_LayoutEvent, frozen=True):
    pass


LayoutEvent = (
    HeldParameter
    | LayoutSetup
    | IterationStep
    | Data
    | ParameterStep
    | TracedValue
    | TracedGradient
    | SlicedView
    | BackwardCollective
    | TraceCutShort
)
