"""What a rank tells the guard: codes for its ring, and the log entries that give them meaning.

An entry is logged before any code that refers to it. Hashes are the same in every process.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from instep.report.places import Place

# A code's top bits say what kind of event it is.
TAG = 60
BODY = (1 << TAG) - 1
MARK = 0 << TAG  # a marker in the user's code; the value is autograd's sequence number, or IN_BACKWARD
ISSUE = 1 << TAG  # a call and its index in its channel; the value is its size
WAIT = 2 << TAG  # the rank begins to wait for an asynchronous ISSUE with the same body; the value is a stream
ORDER = 3 << TAG  # a loop over a set or dict begins; the value is the key of its LoopOrder
BACKWARD = 4 << TAG  # the key of a BackwardGraph; the value is the sequence number that the graph counts from
STEP = 5 << TAG  # the value is the number of finished optimizer steps
SAMPLE = 6 << TAG  # the key of a Sample; the value digests its weights, and has its part in the low bits
ROW = 7 << TAG  # one parameter of the next SAMPLE: its index, and a digest of its gradient; the value is its weights'

IN_BACKWARD = -1

INDEX_BITS = 36
INDEX = (1 << INDEX_BITS) - 1
REPLICA_SET_SHIFT = 40  # of a replica set's key within a sample's
GRADIENT_BITS = 40  # of a ROW
SOURCE_SHIFT = 22  # of a source's key within a marker

# A marker's role at its site.
UNTAKEN, TAKEN, JOIN = range(3)


def key(*parts: object, bits: int = TAG) -> int:
    return xxh3_64_intdigest(ascii(parts).encode()) >> 64 - bits


# The elements that a sample covers: all that are ever sampled, all at the end of the job, or certain slices.
PART_BITS = 16
EVERYTHING, FINAL = range(2)


def sample_key(replica_set: int, *identity: int) -> int:
    """Ranks compare the samples that have the same key."""
    return (
        replica_set >> REPLICA_SET_SHIFT << REPLICA_SET_SHIFT
        | hash((replica_set, *identity)) >> 8 & (1 << REPLICA_SET_SHIFT) - 1
    )


def set_of(key: int) -> int:
    """The number by which the judge knows a replica set, from its key or from that of one of its samples."""
    return key >> REPLICA_SET_SHIFT


def row(index: int, gradient: int) -> int:
    return ROW | index << GRADIENT_BITS | gradient % (1 << GRADIENT_BITS)


def row_of(code: int) -> tuple[int, int]:
    """A ROW's index and its digest of the gradient."""
    return divmod(code & BODY, 1 << GRADIENT_BITS)


def part_of(*identity: int) -> int:
    return 2 + hash(identity) % ((1 << PART_BITS) - 2)


def marker(source: int, site: int, role: int) -> int:
    return source << SOURCE_SHIFT | site << 2 | role


def site_of(code: int) -> tuple[int, int]:
    """A marker's source key and site number."""
    return (code & BODY) >> SOURCE_SHIFT, code % (1 << SOURCE_SHIFT) >> 2


def call_of(code: int) -> int:
    return (code & BODY) >> INDEX_BITS


# A statement that looks as if it changes these, or draws random numbers.
Act = Literal["weights", "gradients", "hyperparameters", "draw"]
SiteKind = Literal["function", "statement", "if", "loop", "try", "except", "match", "case", "operand", "tensor"] | Act

# What the text of a branch's arms suggests, or that a loop is a comprehension.
Hint = Literal["", "sets-flag", "cuts-graph", "inline"]


class MarkerSite(Struct, array_like=True):
    """A construct in the user's code that carries markers."""

    kind: SiteKind
    parent: int  # the site around it, or -1
    region: int  # the function or loop whose switch turns it on
    line: int  # of its condition
    span: tuple[int, int]  # its first and last lines
    source: str
    columns: tuple[int, int] | None
    hint: Hint = ""


class LogRecord(Struct, tag=True):
    pass


