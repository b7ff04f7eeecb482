"""What the launches of the `scaling` question are asked to do, and the events that they write."""

from typing import Literal

from msgspec import Struct

from instep.check.events import BatchKey
from instep.report.places import Place

SUFFIX = ".scaling"
TAPE_SUFFIX = ".tape"

Seam = Literal["loader", "rows", "none"]
Stage = Literal["backward", "unclipped", "final"]


class Orders(Struct, frozen=True, kw_only=True):
    role: Literal["watch", "record", "replay"] = "watch"
    seam: Seam = "none"  # where the data is recorded
    steps: int = 0
    source: str = ""  # the recording's directory
    lineages: tuple[str, ...] = ()  # of the recording's ranks
    reference: bool = False  # one process plays all ranks
    own_ranks: int = 0  # the script starts this many ranks whatever it is told, and must be made to start one
    turns: int = 1  # the reference takes the ranks' batches in this many turns, and joins those of one turn
    shift: int = 0  # each rank replays the rank this much further on; the reference joins them from that one
    float64: bool = False
    traced: int | None = None  # the step whose operations are recorded
    redrawn: frozenset[str] = frozenset()  # sites whose values are not replayed, and are drawn anew
    flattened: frozenset[str] = frozenset()  # sites whose draws all get the first value that was recorded there
    forecast: bool = False  # loaders give their real lengths, and schedules are run on past the last step
    told: "Sizes | None" = None  # the script reads the joined batch size wherever it reads its own
    rescaled: dict[str, float] = {}  # by site, what the result of a division is multiplied by
    pinned: dict[str, float] = {}  # by site, the Python number that a product or division is given in every step
    fixed_norms: bool = False  # BatchNorm ignores the statistics of its batch


class _Event(Struct, tag=True, array_like=True, frozen=True):
    pass


class Born(_Event, frozen=True):
    lineage: str


class Failed(_Event, frozen=True):
    """Nothing that this launch measured can be trusted."""

    reason: str


class Pace(_Event, frozen=True):
    """What one step of the first run cost."""

    seconds: float
    weight_bytes: int


class Feature(_Event, frozen=True):
    """Something that the script uses, and where."""

    name: Literal["data-parallel", "scaled-clip", "comm-hook", "narrow", "told-its-batch"]
    place: Place | None
    detail: str = ""


# The recording


class Stored(_Event, frozen=True):
    """A value on this process's tape."""

    key: str
    replica: int
    start: int
    size: int


class Pass(_Event, frozen=True):
    name: str  # the same in every launch, which the loader's number is not
    loader: int
    epoch: int
    batch_size: int | None
    length: int | None  # in batches, before it is shortened or replayed


class Length(_Event, frozen=True):
    name: str
    loader: int
    shown: int
    true: int
    batch_size: int | None


class Piece(Struct, frozen=True, array_like=True):
    """One rank's part of a parameter or buffer."""

    name: str
    digest: int
    start: tuple[int, ...] | None  # where a shard lies in the whole tensor
    trained: bool


class Weights(_Event, frozen=True):
    step: int
    moment: str
    pieces: list[Piece]


# The replay


class Loose(_Event, frozen=True):
    """The reference found no way to join what the ranks had here."""

    site: str
    place: Place | None
    what: str


class Noise(_Event, frozen=True):
    """The reference joined the ranks' draws here, which is right if its batch is theirs in the same order."""

    site: str
    place: Place | None
    is_normal: bool  # such noise is added to the data, and decides no mask or count


class Assumed(_Event, frozen=True):
    """The reference joined something in a way that suits most scripts."""

    place: Place | None
    what: str


class Sizes(_Event, frozen=True):
    """The script's batch size on a rank and in the reference, and what the reference was given."""

    rank: int
    own: int
    joined: int


# Training


class Gradient(Struct, frozen=True, array_like=True):
    name: str
    sketch: bytes  # float64. The mean over the ranks is the sketch of the whole gradient
    sharded: bool


class Group(Struct, frozen=True):
    settings: dict[str, float]
    set_at: Place | None  # where its learning rate was last written


class Step(_Event, frozen=True):
    place: Place | None
    optimizer: str  # its class
    number: int  # of the optimizer, in the order in which they were made
    made_at: Place | None
    backward_at: Place | None
    clipped_at: Place | None
    clip_limit: float | None
    backwards: int
    batches: list[BatchKey]  # delivered since the last step
    inputs: int  # a checksum of the model's inputs that adds up over ranks and batches
    sizes: list[int]  # their leading dimensions
    groups: list[Group]
    gradients: dict[Stage, list[Gradient]]
    ticks: int  # steps of this optimizer's scheduler so far


class Schedule(_Event, frozen=True):
    made_at: Place | None
    stepped_at: Place | None
    ticks: int  # that really happened
    rates: list[float]  # of the first group after each tick, and on into the future


class Op(_Event, frozen=True):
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


Recorded = Stored | Pass | Length | Weights
Event = Born | Failed | Pace | Feature | Recorded | Loose | Noise | Assumed | Sizes | Step | Schedule | Op
