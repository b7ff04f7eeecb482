"""How the parts of a value become its fingerprint, and a tensor's layout its text. Recording and `diff` share these."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest


def of_parts(parts: list[Any], encode: Callable[[Any], bytes] = msgspec.msgpack.encode) -> int:
    """A tensor has two parts, its digest and its shape."""
    return xxh3_64_intdigest(encode(parts)) if parts else 0


def layout_text(dtype: str, shape: Sequence[int], device: str) -> str:
    return f"{dtype}{list(shape)} on {device}"


def shape_in(layout: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", layout.partition("[")[2].partition("]")[0])]
