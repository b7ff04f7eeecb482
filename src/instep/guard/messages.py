"""What watchers tell the judge, and what it tells them. Between hosts these travel as msgpack, never as pickles."""

from msgspec import Struct

from instep.guard.events import (
    BackwardGraph,
    Channel,
    Collective,
    Fate,
    LoopOrder,
    Muted,
    OptimizerLayout,
    RankEnded,
    ReplicaSet,
    Snapshot,
    SourceFile,
    Unchecked,
)

FORMAT = 2
HISTORY = 8  # samples in a trace excerpt


class CallRun(Struct, array_like=True):
    """Consecutive calls on one channel, as arrays of 64-bit words."""

    start: int
    signatures: bytes
    labels: bytes  # what each call is for; ranks may differ in this without fault


class PendingCall(Struct, array_like=True, frozen=True):
    """A call that a lane issues, waits for, or both."""

    lane: str
    channel: int
    index: int
    issues: bool
    waits: bool
    op: str
    root: int | None


class PendingCalls(Struct, array_like=True):
    """The moves that a quiet rank may not have got past, oldest first."""

    moves: list[PendingCall]
    lanes: dict[int, list[str]]  # those on which it has used each channel


class RankProgress(Struct, tag=True, omit_defaults=True):
    rank: int
    fate: Fate = "running"
    exited: bool = False
    channels: list[Channel] = []  # those that this rank has not used before
    runs: dict[int, CallRun] = {}
    unchecked: list[Unchecked] = []
    samples: dict[int, bytes] = {}  # by replica set, pairs of 64-bit words: a sample's key and its digest
    layouts: list[OptimizerLayout] = []
    rows: dict[int, bytes] = {}  # by set of possible copies, its ROW and SAMPLE events
    pending: PendingCalls | None = None
    moved: bool = False  # its last list of pending calls no longer holds
    failure: str = ""


class TraceRequest(Struct, tag=True):
    """A request for trace excerpts that end shortly after a call or a sample, or else at the present."""

    number: int
    ranks: list[int]
    entry: tuple[int, int] | None = None  # a channel and an index
    sample: int | None = None
    brief: bool = False  # only where the rank is


class TraceExcerpt(Struct, tag=True, omit_defaults=True):
    """All that a diagnosis needs to know of one rank."""

    ask: int
    rank: int
    step: int = 0  # before the first event
    events: bytes = b""
    from_start: bool = True
    tallies: dict[int, int] | None = None  # how often each marker was hit before the first event, if known
    calls: list[Collective] = []
    sources: list[SourceFile] = []
    muted: list[Muted] = []
    orders: list[LoopOrder] = []
    replica_sets: list[ReplicaSet] = []
    graphs: dict[int, BackwardGraph] = {}
    snapshot: Snapshot | None = None
    ended: RankEnded | None = None


class FindingMessage(Struct, tag=True):
    finding: bytes  # as JSON
    ends_job: bool
    stuck: list[int] = []  # ranks that can do nothing more, so that ending them loses nothing


class Notice(Struct, tag=True):
    text: str
    everywhere: bool = False  # each launcher shows it, and not only the judge's


class Release(Struct, tag=True):
    """Ranks that put off their exit may go."""

    final: bool = False  # the judge has nothing more to say
    gaps: dict[str, str] = {}  # by kind, why the job has not been checked in full
    examined: dict[str, str] = {}  # by kind, how much was compared
    not_applicable: dict[str, str] = {}  # by kind, why there was nothing to compare


Upward = RankProgress | TraceExcerpt
Downward = TraceRequest | FindingMessage | Notice | Release
