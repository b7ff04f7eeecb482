"""The little that this question needs from the first run, which it leaves exactly as it is."""

from typing import Any

import torch
from torch.amp import GradScaler

from instep.check.probes import position
from instep.check.scaling import events
from instep.check.scaling.probes.clipping import ClippingProbe
from instep.check.scaling.probes.context import ProbeContext, ScalingProbe
from instep.instrument import hooks, steps
from instep.instrument.journal import shielded
from instep.report.places import Place

_MEASURED_STEPS = 8  # enough for each optimizer of a GAN to have stepped
_NEAR_THE_SCALE = 100  # a clipping limit within this factor of the loss scale was multiplied by it on purpose


class FirstRunProbe(ScalingProbe):
    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._scale = 0.0  # of the gradients that are being computed; zero if they are not scaled
        self._clipped: dict[int, Place | None] = {}  # by a parameter's id, where it was since the last scaled loss
        self._unscaled: set[int] = set()

    def install(self) -> None:
        self.include(ClippingProbe(self._clipping))
        self.keep(
            steps.listen(after=self._stepped),
            hooks.on_call(torch.nn.DataParallel, "parallel_apply", self._replicating),
            hooks.on_call(GradScaler, "scale", self._scaling),
            hooks.on_call(GradScaler, "unscale_", self._unscaling),
            hooks.on_call(GradScaler, "step", self._unscaling),
        )

    @shielded
    def _stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if steps.finished < _MEASURED_STEPS:
            held = (each for group in optimizer.param_groups for each in group["params"])
            self.journal.once(events.OptimizerSize(sum(each.numel() * each.element_size() for each in held)))

    def _replicating(self, /, *args: Any, **kwargs: Any) -> None:
        self.journal.once(events.Feature("data-parallel", None))

    @shielded
    def _scaling(self, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        self._scale = scaler.get_scale() if scaler.is_enabled() else 0.0
        self._clipped.clear()
        self._unscaled.clear()

    def _clipping(self, parameters: list[torch.Tensor], limit: float, is_local: bool) -> None:
        if self._scale > 1 and limit * _NEAR_THE_SCALE < self._scale:
            self._clipped.update(dict.fromkeys({id(each) for each in parameters} - self._unscaled, position.place()))

    @shielded
    def _unscaling(self, scaler: GradScaler, /, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for place in {self._clipped[key] for key in held & self._clipped.keys()}:
            self.journal.once(events.Feature("scaled-clip", place, f"{self._scale:g}"))
        self._unscaled.update(held)
