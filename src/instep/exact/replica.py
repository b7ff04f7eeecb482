"""What the parts of a run share on one rank."""

import weakref
from collections.abc import Iterable
from itertools import zip_longest

import torch
from torch import nn

from instep.exact import data_check, environment
from instep.exact import model as models
from instep.exact.carried_state import CarriedState
from instep.exact.control_channel import ControlChannel
from instep.exact.cursors import Cursors
from instep.exact.data_comparison import DataComparison
from instep.exact.doubts import Doubts
from instep.exact.errors import ExactError, SharedError
from instep.exact.external_state import ExternalState
from instep.exact.gradients import Gradients
from instep.exact.own_generators import OwnGenerators
from instep.exact.rng_streams import RngStreams
from instep.exact.script.loop_entries import LoopEntries
from instep.exact.statistics import Statistics
from instep.library import control_flow, generators, seeds

LOSS_COLUMNS = 2  # a shard's row holds its summed loss and its weight, and then its running statistics
WRITES_BYTES = 8
DATA_BYTES = 2 * data_check.DIGITS  # of the epoch's digest, and the step's

FINISH_THE_LOOP = (
    "Every shard counts towards the gradient, so let the loop over a step's shards run to its end: use `continue` to "
    "leave a shard out, and `break` in the loop over steps"
)


class Replica:
    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        channel: ControlChannel,
        seed: int,
        shards: int,
        ignored: Iterable[str],
    ) -> None:
        self.device, self.channel, self.seed, self.shards = device, channel, seed, shards
        self.gradients = Gradients(model, device, channel)
        self.statistics = Statistics(model)
        self.monitor = models.ModelMonitor(model, self.statistics.known(), ignored)
        self.external_state = ExternalState(model, self.monitor.is_ignored, self.device)
        self.carried_state = CarriedState(model, self.monitor.is_ignored)
        self.origin = control_flow.stack()  # a loop around this makes a run each time, and is none of this run's
        self.doubts, self.loop_entries = Doubts(), LoopEntries()
        weakref.finalize(self, self.doubts.report)  # which also runs at exit
        self.cursors = Cursors(self.doubts, self.loop_entries)
        self.data_comparison = DataComparison(channel)
        self.callers = generators.Callers(model)
        self.own_generators = OwnGenerators()
        self.table_shape = (-(-shards // channel.size), LOSS_COLUMNS + self.statistics.width)
        double = any(parameter.dtype == torch.float64 for parameter in self.gradients.parameters)
        self.loss_dtype = torch.float64 if double else torch.float32
        self.precisions = environment.precisions(device)  # in the latest shards
        self.saved_precisions: dict[str, str] = {}  # of a loaded state, until shards run
        self.threads = torch.get_num_threads()
        self.overlap = self.verify_next = self.closed = False
        self.compare_data = True
        self.is_deterministic = torch.are_deterministic_algorithms_enabled()  # or no shard repeats its bits
        self.owner: object = None
        self.step = 0
        self.ran_shards = self.has_loader = self.bypassed = False  # see misuse
        self.maps = (0, 0)  # a step, and how many times `map` ran since
        self.thread: int | None = None  # the one that is running shards
        self._owned = generators.held_by(*(modules := list(model.modules())))
        named = generators.used_by(*dict.fromkeys(map(type, modules)))
        self._models = {f"model{path}": each for path, each in named.items()}
        self._lent: generators.Named = {}  # the script's own, while shards run
        self.streams = RngStreams(seed, device, self._owned, self.doubts, self.loop_entries)

    @property
    def payload(self) -> int:
        """The bytes that a shard loop brings to its synchronization."""
        rows, columns = self.table_shape
        table = 8 * rows * columns if self.device.type == "cpu" else 0
        return WRITES_BYTES + DATA_BYTES + self.gradients.flag_count + table

    def require_equal(self, facts: list[str]) -> None:
        self.channel.synchronize("the creation of an Exact")
        first = self.channel.share(facts)
        own = next((pair for pair in zip_longest(first, facts, fillvalue="nothing") if pair[0] != pair[1]), None)
        for rank, pair in enumerate(self.channel.collect(own)):
            if pair:
                raise SharedError(
                    f"rank 0 has {pair[0]} where rank {rank} has {pair[1]}. All ranks need the same arguments, model, "
                    "kind of device and version of torch"
                )

    def reseed(self, *key: int | str) -> None:
        """For a shard. Between steps, `streams` does this."""
        seeds.reseed((self.seed, *key), {**self._lent, **self._owned}, self.device)

    def end_resume(self) -> None:
        """The run has moved on from the state that it loaded, if any."""
        self.streams.end_resume()
        self.cursors.loaded = None

    def require_idle(self, event: str, also_closed: bool = False) -> None:
        if self.closed and not also_closed:
            raise ExactError(f"{event}, but the run is closed")
        if self.thread is not None:
            raise ExactError(f"{event} while a loop over shards was still open. {FINISH_THE_LOOP}")