class SourceFile(LogRecord):
    key: int
    file: str
    sites: bytes  # a list of MarkerSite as msgpack, decoded only for a diagnosis


class Muted(LogRecord):
    """A region ran so often that its markers were switched off."""

    source: int
    region: int


class RankJoined(LogRecord):
    job: str
    rank: int
    world: int
    pid: int
    store: tuple[str, int] | None  # the address of the job's TCPStore
    local_world: int  # how many ranks torchrun started here, or 0 if not known


class Channel(Struct, frozen=True):
    """A sequence of calls on which its members must agree: a group's collectives, or one rank's sends to another."""

    key: int
    family: int  # channels that become unchecked together
    pair: bool
    blocks_host: bool  # as on gloo; on NCCL a call returns at once and blocks a stream
    listed: tuple[int, ...]
    strided: bool  # `listed` holds the arguments of a range, so that the messages of a large job stay small

    @classmethod
    def of(cls, key: int, family: int, members: tuple[int, ...], *, pair: bool, blocks_host: bool) -> "Channel":
        stride = members[1] - members[0] if len(members) > 2 else 0
        bounds = (members[0], members[-1] + 1, stride) if stride > 0 else None
        strided = bounds if bounds and members == tuple(range(*bounds)) else None
        return cls(key, family, pair, blocks_host, strided or members, bool(strided))

    @property
    def members(self) -> Sequence[int]:
        """Of a pair, the sender comes first."""
        return range(*self.listed) if self.strided else self.listed


Origin = Literal["user", "backward", "bucket", "wrapper", "setup"]
HOST, THREAD = "host", "thread"
LATER = "later"  # a wait that is sure to come, but that holds up nothing yet


def stream_lane(stream: int) -> str:
    return f"stream {stream:x}"


DEFAULT_STREAM = stream_lane(0)


class Collective(LogRecord):
    """Everything about a collective but its size."""

    number: int
    channel: Channel
    op: str
    dtype: str
    root: int | None
    reduce: str
    synchronous: bool
    awaited: bool  # torch's C++ code issued it, and will wait for it unseen
    lane: str  # HOST, THREAD or a stream: what stands still while it waits
    origin: Origin
    via: str  # the autograd node or the library function that issued it
    stack: tuple[Place, ...]  # the user's frames, innermost first
    signature: int  # with the size in its low bits, this is what members must agree on
    loops: tuple[int, ...]  # the ORDER codes of the loops around it
    carries_objects: bool = False  # pickled ones, which may say themselves what they are


SIZE_BITS = 40
SIZE = (1 << SIZE_BITS) - 1


class Unchecked(LogRecord):
    """From here on, the rank's calls in this family of channels cannot be counted."""

    family: int
    reason: str


class LoopOrder(LogRecord):
    key: int  # 30 bits for the items as a set, then 30 for their order
    items: list[str]


class Parameter(Struct, array_like=True):
    name: str
    size: int
    made: Place | None  # where its module was built
    wrapped: Place | None  # where its wrapper was, if it has one
    frozen_at_wrap: bool = False
    is_matrix: bool = False
    defined: Place | None = None  # the line that built its module, which may lie in a constructor
    to_local: Place | None = None  # where it was taken out of its DTensor, with no placements for its gradient
    assigned: Place | None = None  # the line that gave it to its module


class ReplicaSet(LogRecord):
    """Parameters of one optimizer, or buffers of one model, that should be equal on the same ranks."""

    key: int
    owned: bool  # a wrapper keeps them equal
    beside_wrapper: bool
    parameters: list[Parameter]
    optimizer: Place | None
    # Of "possible copies" the judge learns who holds each. "scalars" are buffers of integers or of one number.
    kind: Literal["parameters", "possible copies", "buffers", "scalars", "statistics"] = "parameters"
    steps_in_forward: bool = False  # the optimizer's first step was taken inside a module's forward


