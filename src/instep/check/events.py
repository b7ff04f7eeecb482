"""The events that the processes of a `check` launch write, each process to a file of its own."""

from typing import Literal

from msgspec import Struct

from instep.instrument.topology import Exchange, ModelLayout
from instep.report.places import Place

SUFFIX = ".check"
MOST_DRAWS = 32  # from one line of code, between two marks of progress
MOST_SCALARS = 64  # from one line of code
GLOBAL_STREAMS = {
    "torch": "torch's global generator",
    "cuda": "torch's CUDA generator",
    "numpy": "numpy's global generator",
    "random": "Python's `random`",
}


class BatchKey(Struct, frozen=True, array_like=True):
    loader: int  # in the order of their first len() or iter()
    epoch: int  # the loader's n-th iter()
    batch: int


class _CheckEvent(Struct, tag=True, array_like=True, frozen=True):
    pass


# The process


class Born(_CheckEvent, frozen=True):
    lineage: str  # the same in every launch: "1/0" is the first process that "1" started
    rank: int | None  # as the launcher set it


class Joined(_CheckEvent, frozen=True):
    rank: int
    world: int


class Remark(_CheckEvent, frozen=True):
    topic: Literal["substituted", "shortened", "cut", "stopped", "time limit", "scaled down", "dropped"]
    text: str


class Retry(_CheckEvent, frozen=True):
    """The launch is of no use as it was set up."""

    reason: Literal["own-ranks", "one-process", "heavy"]
    parameters: int = 0


class Skipped(_CheckEvent, frozen=True):
    """A loop jumped to its last iteration."""

    backwards: int  # about how many backward passes that left out
    place: Place | None = None
    iterations: int = 0  # that the whole loop has


class Interval(_CheckEvent, frozen=True):
    """The count of a `count % interval == 0` has grown."""

    site: str
    backwards: float  # backward passes for each one that it grew by
    is_divisor: bool  # the script also divides by this interval


class Stopped(_CheckEvent, frozen=True):
    reason: Literal["steps", "epochs", "work", "time", "size"]


class Work(_CheckEvent, frozen=True):
    """What the forward passes have computed so far."""

    multiply_adds: int
    forwards: int


class Crashed(_CheckEvent, frozen=True):
    """The exception that ended the script."""

    error: str  # its type and message
    traceback: str


class ProbeFailed(_CheckEvent, frozen=True):
    text: str


# The model's size


class ScaledDown(_CheckEvent, frozen=True):
    model: str  # its class
    config_module: str
    config_class: str
    fingerprint: str  # of the config at full size
    parameters: int
    scaled_parameters: int
    changes: tuple[tuple[str, int, int], ...]  # a size's name, and what it was before and after


class LeftAtFullSize(_CheckEvent, frozen=True):
    """A Transformers model that could have been scaled down."""

    parameters: int


class MemoryNeeded(_CheckEvent, frozen=True):
    """More than there is."""

    parameters: int
    bytes: int  # on each rank
    ranks: int
    available: int  # to all ranks
    what: str  # they are needed for


# Loading


class LoaderInfo(_CheckEvent, frozen=True):
    number: int
    stack: tuple[Place, ...]  # where it was made
    maker: str  # the package whose code made it, or "" for the user's own
    sampler_place: Place | None  # where its DistributedSampler was made
    split_place: Place | None  # where its Subset was made, or its Hugging Face dataset was loaded or split
    stream_place: Place | None  # an iterable dataset's `__iter__`
    iterable: bool
    drops_last: bool
    shuffles: bool  # a sampler says that it does
    replacement: bool  # it is meant to repeat samples, or to draw only some
    partitions: bool  # its sampler promises that the ranks together see the whole dataset
    members: int  # a digest of its subset's indices, or 0
    size: int | None
    source: int  # which of this process's underlying datasets it reads
    stores_rows: bool  # the dataset holds its samples, and does not just compute them from the index
    exact: bool  # it belongs to `instep.Exact`
    stores_arrays: bool = False  # what it holds are the samples' numbers, and not names or seeds for them
    lists_indices: bool = False  # the script gave it the indices themselves, and no sampler that computes them
    sampler_classes: tuple[str, ...] = ()  # those of its samplers that the user wrote, to match `Place.function`
    from_random_split: bool = False  # its dataset is one of the parts that `random_split` gave
    concatenated: bool = False  # its dataset is also one of the parts of a ConcatDataset
    stores_table: bool = False  # the dataset reads its samples from an Arrow table


