"""Where a draw's shape comes from, by the values that its call reads. Shapes alone are often equal by chance."""

from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from instep.check.probes import contents, operands
from instep.report.places import Place
from instep.torch_compat import modes


def of_call(place: Place, frame: FrameType, shape: tuple[int, ...]) -> tuple[bool, tuple[int, ...]]:
    """The fields `like_parameter` and `factors` of `events.Draw`, for a draw that is no scalar."""
    values, code = list(operands.read_by(place.running, frame)), frame.f_code
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    with modes.without_overrides():
        own = owner.parameters(recurse=False) if isinstance(owner, nn.Module) else ()
        parameters = [each for each in (*values, *own) if isinstance(each, nn.Parameter)]
        like_parameter = any(not nn.parameter.is_lazy(each) and each.shape == shape for each in parameters)
        sizes = {size for value in values for size in _sizes(value) if size > 1 and shape[0] % size == 0}
    return like_parameter, () if shape[0] in sizes else tuple(sorted(sizes))


def _sizes(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif isinstance(value, torch.Tensor | np.ndarray | Mapping) and not isinstance(value, nn.Parameter):
        yield contents.leading_size(value)
    elif isinstance(value, list | tuple) and value:
        yield len(value)
        if isinstance(value[0], torch.Tensor | int):
            yield from _sizes(value[0])
