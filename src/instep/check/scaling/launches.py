"""The launches of the comparison: one that records, and any number that replay it."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from instep.check import events as check_events
from instep.check.launch.session import Session
from instep.check.launch.supervisor import Launch
from instep.check.scaling import events as scaling_events
from instep.check.scaling.analysis import NoVerdict, size_reads
from instep.check.scaling.analysis.data_flow import DataFlow
from instep.check.scaling.launch_events import ScalingRecords

PLUGIN = "instep.check.scaling.probes.plugin"


class ReplayFailed(NoVerdict):
    """The script failed in a replay."""

    def __init__(self, reason: str, run: ScalingRecords) -> None:
        super().__init__(reason)
        self.run = run


def events_of(launch: Launch) -> ScalingRecords:
    return ScalingRecords.read(launch.directory, [rank.lineage for rank in launch.ranks])


class ReplayLauncher:
    def __init__(self, session: Session, batch_source: scaling_events.BatchSource, steps: int, is_light: bool) -> None:
        self.session, self._is_light = session, is_light
        self._one_rank: scaling_events.Override | None = None
        self._user_files: list[str] = []
        self._devices: int | None = None
        self.config = scaling_events.ReplayConfig(batch_source=batch_source, steps=steps)

    def change(self, **changes: Any) -> None:
        """For all later launches."""
        self.config = replace(self.config, **changes)

    def record(self) -> ScalingRecords:
        launch = self._launch("recording", replace(self.config, role="record"))
        self.change(
            role="replay",
            source=str(launch.directory),
            lineages=tuple(rank.lineage for rank in launch.ranks),
        )
        recording = _usable_records(launch, "when it was recorded")
        self._user_files = sorted({path for each in recording.of(scaling_events.UserFiles) for path in each.paths})
        trainers = (each for each in recording.of(scaling_events.Feature, 0) if each.name == "exact-trainer")
        self.change(exact_accumulations=tuple(int(each.detail) for each in trainers))
        return recording

    @cached_property
    def data_flow(self) -> DataFlow:
        """Of the code that the recording ran."""
        return size_reads.read_files(self._user_files)

    def ranks(self, **changes: Any) -> ScalingRecords:
        config = replace(self.config, micro_batches=1, rescaled={}, batch_size_override=None, **changes)
        launch = self._launch("batches swapped between ranks" if config.shift else "replaying the batches", config)
        return _usable_records(launch, "in float64" if config.float64 else "in a replay")

    def reference(self, **changes: Any) -> ScalingRecords:
        config = replace(self.config, reference=True, world_size_override=self._one_rank, **changes)
        launch = self._launch("single-process reference", config)
        if launch.world > 1 and not self._one_rank:
            self._one_rank = size_reads.one_rank(self.data_flow, launch.world)
            if self._one_rank:
                return self.reference(**changes)
        if launch.world > 1:
            raise NoVerdict(f"the script starts {launch.world} ranks even where it has one device")
        if not launch.run.everywhere(check_events.Forward):
            if self._devices is None and not self.session.solo:  # it may refuse a machine with one GPU
                self._devices = self.session.nproc
                return self.reference(**changes)
            if not launch.problem:
                raise NoVerdict("the script ends without training when it is run as one process")
        return _usable_records(
            launch, "on one process in float64" if config.float64 else "on one process with all samples"
        )

    def both(self, shift: int = 0, **changes: Any) -> tuple[ScalingRecords, ScalingRecords]:
        """The ranks and the reference, side by side where there is memory for that."""
        if not self._is_light:
            return self.ranks(shift=shift, **changes), self.reference(**changes)
        with ThreadPoolExecutor(1) as pool:
            reference = pool.submit(self.reference, **changes)
            return self.ranks(shift=shift, **changes), reference.result()

    def _launch(self, label: str, config: scaling_events.ReplayConfig) -> Launch:
        return self.session.launch(
            f"{label}, float64" if config.float64 else label,
            world=1 if config.reference else None,
            devices=self._devices if config.reference else None,
            plugins={PLUGIN: msgspec.to_builtins(config)},
            steps=config.steps,
            grad_scaler=False,
            autocast=False if config.float64 else None,
            is_altered=True,
            arguments=self.session.job.against if config.reference else (),
        )


def _usable_records(launch: Launch, when: str) -> ScalingRecords:
    run = events_of(launch)
    if failures := run.of(scaling_events.LaunchUnusable):
        raise NoVerdict(failures[0].reason)
    if launch.ending == "crashed":
        raise ReplayFailed(f"{when}, {launch.problem}{launch.crash.place}", run)
    if launch.problem:
        raise ReplayFailed(f"{when}, {launch.problem}", run)
    return run
