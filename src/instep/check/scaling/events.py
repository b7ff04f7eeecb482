"""What the launches of the `scaling` question are asked to do, and the events that they write."""

import ast
from typing import Literal

from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from instep.check.events import BatchKey
from instep.check.scaling.layouts.events import LayoutConfig, LayoutEvent
from instep.report.places import Place

SUFFIX = ".scaling"
VALUES_SUFFIX = ".values"

BatchSource = Literal["loader", "rows", "none"]
Stage = Literal["backward", "unclipped", "final"]
Span = tuple[int, int, int, int]  # of an expression: its first line and column, and its last


def span_of(node: ast.expr) -> Span:
    """All zeros for one that another pass has made."""
    line, column, end_line, end_column = (
        getattr(node, name, None) or 0 for name in ("lineno", "col_offset", "end_lineno", "end_col_offset")
    )
    return line, column, end_line, end_column


def text_key(text: str) -> str:
    return xxh3_64_hexdigest(text.encode(errors="replace"))


class Override(Struct, frozen=True):
    """These expressions of the user's give `new` whenever they would give `old`."""

    old: int
    new: int
    spans: dict[str, list[Span]]  # by the `text_key` of a file


class ReplayConfig(Struct, frozen=True, kw_only=True):
    role: Literal["watch", "record", "replay"] = "watch"
    batch_source: BatchSource = "none"  # where the data is recorded
    steps: int = 0
    source: str = ""  # the recording's directory
    lineages: tuple[str, ...] = ()  # of the recording's ranks
    reference: bool = False  # one process takes the data of all ranks
    micro_batches: int = 1  # the reference accumulates the ranks' batches in this many, each joined from some ranks
    joins_all: bool = False  # each of those is joined from all ranks instead, so every sample comes that many times
    interleaved: bool = False  # the reference takes a sample from each rank in turn, as `[rank::world_size]` dealt them
    shift: int = 0  # each rank replays the rank this much further on; the reference joins them from that one
    takes: tuple[int, ...] = ()  # for each rank, the one that it replays, if that is not itself
    float64: bool = False
    traced: int | None = None  # the step whose operations are recorded
    redrawn: frozenset[str] = frozenset()  # sites whose values are not replayed, and are drawn anew
    constant_draws: frozenset[str] = frozenset()  # sites whose draws all get the first value that was recorded there
    forecast: bool = False  # loaders give their real lengths, and schedules are run on past the last step
    world_size_override: Override | None = None  # for a script that starts a constant number of ranks
    batch_size_override: Override | None = None  # the script reads the joined batch size wherever it reads its own
    rescaled: dict[str, float] = {}  # by site, what the result of a division is multiplied by
    fixed_factors: dict[str, float] = {}  # by site, the Python number that a product or division gets in every step
    exact_accumulations: tuple[int, ...] = ()  # of each trainer that the recording gave to `make_exact`
    fixed_norms: bool = False  # BatchNorm ignores the statistics of its batch
    layout: LayoutConfig | None = None  # set where the ranks are no replicas of one process


class _Event(Struct, tag=True, array_like=True, frozen=True):
    pass


class ProcessHeader(_Event, frozen=True):
    lineage: str


class LaunchUnusable(_Event, frozen=True):
    """Nothing that this launch measured can be trusted."""

    reason: str


class OptimizerSize(_Event, frozen=True):
    """Of an optimizer that stepped in the first run."""

    weight_bytes: int


class Feature(_Event, frozen=True):
    """Something that the script uses, and where."""

    name: Literal[
        "data-parallel", "scaled-clip", "comm-hook", "lower-precision", "batch-size-override", "exact-trainer"
    ]
    place: Place | None
    detail: str = ""


# The recording


class UserFiles(_Event, frozen=True):
    """The user's code that had been loaded by the first step."""

    paths: list[str]


class StoredValue(_Event, frozen=True):
    """A value in this process's file of values."""

    key: str
    replica: int
    start: int
    batches: int = 0  # that loaders had delivered in this step


class RecordedPass(_Event, frozen=True):
    name: str  # the same in every launch, which the loader's number is not
    loader: int
    epoch: int
    batch_size: int | None
    length: int | None  # in batches, before it is shortened or replayed


