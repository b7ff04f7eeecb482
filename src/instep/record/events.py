"""What `instep run --record` writes: one log a process, holding a fingerprint of everything that it saw."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from instep.report.places import Place

# Format 1 has other fingerprints on devices, none for tensors under torch.func, and fewer kinds of event.
FORMAT = 2  # raise it whenever a fingerprint is computed in another way, or equal runs would seem to diverge
OLDEST_FORMAT = 1
SUFFIX = ".rec"
PLAN_VARIABLE = "INSTEP_RECORD"
IMPORT = "tensor"  # the name of the operation that makes a tensor of an array or of Python's numbers
SHARDED = "sharded weights"  # the name of a fact: each rank has only a part of some parameter

Depth = Literal["step", "module", "op"]
DEPTHS: tuple[Depth, ...] = get_args(Depth)
Count = Annotated[int, Meta(ge=0)]

Kind = Literal[
    "batch",  # from a DataLoader
    "field",  # one key or item of a batch
    "input",  # of an outermost module
    "output",
    "loss",  # what backward starts from
    "gradient",  # of one parameter, as the optimizer finds it
    "setting",  # one number in an optimizer's group
    "weights",  # one parameter, after a step
    "state",  # one tensor that the optimizer keeps, after a step
    "initial",  # one parameter or buffer, before its model's first recorded call
    "final",  # one parameter, as it was left after the last step
    "leaf",  # one tensor that backward will reach, in a job without an optimizer
    "saved",  # one tensor, array or number that the job writes to a file; its constant stands for the file's name
    "converted",  # one tensor that leaves torch as an array, a list or a pickle
    "variable",  # one tensor that the script's global variables hold at exit
    "generator",  # a global generator at the end of a step in which it moved
    "module",
    "backward",  # the gradient that reaches a module's output
    "op",
    "collective",  # it has no values, and only orders the ranks' events
]
# The other kinds are recorded at every depth.
DEPTH_OF: dict[str, Depth] = {"module": "module", "backward": "module", "op": "op", "collective": "op", "state": "op"}
Phase = Literal["other", "data", "forward", "evaluation", "backward", "optimizer"]

Caveat = Literal[
    "",
    "unread",  # some input could not be read
    "unwritten",  # some input came from torch.empty, and may still hold anything
    "received",  # the operation is a collective, and its values are what a later event found in one of its buffers
    "unreadable",  # the value itself could not be read, or not all of it
    "undecided",  # it is not decisive, but may well be state of the training, so runs that differ in it are not equal
    "text",  # the field of a batch holds only text or Python's numbers
]

# An event is a row of `Events.ids` and a row of `Events.values`.
SITE, LAYOUT = range(2)
INPUTS, CONSTANTS, GENERATOR, OUTPUTS = range(4)
ID_TYPE, VALUE_TYPE = "<u4", "<u8"
ID_BYTES, VALUE_BYTES, LINK_BYTES = 2 * 4, 4 * 8, 2 * 4


class RecordPlan(Struct, frozen=True):
    """What one launcher asks of its processes."""

    launch: str
    depth: Depth
    first: Count = 0
    last: Count | None = None
    command: tuple[str, ...] = ()  # what followed `instep run`, without the flags for recording or any text


class Site(Struct, frozen=True, array_like=True):
    """What was computed, and where. Many events share one."""

    kind: Kind
    name: str
    phase: Phase = "other"
    decisive: bool = True  # its values are part of the training, and not perhaps a timer's or uninitialised
    place: Place | None = None
    module: str = ""  # the module that was running, or whose backward was
    node: str = ""  # the autograd node that was running
    caveat: Caveat = ""
    own_generator: bool = False  # it is handed a torch.Generator, and leaves the global one alone
    caller: Place | None = None  # of the function that `place` is in, if the user's code called it


class RecordEntry(Struct, tag=True):
    pass


class Start(RecordEntry):
    format: int
    plan: RecordPlan
    rank: Count | None  # None for a process outside any job of several
    world: Count
    process: str
    began: float
    restart: Count = 0  # how often torchrun had restarted the job


class Facts(RecordEntry):
    """Versions, hardware and numeric settings. Written again when they change."""

    step: Count
    values: dict[str, str]


class Events(RecordEntry):
    """Events of one step, with the sites and layouts that they are the first to use. Both are numbered from 0."""

    number: Count
    step: Count
    ends_step: bool
    sites: list[Site]
    layouts: list[str]  # such as "float32[8, 4] on cpu"
    ids: bytes
    values: bytes
    links: bytes  # pairs of positions within the step: an event, and an operation that wrote one of its tensors


class Gap(RecordEntry):
    """Something could not be recorded, so the record cannot show that two runs are equal."""

    reason: str


class End(RecordEntry):
    chunks: Count  # how many Events came before
    error: str = ""  # the type of the exception that ended the process


LogEntry = Start | Facts | Events | Gap | End
