"""The launches of the comparison: one that records, and any number that replay it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from msgspec.structs import replace

from instep.check import events as check_events
from instep.check.launch.session import Session
from instep.check.launch.supervisor import Launch
from instep.check.scaling import events as scaling_events
from instep.check.scaling.analysis import NoVerdict
from instep.check.scaling.launch_events import Run

PLUGIN = "instep.check.scaling.probes.plugin"


class Broke(NoVerdict):
    """The script did not bear a replay."""

    def __init__(self, reason: str, run: Run) -> None:
        super().__init__(reason)
        self.run = run


def events_of(launch: Launch) -> Run:
    return Run.read(launch.directory, [rank.lineage for rank in launch.ranks])


class Launcher:
    def __init__(self, session: Session, seam: scaling_events.Seam, steps: int, is_light: bool) -> None:
        self.session, self._is_light = session, is_light
        self._own_ranks = 0
        self._devices: int | None = None
        self.orders = scaling_events.Orders(seam=seam, steps=steps)

    def change(self, **changes: Any) -> None:
        """For all later launches."""
        self.orders = replace(self.orders, **changes)

    def record(self) -> Run:
        launch = self._launch("recording", replace(self.orders, role="record"))
        self.change(role="replay", source=str(launch.directory), lineages=tuple(rank.lineage for rank in launch.ranks))
        return _sound(launch, "when it was recorded")

    def ranks(self, **changes: Any) -> Run:
        orders = replace(self.orders, turns=1, rescaled={}, told=None, **changes)
        launch = self._launch("swap control" if orders.shift else "replay", orders)
        return _sound(launch, "in float64" if orders.float64 else "in a replay")

    def reference(self, **changes: Any) -> Run:
        orders = replace(self.orders, reference=True, own_ranks=self._own_ranks, **changes)
        launch = self._launch("one process", orders)
        if launch.world > 1 and not self._own_ranks:
            self._own_ranks = launch.world
            return self.reference(**changes)
        if launch.world > 1:
            raise NoVerdict(f"the script starts {launch.world} ranks even where it has one device")
        if not launch.run.everywhere(check_events.Forward):
            if self._devices is None and not self.session.solo:  # it may refuse a machine with one GPU
                self._devices = self.session.nproc
                return self.reference(**changes)
            if not launch.problem:
                raise NoVerdict("the script ends without training when it is run as one process")
        return _sound(launch, "on one process in float64" if orders.float64 else "on one process with all samples")

    def both(self, shift: int = 0, **changes: Any) -> tuple[Run, Run]:
        """The ranks and the reference, side by side where there is memory for that."""
        if not self._is_light:
            return self.ranks(shift=shift, **changes), self.reference(**changes)
        with ThreadPoolExecutor(1) as pool:
            reference = pool.submit(self.reference, **changes)
            return self.ranks(shift=shift, **changes), reference.result()

    def _launch(self, label: str, orders: scaling_events.Orders) -> Launch:
        return self.session.launch(
            f"{label}, float64" if orders.float64 else label,
            world=1 if orders.reference else None,
            devices=self._devices if orders.reference else None,
            plugins={PLUGIN: msgspec.to_builtins(orders)},
            steps=orders.steps,
            grad_scaler=False,
        )


def _sound(launch: Launch, when: str) -> Run:
    run = events_of(launch)
    if failures := run.of(scaling_events.Failed):
        raise NoVerdict(failures[0].reason)
    if launch.ending == "crashed":
        raise Broke(f"{when}, {launch.problem}{launch.crash.place}", run)
    if launch.problem:
        raise Broke(f"{when}, {launch.problem}", run)
    return run
