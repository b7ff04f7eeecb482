"""Learns which positions of the loaded batch the model first gets, as under sequence and context parallelism."""

from collections import Counter
from typing import Any

import torch

from instep.check import events
from instep.check.probes import contents, journal, position, timeline
from instep.check.shorten import loaders
from instep.instrument.probe import Probe
from instep.torch_compat import modes

_MOST_POSITIONS = 8192  # each takes a digest
_MOST_ELEMENTS = 1 << 20  # of a tensor that is copied; tokens have fewer


class SequenceSliceProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._loaded: list[torch.Tensor] = []
        self._is_done = False

    def install(self) -> None:
        self.keep(loaders.listen(delivered=self._delivered), position.listen(forward=self._forward))

    @journal.shielded
    def _delivered(self, key: events.BatchKey, batch: Any) -> None:
        if not self._is_done:
            with modes.without_overrides(), modes.without_modes():
                self._loaded = [each.clone() for each in _sequences(batch)]  # `context_parallel` slices in place

    @journal.shielded
    def _forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_done or not (torch.is_grad_enabled() and timeline.is_model(module)):
            return
        self._is_done, loaded, self._loaded = True, self._loaded, []
        with modes.without_overrides(), modes.without_modes():
            found = (_positions(part.cpu(), whole.cpu()) for part in _sequences((args, kwargs))[:1] for whole in loaded)
            if positions := next(filter(None, found), None):
                journal.write(events.SequenceSlice(positions))


def _sequences(value: Any) -> list[torch.Tensor]:
    plain = (each for each in contents.tensors(value) if contents.has_rows(each) and each.ndim > 1)
    return [each.detach() for each in plain if each.shape[1] <= _MOST_POSITIONS and each.numel() <= _MOST_ELEMENTS]


def _positions(part: torch.Tensor, whole: torch.Tensor) -> tuple[int, ...]:
    """Those whose values are unique. There are none unless `part` is a slice that has half of `whole` at most."""
    if (len(part), part.shape[2:]) != (len(whole), whole.shape[2:]) or 2 * part.shape[1] > whole.shape[1] + 1:
        return ()
    kept, loaded = (contents.rows_of([each.transpose(0, 1)], _MOST_POSITIONS) for each in (part, whole))
    counts, wanted = Counter(loaded), {*kept}
    if not wanted <= counts.keys():
        return ()
    return tuple(at for at, digest in enumerate(loaded) if digest in wanted and counts[digest] == 1)
