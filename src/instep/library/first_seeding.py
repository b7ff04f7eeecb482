"""Whether torch's generator was drawn from before anything seeded it, which a Trainer's own seeding would hide.

This imports no torch.
"""

import sys
from typing import Any

import wrapt

from instep.torch_compat import patch

CHOSEN_SEEDS = 1 << 32  # a larger seed of torch's was not chosen by the script


class FirstSeeding:
    def __init__(self) -> None:
        self.was_late = False  # it was a Trainer's, and came after draws
        self._undo: patch.Undo | None = None

    def watch(self) -> None:
        wrapt.register_post_import_hook(self._wrap, "torch")

    def _wrap(self, torch: Any) -> None:
        self._undo = patch.wrap(torch, "manual_seed", self._seed)

    def _seed(self, manual_seed: Any, *args: Any, **kwargs: Any) -> Any:
        assert self._undo
        self._undo()
        torch = sys.modules["torch"]
        if torch.initial_seed() >= CHOSEN_SEEDS and _is_in_trainer():
            unused = torch.Generator().manual_seed(torch.initial_seed())
            self.was_late = not unused.get_state().equal(torch.get_rng_state())
        return manual_seed(*args, **kwargs)


def _is_in_trainer() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_qualname.endswith("Trainer.__init__"):
        frame = frame.f_back
    return frame is not None


FIRST_SEEDING = FirstSeeding()
