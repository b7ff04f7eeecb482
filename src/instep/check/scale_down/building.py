"""Builds Transformers models for instep's own use: to count their parameters, and to make weights for them."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from instep.check.probes import draws
from instep.instrument.probe import Handle
from instep.torch_compat import modes, patch

# As they are before Accelerate's `init_empty_weights`, or a launch in float64, replaces them.
_REGISTERING = {name: getattr(nn.Module, name) for name in ("register_parameter", "register_buffer")}
_set_default_dtype = torch.set_default_dtype


class Builder:
    """The script's generators, devices and sharding have no part in what it builds, and no probe sees it draw."""

    def __init__(self) -> None:
        self.is_building = False

    def skeleton(self, model_class: Any, config: Any) -> nn.Module | None:
        """On the meta device, if it can be built from the config alone."""
        with suppress(Exception), self._apart(0), torch.device("meta"):
            return model_class(_plain(config))
        return None

    def count(self, model_class: Any, config: Any) -> int:
        """Of the parameters, or zero where that cannot be known."""
        for each in buildable_classes(model_class, config):
            if (model := self.skeleton(each, config)) is not None:
                model.tie_weights()  # type: ignore[operator]
                return sum(parameter.numel() for parameter in model.parameters())
        return 0

    def weights(self, model_class: Any, config: Any, seed: int) -> dict[str, torch.Tensor]:
        """As a checkpoint has them, with one name for each tied tensor."""
        with self._apart(seed):
            state = model_class(_plain(config)).state_dict(keep_vars=True)
            names = {id(tensor): name for name, tensor in reversed(state.items())}
            return {name: tensor.detach() for name, tensor in state.items() if names[id(tensor)] == name}

    def noise(self, shapes: dict[str, tuple[int, ...]], scale: float) -> dict[str, torch.Tensor]:
        """Vectors lie around one, since some of them are factors."""
        with self._apart(0):
            return {name: torch.randn(shape) * scale + (len(shape) == 1) for name, shape in shapes.items()}

    @contextmanager
    def _apart(self, seed: int) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(Handle(patch.replace(self, "is_building", True)))
            stack.enter_context(modes.with_modes_removed())
            stack.enter_context(draws.unobserved())
            stack.enter_context(_outside_zero_init())
            for name, method in _REGISTERING.items():
                stack.enter_context(Handle(patch.replace(nn.Module, name, method)))
            stack.callback(_set_default_dtype, torch.get_default_dtype())
            _set_default_dtype(torch.float32)
            stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
            torch.default_generator.manual_seed(seed)
            yield


def buildable_classes(model_class: Any, config: Any) -> Iterator[Any]:
    """Transformers' own come first, since the script's constructor may want more arguments, or have other effects."""
    for each in model_class.__mro__:
        is_model = each.__module__.startswith(("transformers.models.", "transformers_modules."))
        if is_model and hasattr(each, "config_class") and each.forward is not nn.Module.forward:
            yield each
    from transformers import MODEL_MAPPING  # slow to import, and seldom reached

    if type(config) in MODEL_MAPPING and isinstance(base := MODEL_MAPPING[type(config)], type):
        yield base
    yield model_class


def _plain(config: Any) -> Any:
    """A copy that asks for no kernel which this machine may lack."""
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    return config


@contextmanager
def _outside_zero_init() -> Iterator[None]:
    """DeepSpeed would shard each module as it is made, in collectives with the other ranks."""
    with ExitStack() as stack:
        if zero := sys.modules.get("deepspeed.runtime.zero.partition_parameters"):
            zero.shutdown_init_context()
            stack.callback(zero.restore_init_context)
        loading = sys.modules["transformers.modeling_utils"]
        stack.enter_context(Handle(patch.replace(loading, "is_deepspeed_zero3_enabled", bool)))
        yield