class LoaderLength(_Event, frozen=True):
    name: str
    loader: int
    shown: int
    true: int
    batch_size: int | None


class TensorPart(Struct, frozen=True, array_like=True):
    """One rank's part of a parameter or buffer."""

    name: str
    digest: int
    start: tuple[int, ...] | None  # where a shard lies in the whole tensor
    trained: bool


class Weights(_Event, frozen=True):
    step: int
    moment: str
    pieces: list[TensorPart]


# The replay


class Unjoinable(_Event, frozen=True):
    """The reference found no way to join what the ranks had here."""

    site: str
    place: Place | None
    what: str


class JoinedDraw(_Event, frozen=True):
    """The reference joined the ranks' draws here, which is right if its batch is theirs in the same order."""

    site: str
    place: Place | None
    is_normal: bool  # such noise is added to the data, and decides no mask or count


class AssumedJoin(_Event, frozen=True):
    """The reference joined something in a way that suits most scripts."""

    place: Place | None
    what: str
    is_per_sample: bool = False  # draws that are each made for one sample


class BatchSizes(_Event, frozen=True):
    """The script's batch size on a rank and in the reference, and what the reference was given."""

    rank: int
    own: int
    joined: int
    place: Place | None = None  # the call that made the batch, unless a loader did


# Training


class GradientSketch(Struct, frozen=True, array_like=True):
    name: str
    sketch: bytes  # float64. The mean over the ranks is the sketch of the whole gradient
    sharded: bool


class ParamGroup(Struct, frozen=True):
    settings: dict[str, float]
    set_at: Place | None  # where its learning rate was last written


class OptimizerStep(_Event, frozen=True):
    place: Place | None
    is_plain_sgd: bool
    number: int  # of the optimizer, in the order in which they were made
    made_at: Place | None
    backward_at: Place | None
    clipped_at: Place | None
    clip_limit: float | None
    backwards: int
    batches: list[BatchKey]  # delivered since the last step
    inputs: int  # a checksum of the model's inputs that adds up over ranks and batches
    sizes: list[int]  # their leading dimensions
    groups: list[ParamGroup]
    gradients: dict[Stage, list[GradientSketch]]
    ticks: int  # steps of this optimizer's scheduler so far
    clip_sees: Literal["all", "shard", "nothing"] = "all"  # of the gradient: FSDP1 shards it, and ZeRO takes it away


class ScheduleForecast(_Event, frozen=True):
    made_at: Place | None
    stepped_at: Place | None
    ticks: int  # that really happened
    rates: list[float]  # of the first group after each tick, and on into the future
    error: str = ""  # that the scheduler raised before its own end, and so ended `rates`


class TracedOp(_Event, frozen=True):
    """A call of torch that computed a tensor. Its number is its position among a process's ops."""

    name: str
    site: str  # the same for this call in every launch
    count: int  # of earlier calls at this site for the same backward pass and replica
    backward: int  # backward passes before it in this step
    replica: int
    inputs: list[int]
    stack: tuple[Place, ...]
    library: Place | None
    module: str
    made_at: Place | None  # of that module, if it is a BatchNorm
    grad: bool
    shape: tuple[int, ...]
    sketch: bytes  # float64; empty if the values were not read
    sample: bytes  # uint32, sorted: the lowest hashes of its distinct values. Empty for integers
    numbers: list[float]  # Python's, among its arguments
    facts: list[str]
    lengths: tuple[int, ...] = ()  # the leading dimension of each tensor that it was given, which may be a view


class CustomFunction(_Event, frozen=True):
    """A torch.autograd.Function of the user's, through which a backward pass of the traced step goes."""

    forward: Place  # the last line of each
    backward: Place


Recorded = UserFiles | StoredValue | RecordedPass | LoaderLength | Weights
ScalingEvent = (
    ProcessHeader
    | LaunchUnusable
    | OptimizerSize
    | Feature
    | Recorded
    | Unjoinable
    | JoinedDraw
    | AssumedJoin
    | BatchSizes
    | OptimizerStep
    | ScheduleForecast
    | TracedOp
    | CustomFunction
    | LayoutEvent
)