class Length(_CheckEvent, frozen=True):
    loader: int
    length: int


class PassBegan(_CheckEvent, frozen=True):
    loader: int
    epoch: int
    place: Place | None
    cycled: bool = False  # it is read as part of an endless stream
    batches: int | None = None  # that the whole epoch has, by its `len()`
    set_epoch: tuple[int, Place] | None = None  # what the user's code has told its sampler since the last pass


class Cycled(_CheckEvent, frozen=True):
    """`itertools.cycle` began this pass, and will keep its batches."""

    loader: int
    epoch: int


class StaleSeed(_CheckEvent, frozen=True):
    """A dataset seeds its samples by an attribute that was changed after its persistent workers took their copies."""

    loader: int
    epoch: int
    attribute: str


class Indices(_CheckEvent, frozen=True):
    """More of what the sampler gave, whether or not it was loaded."""

    loader: int
    epoch: int
    indices: bytes  # int64, into the underlying dataset
    batches: int
    last_size: int
    complete: bool  # the sampler has ended


class Loaded(_CheckEvent, frozen=True):
    key: BatchKey
    worker: int | None
    size: int
    contents: list[int]  # a digest of each sample, for iterable datasets


class Delivered(_CheckEvent, frozen=True):
    key: BatchKey
    digest: int
    place: Place | None = None  # that asked for it, if it is an epoch's first


class Skimmed(_CheckEvent, frozen=True):
    """Batches of a stream that were loaded only to learn what they hold."""

    loader: int
    epoch: int
    batches: list[int]
    complete: bool  # the stream has ended


class PassEnded(_CheckEvent, frozen=True):
    loader: int
    epoch: int
    altered: bool  # the script got less of it than the loader holds


class SampleDigests(_CheckEvent, frozen=True):
    """Samples of an underlying dataset, loaded with the same augmentation for each."""

    source: int
    size: int
    indices: list[int]
    contents: list[int]
    drew: bool = False  # loading a sample made a draw
    rich: bool = False  # the samples hold measurements, so two are not equal by chance
    stored: int = 0  # a digest of some rows as the dataset stores them, before any transform


class SampleDigestsFailed(_CheckEvent, frozen=True):
    source: int
    reason: str


# Training


class Forward(_CheckEvent, frozen=True):
    """The outermost call of a module that has parameters."""

    place: Place | None
    evaluating: bool  # without gradients, or in eval mode
    sizes: list[int]  # the leading dimension of each input
    rows: list[int]  # a digest of each row of the inputs
    inputs: int
    positions: int = 0  # the first input's two leading dimensions together, such as a batch's tokens
    caller: Place | None = None  # of the function that `place` lies in, when evaluating
    rich: bool = False  # it is evaluating rows that hold measurements


class Output(_CheckEvent, frozen=True):
    """What the last forward pass gave, if it was evaluating."""

    rows: list[int]


class Backward(_CheckEvent, frozen=True):
    place: Place | None
    loss: int
    is_nan: bool = False
    value: float = 0.0  # the sum of the loss's elements
    is_scalar: bool = True  # and not the activations from which a pipeline's earlier stage begins


class Stepped(_CheckEvent, frozen=True):
    place: Place | None
    optimizer: int  # in the order of their first steps
    gradients: int
    weights: int
    each_gradient: list[int] = []  # in an optimizer's first step, a digest of each weight matrix's, unless zero


class SequenceSlice(_CheckEvent, frozen=True):
    """The model's first input was only these positions, along the second dimension, of the batch that was loaded."""

    positions: tuple[int, ...]