class PossibleCopy(Struct, array_like=True):
    """A parameter of a split model, of which other ranks may hold copies though nothing declares it."""

    shape: tuple[int, ...]  # of this rank's part
    declared: int = 0  # an index into `OptimizerLayout.declared`
    region: int | None = None  # the part of the autograd graph, between collectives, in which it is used
    is_alone: bool = False  # its module has only vectors of this length, as a normalization layer does
    embedding: Parameter | None = None  # itself, if it is an nn.Embedding's on a pipeline's stage


class OptimizerLayout(LogRecord):
    """What one rank knows, at an optimizer's first step, of how the model is split. Sets are given by `set_of`."""

    by_hand: list[tuple[int, ...]] = []  # the groups and peers with which it exchanges activations
    by_dtensor: list[tuple[int, ...]] = []
    stages: list[int] = []  # its neighbours in a pipeline
    declared: list[tuple[int, ...]] = []  # the ranks of its parameters' meshes, and of its DDP, FSDP1 and ZeRO-3 groups
    parameters: dict[int, list[PossibleCopy]] = {}  # by set
    outer: list[int] = []  # the regions that hold the loss and also feed a collective
    buffers: dict[int, int] = {}  # sets outside DDP. Each is a copy only where this set of parameters is, unless 0
    is_complete: bool = False  # each parameter is known for a shard, or is a possible copy
    left_out: int = 0  # trained tensors that no module holds, or whose memory cannot be read


class Sample(Struct, array_like=True):
    """Digests of some parameters around one optimizer step."""

    key: int
    replica_set: int
    step: int
    chosen: list[int]
    part: int
    place: Place | None
    since: list[int]  # the step at which each slice was last sampled, or -1
    draws: bool = False  # the optimizer's step has drawn from a global generator
    written: bool = False  # of a final sample: the weights may have been changed since the last step
    sync: Literal["synced", "no_sync", "bypassed"] = "synced"
    sync_place: Place | None = None
    before: list[int] = []
    gradients: list[int] = []
    after: list[int] = []
    hyperparameters: list[dict[str, float]] = []
    initial: list[int] = []  # of buffers outside DDP, in their first sample: the digests from before training
    is_early: bool = False  # of buffers: it was taken after the step, so the script may yet have synchronized them


class BackwardGraph(Struct):
    """What one backward pass reaches. The first node stands for the roots."""

    sequence: list[int | None]
    edges: list[list[int]]
    targets: dict[int, str]  # the names of parameters, and of custom functions in angle brackets


class Raised(Struct):
    summary: str
    stack: tuple[Place, ...]
    traceback: str


class Snapshot(Struct):
    """Where a rank is at one moment."""

    stack: tuple[Place, ...] = ()
    module: str = ""
    in_collective: bool = False
    stalled: bool = False  # it has been in one call to native code for some seconds
    issuing: bool = False  # stalled as it issues a collective, as when NCCL sets up a communicator
    in_device_sync: bool = False  # stalled in a wait for the default stream
    unfinished_sends: list[tuple[int, int]] = []  # the channels and indices of those that a stream stands in
    other_threads: bool = False  # user's code is running on them, and might yet issue a collective
    handling: Raised | None = None
    samples: list[Sample] = []


Fate = Literal["running", "left", "stopped", "raised", "unreduced", "lost_peer", "vanished"]


class RankEnded(LogRecord):
    """`left` is a clean end, `stopped` one that instep caused, `lost_peer` an error about a lost peer, and `unreduced`
    DDP's error about unused parameters. A rank that `vanished` could not say."""

    fate: Fate
    stack: tuple[Place, ...] = ()
    error: Raised | None = None
    unused: list[Parameter] = []


class GuardFailed(LogRecord):
    """A probe broke, and the rank records no more."""

    reason: str


LogEntry = (
    SourceFile
    | Muted
    | RankJoined
    | Collective
    | Unchecked
    | LoopOrder
    | ReplicaSet
    | OptimizerLayout
    | RankEnded
    | GuardFailed
)
