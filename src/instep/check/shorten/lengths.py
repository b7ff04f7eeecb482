"""Makes a training dataset seem smaller, so that samplers, loaders and the script's own sums agree on short epochs."""

import builtins
import sys
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, Dataset

from instep.check.launch.plan import Resumable
from instep.instrument import hooks, user_code
from instep.instrument.probe import Probe

_CONTAINERS = ("builtins.", "torch.Tensor", "numpy.")  # a script has many of these with a row for each sample
_SAMPLERS = "torch.utils.data.", "instep.library."


def kind_of(dataset: object) -> str:
    return f"{type(dataset).__module__}.{type(dataset).__qualname__}"


class LengthProbe(Probe):
    def __init__(self, resumable: Resumable) -> None:
        super().__init__()
        self._lengths = resumable.lengths
        self._kinds = {kind for kind in resumable.dataset_kinds if not kind.startswith(_CONTAINERS)}
        self._sampled: dict[int, object] = {}  # by id; they are kept, so that no other object takes it

    def install(self) -> None:
        real, lengths = len, self._lengths

        def shown(value: Any, /) -> int:
            size = real(value)
            return lengths[size] if size in lengths and self._is_shortened(value, sys._getframe(1)) else size

        self.replace(builtins, "len", shown)
        self.keep(hooks.on_made(DataLoader, self._note_loader))

    def _note_loader(self, loader: DataLoader) -> None:
        self._sampled[id(loader.dataset)] = loader.dataset

    def _is_shortened(self, value: Any, caller: FrameType) -> bool:
        module = caller.f_globals.get("__name__") or ""
        if module.startswith(_SAMPLERS):
            self._sampled[id(value)] = value
            return True
        is_own_library = module.partition(".")[0] == type(value).__module__.partition(".")[0]
        if is_own_library and not user_code.is_user_file(caller.f_code.co_filename):
            return False
        return isinstance(value, Dataset) or kind_of(value) in self._kinds or id(value) in self._sampled
