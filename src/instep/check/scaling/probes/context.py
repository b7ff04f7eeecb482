"""What the probes of one process share, and their base class."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from instep.check.probes import journal as check_journal
from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes import joining
from instep.check.scaling.probes.recorded_values import RecordedValues, ValueWriter
from instep.check.scaling.probes.sites import CallSites
from instep.instrument.journal import Journal
from instep.instrument.probe import Handle, Probe
from instep.torch_compat.modes import DispatchMode


class ProbeContext:
    def __init__(self, config: events.ReplayConfig, directory: Path) -> None:
        def path(suffix: str) -> Path:
            return directory / f"{os.getpid()}-{len(check_journal.lineage.name)}{suffix}"

        self.config = config
        # A probe that fails spoils the launch for this question only, and the script goes on.
        self.journal = Journal(lambda reason: events.LaunchUnusable(f"instep failed in {reason}"))
        self.journal.start(lambda: path(events.SUFFIX), lambda: events.ProcessHeader(check_journal.lineage.name))
        self.writer = ValueWriter(self.journal, lambda: path(events.VALUES_SUFFIX))
        self.recorded = RecordedValues(Path(config.source), config.lineages)
        self.sites = CallSites()
        self.batch_sizes: events.BatchSizes | None = None  # the first that were noted

    def note_sizes(self, sizes: events.BatchSizes) -> None:
        self.batch_sizes = self.batch_sizes or sizes
        self.journal.once(sizes)
        if self.config.batch_size_override:
            self.journal.once(events.Feature("batch-size-override", None))

    def ranks_of(self, micro_batch: int) -> list[int]:
        """The ranks of the recording whose data this process takes, for its batch or backward pass of this number."""
        config, world = self.config, self.recorded.world
        if not config.reference:
            return [config.takes[position.rank()] if config.takes else (position.rank() + config.shift) % world]
        groups = 1 if config.joins_all else config.micro_batches
        size = world // groups
        return [micro_batch % groups * size + (each + config.shift) % size for each in range(size)]

    def join(self, parts: Sequence[Any], axis: int, padding: Any = None) -> Any:
        """The ranks' values, in the order in which this launch takes their samples."""
        return joining.join(parts, axis, padding, self.config.interleaved)


class ScalingProbe(Probe):
    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context.journal.fail)
        self.context, self.config = context, context.config
        self.journal, self.recorded = context.journal, context.recorded

    def enter(self, mode: TorchFunctionMode | DispatchMode) -> None:
        """The handle holds the mode: torch 2.9 frees one that only its stack holds as soon as a tensor is printed."""
        mode.__enter__()
        self.keep(Handle(lambda: mode.__exit__(None, None, None)))

    def include(self, probe: Probe) -> None:
        """Install another probe, which is removed with this one."""
        probe.install()
        self.keep(probe)
