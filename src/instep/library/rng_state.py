"""A snapshot of every global generator."""

import random
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class RngState:
    """The state of Python's, numpy's and torch's generators, on every device. A `with` block restores it at its end."""

    python: tuple[Any, ...]
    numpy: dict[str, Any]
    cpu: torch.Tensor
    devices: dict[str, torch.Tensor]

    @classmethod
    def capture(cls, *, devices: bool = True) -> Self:
        """`devices=False` leaves accelerators alone, which matters in a process that will fork."""
        found = accelerators() if devices else []
        states = {str(device): torch.get_device_module(device).get_rng_state(device) for device in found}
        return cls(random.getstate(), _lists(np.random.get_state(legacy=False)), torch.get_rng_state(), states)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.devices:
            self._restore_devices()

    def _restore_devices(self) -> None:
        present = {str(device): device for device in accelerators()}
        for name in self.devices.keys() & present.keys():
            module = torch.get_device_module(present[name])
            # Reading starts the device. Until then writes are queued, and a queued seed would run after this one.
            module.get_rng_state(present[name])
            module.set_rng_state(self.devices[name], present[name])
        if absent := sorted(self.devices.keys() - present.keys()):
            warnings.warn(f"the state of {', '.join(absent)} was not restored: there is no such device", stacklevel=3)

    def state_dict(self) -> dict[str, Any]:
        """Plain values that load with `weights_only=True`. They are this rank's: save one for each rank."""
        return {"format": FORMAT, **vars(self)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        if state.get("format") != FORMAT:
            raise ValueError(f"this is not an RngState of format {FORMAT}: its format is {state.get('format')!r}")
        version, words, spare = state["python"]
        # `map_location` may have moved the tensors, and generators take their state from the host.
        devices = {name: tensor.cpu() for name, tensor in state["devices"].items()}
        return cls((version, tuple(words), spare), state["numpy"], state["cpu"].cpu(), devices)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []


def _lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _lists(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
