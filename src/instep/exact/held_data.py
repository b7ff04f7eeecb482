"""Digests of what a dataset or a sampler holds in its attributes. No sample is loaded for them."""

import os
import re
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler
from xxhash import xxh3_64

from instep.library import nested
from instep.library.fingerprint import fingerprint
from instep.library.generators import is_scripts_class

_FEW = 64  # entries, of a container whose entries may be datasets themselves
_CHUNK = 1 << 14  # entries that are encoded at once, which bounds the memory
_MOST_ENTRIES = 1 << 22  # of one container, and so about a second
_MOST_OBJECTS = 1 << 16  # tensors and objects, each of which takes a call in Python; also about a second
_MOST_BYTES = 256 << 20  # of one array; of a larger one, evenly spaced rows are taken
_FOLDER = re.compile(rb'"/[^"]*/')  # of an absolute path, which may differ by host
_SCALARS = int, float, str, bytes, os.PathLike, np.generic, type(None)


def digests(owner: object, *, settings: bool, left_out: Collection[object] = ()) -> dict[nested.Path, str]:
    """`settings` are the attributes that are one number or string, such as a folder or the rank."""
    seen, encoder = {id(each) for each in left_out}, _Encoder()

    def expand(value: Any) -> nested.Children | None:
        if id(value) in seen:
            return []
        if type(value) in (list, tuple, dict):
            entries = value.values() if type(value) is dict else value
            return nested.children(value) if len(value) <= _FEW and any(map(_has_attributes, entries)) else None
        if not _has_attributes(value):
            return None
        seen.add(id(value))
        own = [(0, kind.copy(value)) for kind in (list, dict) if isinstance(value, kind)]  # type: ignore[arg-type]
        return [*own, *((nested.Attribute(name), each) for name, each in vars(value).items())]

    return {
        path: encoder.digest(leaf)
        for path, leaf in nested.walk(owner, expand)
        if id(leaf) not in seen and (settings or not isinstance(leaf, _SCALARS))
    }


def digest(values: list[Any]) -> str:
    return _Encoder().digest(values)


class _Encoder:
    def __init__(self) -> None:
        self._objects: dict[int, object] = {}  # held, so that no other takes an id
        self._encode = msgspec.json.Encoder(enc_hook=self._plain).encode

    def digest(self, value: Any) -> str:
        """Empty for what cannot be read."""
        with suppress(Exception):
            value = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            entries = value.items() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
            whole, rest = xxh3_64(), islice(entries, _MOST_ENTRIES)
            while chunk := list(islice(rest, _CHUNK)):
                whole.update(_FOLDER.sub(b'"', self._encode(chunk)))
            return whole.hexdigest()
        return ""

    def _plain(self, value: Any) -> Any:
        if isinstance(value, np.generic | os.PathLike):
            return value.item() if isinstance(value, np.generic) else os.fspath(value)
        if id(value) in self._objects or len(self._objects) >= _MOST_OBJECTS or isinstance(value, np.memmap):
            return None
        self._objects[id(value)] = value
        if type(value).__module__.startswith("pandas.") and hasattr(value, "to_numpy"):
            value = value.to_numpy()
        if isinstance(value, Tensor | np.ndarray):
            rows = value[:: -(-value.nbytes // _MOST_BYTES)] if value.nbytes > _MOST_BYTES else value
            return rows.tolist() if isinstance(rows, np.ndarray) and rows.dtype.kind in "OU" else fingerprint(rows)
        return vars(value) if _has_attributes(value) else None


def _has_attributes(value: object) -> bool:
    """Other libraries' objects hold files, locks and counts of their own."""
    kind = type(value)
    if issubclass(kind, nn.Module | type) or kind.__dictoffset__ == 0:
        return False
    return issubclass(kind, Dataset | Sampler | Namespace | SimpleNamespace) or is_scripts_class(kind)