class Frameworks(_CheckEvent, frozen=True):
    """Those through which a backward pass ran, as the catalogue names them. The one that runs the loop is first."""

    names: tuple[str, ...]


class Parts(_CheckEvent, frozen=True):
    """Of each model, when it first ran. A draw may have these sizes for the model's sake, and not the batch's."""

    shapes: list[tuple[int, ...]]  # of its parameters
    depths: list[int]  # the lengths of its lists of layers
    weights: int  # a digest


class Summed(_CheckEvent, frozen=True):
    """A small tensor that was summed over the ranks during or after an evaluation."""

    place: Place | None
    numbers: list[float]


class Gathered(_CheckEvent, frozen=True):
    """Something was gathered from the ranks during or after an evaluation."""

    place: Place | None


class Scalar(_CheckEvent, frozen=True):
    """A number that the script computed or read from a tensor after such a sum or gather, as it would a metric."""

    place: Place | None
    value: float


class NondeterministicOp(_CheckEvent, frozen=True):
    """An operation that CUDA does not compute in a fixed order."""

    name: str
    place: Place | None


# Nondeterminism


class Origin(Struct, frozen=True, array_like=True):
    """How a stream came by its state."""

    stack: tuple[Place, ...]  # of the call that seeded or made it; empty if a library did, or nobody
    seeded: bool
    restored: Place | None = None  # a line that has since set its state again and again, or to another process's


class RandomDraw(_CheckEvent, frozen=True):
    stream: str  # "torch", "cuda", "numpy", "random", or one of those and " generator"
    name: str
    place: Place | None
    state: int  # a digest of the stream's state before the draw
    shape: tuple[int, ...]
    origin: Origin
    during: Literal["sampler", "sample", "collate", "forward", "no_grad", "weights", "other"]
    key: BatchKey | None  # of the batch being loaded, or of the first of the pass being sampled
    fresh: bool  # the stream was seeded while this very batch was loaded
    content: int = 0  # the digest of the sample that it went into, for iterable datasets
    like_parameter: bool = False  # the call reads a parameter of this shape, or is made by a module that has one
    factors: tuple[int, ...] = ()  # sizes that the call reads and that divide its length, if it does not read that

    @property
    def is_rollout(self) -> bool:
        """It samples each row from a distribution of its own, as for a policy's tokens or actions."""
        samples = self.name == "multinomial" or (self.name == "normal" and self.during == "no_grad")
        return samples and len(self.shape) > 1

    @property
    def is_a_librarys(self) -> bool:
        """It comes from a `random.Random` that no code of the user's made, as for the name of a temporary file."""
        return self.stream == "random generator" and not self.origin.stack


class Tally(_CheckEvent, frozen=True):
    """How often a line drew for one backward pass, where that is more often than was recorded."""

    place: Place | None
    name: str
    count: int


class Seeding(_CheckEvent, frozen=True):
    site: str
    stream: str
    stack: tuple[Place, ...]
    seed: int  # a digest


SuspectKind = Literal["stream", "draw", "entropy", "clock", "set", "hash", "empty", "completion", "thread", "listing"]


class Suspect(_CheckEvent, frozen=True):
    """Something that may differ from run to run. A launch can vary it by its key."""

    key: str
    kind: SuspectKind
    what: str
    stack: tuple[Place, ...]


Event = (
    Born
    | Joined
    | Remark
    | Retry
    | Skipped
    | Interval
    | Stopped
    | Work
    | Crashed
    | ProbeFailed
    | ScaledDown
    | LeftAtFullSize
    | MemoryNeeded
    | LoaderInfo
    | Length
    | PassBegan
    | Cycled
    | StaleSeed
    | Indices
    | Loaded
    | Delivered
    | Skimmed
    | PassEnded
    | SampleDigests
    | SampleDigestsFailed
    | Forward
    | Output
    | Backward
    | Stepped
    | ModelLayout
    | Exchange
    | SequenceSlice
    | Frameworks
    | Parts
    | Summed
    | Gathered
    | Scalar
    | NondeterministicOp
    | RandomDraw
    | Tally
    | Seeding
    | Suspect
)
