"""Digests of a tensor's bits. They see order and a single ulp, and on a GPU they never make the host wait."""

import ctypes

import torch
from xxhash import xxh3_64_intdigest

MASK = (1 << 63) - 1  # a digest fits a signed 64-bit word
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK = 1 << 20
_ODD = -0x61C8864680B583EB


def digest(tensor: torch.Tensor, start: int = 0, stop: int | None = None) -> int | torch.Tensor:
    """Digest elements `start:stop` of a plain dense tensor, in row-major order.

    The result is an int for a CPU tensor, and otherwise a scalar on the tensor's device: see `Batch`.
    """
    if not tensor.is_cpu:
        return digest_in_place(tensor.detach().reshape(-1)[start:stop])
    if not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    size, total = tensor.element_size(), tensor.numel()
    length = max((total if stop is None else min(stop, total)) - start, 0) * size
    return xxh3_64_intdigest(_bytes_at(tensor.data_ptr() + start * size, length, 0x100) if length else b"") & MASK


_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def digest_in_place(flat: torch.Tensor) -> torch.Tensor:
    """A position-weighted sum of the bits, in integer arithmetic, which is exact in any order of reduction."""
    words = flat.contiguous().view(_WORDS.get(flat.element_size(), torch.int64))
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        mixed = (torch.arange(start + 1, start + 1 + len(block), device=flat.device) * _ODD ^ block) * _ODD
        total += (mixed ^ (mixed >> 29)).sum()
    return total & MASK


class Batch:
    """Digests on their way to the host."""

    def __init__(self, digests: list[int | torch.Tensor]) -> None:
        self._digests = digests
        self._copies: list[tuple[list[int], torch.Tensor, torch.Event]] = []
        by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
        for index, each in enumerate(digests):
            if not isinstance(each, int):
                by_device.setdefault(each.device, {})[index] = each
        for device, scalars in by_device.items():
            copy = torch.stack(list(scalars.values())).to("cpu", non_blocking=True)
            self._copies.append((list(scalars), copy, torch.accelerator.current_stream(device).record_event()))

    def ready(self) -> bool:
        return all(event.query() for _, _, event in self._copies)

    def values(self) -> list[int]:
        """This waits for the device unless the batch is `ready`."""
        for indices, copy, event in self._copies:
            event.synchronize()
            for index, value in zip(indices, copy.tolist(), strict=True):
                self._digests[index] = value
        return self._digests  # type: ignore[return-value]
