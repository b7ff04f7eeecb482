"""Flat buffers that hold gradients while the ranks sum them."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from itertools import accumulate
from operator import le

import torch
from torch import Tensor

from instep.exact.control_channel import ControlChannel
from instep.exact.tree import ReductionPlan
from instep.torch_compat import training as internals

ALIGNMENT = 512  # bytes, as torch's allocators give: kernels choose their order of summing by alignment
_HOST_MESSAGE, _LARGEST_BUCKET = 4 << 20, 32 << 20


class Pool:
    """For some gradients of one dtype, a buffer for each of this rank's slots. The first also receives the result.

    All ranks build it together.
    """

    is_returned: Callable[[], bool]  # whether the script has let go of all that `lend` gave it

    def __init__(
        self, shapes: Mapping[int, Tensor], slots: list[int], device: torch.device, channel: ControlChannel
    ) -> None:
        """`shapes` holds a meta tensor for each key."""
        self.shapes, self.slots = shapes, [max(count, 1) for count in slots]
        dtype = next(iter(shapes.values())).dtype
        self.unit = ALIGNMENT // dtype.itemsize
        starts = [0, *accumulate(max(-(-shape.numel() // self.unit), 1) * self.unit for shape in shapes.values())]
        multiple = self.unit * channel.layout.slices  # so that all slices of a bucket are equal, and aligned
        self.length = starts[-1] + -starts[-1] % multiple
        self._places = {
            key: (shape.shape, shape.stride(), start)
            for (key, shape), start in zip(shapes.items(), starts, strict=False)
        }
        self.everyone = self._map(dtype, channel)  # all ranks' buffers, on one host
        if self.everyone:
            self._use(self.everyone[channel.rank])
        else:
            self._use([torch.zeros(self.length, dtype=dtype, device=device) for _ in range(self.slots[channel.rank])])
        self.retired = False  # then all ranks build another at the end of the shard loop
        size = min(_HOST_MESSAGE * channel.size, _LARGEST_BUCKET) if device.type == "cpu" else _LARGEST_BUCKET
        size = max(size // dtype.itemsize // multiple, 1) * multiple
        self.buckets = [range(start, min(start + size, self.length)) for start in range(0, self.length, size)]
        keys = list(shapes)
        self.members = [
            frozenset(keys[bisect_right(starts, bucket.start) - 1 : bisect_right(starts, bucket.stop - 1)])
            for bucket in self.buckets
        ]
        self.blocks: dict[tuple[int, int], list[tuple[list[Tensor], list[Tensor]]]] = {}  # see exchange.sum_in_memory

    def fits(self, plan: ReductionPlan) -> bool:
        return not self.retired and all(map(le, plan.slots, self.slots))

    def lend(self, keys: set[int]) -> dict[int, Tensor]:
        """New tensors on the result, with which the script may do as it likes, such as assign to `.data`."""
        # Detached, so that optimizers may detach them in place, which a view does not allow.
        return {key: self._lent.as_strided(*place).detach() for key, place in self._places.items() if key in keys}

    def give_up(self) -> None:
        """Leave the result to the script, which has kept some of it."""
        if self.everyone:
            self.retired = True
        else:
            self._use([torch.zeros_like(self.flats[0]), *self.flats[1:]])

    def _use(self, flats: list[Tensor]) -> None:
        self.flats = flats
        self.views = [{key: flat.as_strided(*place) for key, place in self._places.items()} for flat in flats]
        self._lent, self.is_returned = internals.alias(flats[0])

    def _map(self, dtype: torch.dtype, channel: ControlChannel) -> list[list[Tensor]] | None:
        size = self.length * dtype.itemsize
        segment = channel.segment([size * count for count in self.slots])
        if segment is None:
            return None
        return [
            [
                torch.frombuffer(segment.memory, dtype=dtype, count=self.length, offset=start + slot * size)
                for slot in range(count)
            ]
            for start, count in zip(segment.starts, self.slots, strict=False)
        ]
