"""What the `resume` question asks of a launch, and what its processes record."""

import ast
import struct
from enum import IntEnum
from typing import Literal

from msgspec import Struct

from instep.report.places import Place

SUFFIX = ".resume"

# A rank writes a `Signal`, its rank and a number into the first pipe, and waits for a byte in its own.
MESSAGE = struct.Struct("<BII")
TO_DRIVER, TO_RANK = "to-driver", "to-rank-{}"
PATH_TESTS = frozenset({"exists", "isfile", "is_file", "isdir", "is_dir"})
DRAWS_FILE, VALUES_FILE = "draws-{}.pickle", "values-{}.pickle"  # of each rank


class Signal(IntEnum):
    SAVED = 0  # nobody waits for an answer to this one
    STEPPED = 1  # with the steps that have finished
    WRITING = 2  # with the number of an `Opened`


def draw_site(place: Place | None, generator: str, function: str) -> str:
    return f"{place and place.site} {generator} {function}"


def expression_site(node: ast.expr, line: str) -> str:
    """A pass over the source is not told the file's name, so the text of the line stands for that."""
    return f"{node.lineno}:{node.col_offset}-{node.end_lineno}:{node.end_col_offset} {line.strip()}"


class Conditions(Struct, frozen=True, kw_only=True):
    """What is done about saves that no interval decides."""

    watched: frozenset[str] = frozenset()  # the sites of comparisons, and of calls that look for a checkpoint
    results: dict[str, bool] = {}  # by site, what a comparison gives when a save is due
    signal: int = 0  # that each rank gets when one is
    period: int = 0  # in steps
    step: int = 0  # without a period, a save is due once so many have finished

    def is_due(self, finished: int) -> bool:
        return finished % self.period == 0 if self.period else finished >= self.step


class PutBack(Struct, frozen=True, kw_only=True):
    """What a resumed launch takes over from the unbroken one, to learn whether that is all that it lacks."""

    draws_from: str = ""  # the directory of a launch
    draw_offsets: list[dict[str, int]] = []  # by rank and site: how many more draws that launch had made
    values_from: str = ""
    names: frozenset[str] = frozenset()  # of variables


class Config(Struct, frozen=True, kw_only=True):
    steps: int = 0  # after which the launch ends; with none, it is the first launch and is only watched
    waits_until: int = 0  # the last step after which the ranks wait for the driver to copy the files
    reports_writes: bool = False  # rank 0 also waits before it writes a file
    watched: frozenset[str] = frozenset()  # files whose reading shows that the script resumes
    keeps_values_at: int | None = None  # the step at whose start the variables' values are written out
    keeps_end: bool = False  # the state after the last step is recorded, and the files that the launch leaves are kept
    put_back: PutBack = PutBack()
    conditions: Conditions = Conditions()


class _ResumeEvent(Struct, tag=True, array_like=True, frozen=True):
    pass


class ResumeProcessStarted(_ResumeEvent, frozen=True):
    lineage: str


# The first launch


class Began(_ResumeEvent, frozen=True):
    """The first backward pass."""

    nanoseconds: int
    sources: list[str]  # the user's files
    signals: list[int]  # that the user's code handles


class Option(_ResumeEvent, frozen=True):
    """One of the script's own, from argparse."""

    flag: str
    takes_value: bool
    choices: tuple[str, ...]


class DatasetKind(_ResumeEvent, frozen=True):
    loader: int
    kind: str


# Files


class Serialized(_ResumeEvent, frozen=True):
    path: str  # empty for a buffer
    stack: tuple[Place, ...]
    by_trainer: bool  # a framework chose how and where
    backwards: int = 0  # that the process had made


class Opened(_ResumeEvent, frozen=True):
    """A file is about to be written from its start."""

    number: int
    path: str
    place: Place | None


class Replaced(_ResumeEvent, frozen=True):
    """A library wrote that file under another name, and then renamed it."""

    number: int


class Read(_ResumeEvent, frozen=True):
    """One of `Config.watched`, before the first step."""

    path: str
    place: Place | None


class Deserialized(_ResumeEvent, frozen=True):
    """Before the first step."""

    path: str  # empty for a buffer
    place: Place | None


class Looked(_ResumeEvent, frozen=True):
    """The script has asked the file system for something to load, before the first step."""

    exists: bool = False  # it tested one path, which was there


class Compared(_ResumeEvent, frozen=True):
    """One of `Conditions.watched`, for the first time since a step."""

    site: str
    sides: tuple[int | float | None, int | float | None]
    result: bool


class GeneratorSet(_ResumeEvent, frozen=True):
    """The state of a global generator, before the first step."""

    place: Place | None


# Steps


class ScriptVariable(Struct, frozen=True, array_like=True):
    """Any other value that the script holds."""

    name: str  # such as `ramp.seen`
    file: str
    scope: str  # the function that has it, or the class of the object; empty for a global
    identifier: str  # as its assignments spell it, such as `seen`
    digest: int = 0
    number: int | float | None = None


PieceKind = Literal["weights", "optimizer", "scheduler", "plateau", "scaler", "module", "tensors"]


class StatePiece(Struct, frozen=True, array_like=True):
    """A part of the state whose meaning is known."""

    kind: PieceKind
    name: str  # of an optimizer and its weights, its number; of a module or tensors, the variable
    parts: dict[str, int | float]  # digests and numbers
    made: Place | None = None
    loaded: Place | None = None  # by its `load_state_dict`
    likeness: int = 0  # equal for copies of the same weights
    modes: dict[str, int] = {}  # of a module: what its `state_dict` does not hold
    variable: ScriptVariable | None = None
    is_late: bool = False  # a scheduler that was made after its optimizer had been loaded


class LoopPosition(Struct, frozen=True, array_like=True):
    place: Place | None
    value: int
    remaining: int


class State(Struct, frozen=True, array_like=True):
    """At a step's first forward pass."""

    pieces: list[StatePiece]
    variables: dict[str, ScriptVariable]
    loops: list[LoopPosition]  # over ranges, the outermost first


class TrainingStep(_ResumeEvent, frozen=True):
    """It ends with the first optimizer step after a backward pass."""

    state: State
    inputs: list[int]  # a digest for each forward pass
    rows: list[list[int]]
    draws: dict[str, int]  # by site, how many the launch had made at the step's first backward pass


class StateAfterStep(_ResumeEvent, frozen=True):
    """Under `Config.keeps_end`. The last one is what a further step would begin from."""

    pieces: list[StatePiece]


class OptimizerSettings(_ResumeEvent, frozen=True):
    """The numbers in an optimizer's groups as it stepped. They belong to the last `TrainingStep`."""

    optimizer: str
    values: dict[str, float]


ResumeEvent = (
    ResumeProcessStarted
    | Began
    | Option
    | DatasetKind
    | Serialized
    | Opened
    | Replaced
    | Read
    | Deserialized
    | Looked
    | Compared
    | GeneratorSet
    | TrainingStep
    | StateAfterStep
    | OptimizerSettings
)
