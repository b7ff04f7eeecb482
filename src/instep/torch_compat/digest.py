"""Digests of a tensor's bits. They see order and a single ulp, and on a GPU they never make the host wait."""

from functools import lru_cache

import torch
from xxhash import xxh3_64_intdigest

from instep.torch_compat.memory import MASK, digest_memory

_WORDS = {1: torch.uint8, 2: torch.int16}
_WORD_BYTES = 4  # of the widest word
_KEYS = 1 << 18
_ROWS = 16  # of that many words are multiplied at once, which takes 32 MB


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
    return digest_memory(tensor.data_ptr() + start * size, length)


def is_of_zeros(value: int | torch.Tensor, tensor: torch.Tensor, start: int, stop: int) -> bool:
    """Whether the digest of a CPU tensor's slice is that of zeros. On a device such a digest is itself zero."""
    length = max(min(stop, tensor.numel()) - start, 0) * tensor.element_size()
    return isinstance(value, int) and value == _digest_of_zeros(length)


@lru_cache(maxsize=1024)
def _digest_of_zeros(length: int) -> int:
    return xxh3_64_intdigest(bytes(length)) & MASK


def digest_in_place(flat: torch.Tensor) -> torch.Tensor:
    """The words' sum, each times an odd 64-bit key for its position, which is exact in any order of reduction.

    A word has at most 32 bits, so a change to one always shows, and changes to several cancel at odds of 2**-32.
    Each product is written and read back as 8 bytes, so a large tensor's narrow elements are joined into full words.
    """
    words = flat.as_strided([len(flat)], [1]) if len(flat) < 2 else flat.contiguous()
    words = words.view(_WORDS.get(flat.element_size(), torch.int32))
    stream = None if flat.is_cpu or flat.is_meta else torch.accelerator.current_stream(flat.device)
    keys = _keys(flat.device, stream)
    if len(words) <= _KEYS:
        return (words * keys[: len(words)]).sum()
    row = _KEYS * _WORD_BYTES // words.element_size()
    whole = len(words) // row
    blocks = words[: whole * row].view(whole, row).split(_ROWS) if whole else ()
    sums = [(_full_words(block) * keys).sum(1) for block in blocks]
    sums += [(rest * keys[: len(rest)]).sum(0, keepdim=True) for rest in words[whole * row :].split(_KEYS)]
    return digest_in_place(torch.cat(sums))


def _full_words(block: torch.Tensor) -> torch.Tensor:
    """The digest must not depend on where in its storage a tensor begins."""
    aligned = block.storage_offset() * block.element_size() % _WORD_BYTES == 0
    return (block if aligned else block.clone()).view(torch.int32)


@lru_cache(maxsize=32)
def _keys(device: torch.device, stream: torch.Stream | None) -> torch.Tensor:
    """Each stream makes its own, so that none has to wait for another."""
    keys = torch.arange(1, _KEYS + 1, device=device)
    for odd in (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15):
        keys = keys * odd
        keys = keys ^ (keys >> 31 & 0x1FFFFFFFF)
    return keys | 1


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
                self._digests[index] = value & MASK
        return self._digests  # type: ignore[return-value]
