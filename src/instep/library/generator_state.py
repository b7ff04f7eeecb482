"""Gets, sets, seeds and digests the state of a generator of torch's, numpy's or Python's, without waiting for a GPU."""

import random
import struct
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from instep.torch_compat.memory import MASK, digest_memory

if TYPE_CHECKING:
    from instep.library.generators import Generator

GLOBAL_PYTHON: random.Random = random.seed.__self__  # type: ignore[attr-defined]

_PYTHON_STATE = struct.Struct("<625I")  # the 624 words of a Mersenne Twister, and its position


def global_numpy() -> "np.random.RandomState":
    """This imports numpy.random, which neither numpy nor torch does."""
    return np.random.mtrand._rand


def get_state(generator: "Generator") -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: "Generator", state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed(generator: "Generator", value: int) -> None:
    """A RandomState takes 32 bits, and torch's CPU generator keeps no more than those."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    elif isinstance(generator, np.random.RandomState | random.Random):
        generator.seed(value)
    else:
        generator.manual_seed(value)


def digest(generator: "Generator") -> int:
    """Equal in any process for equal states. A normal value that Python or numpy has saved for later is left out."""
    if hasattr(generator, "manual_seed"):
        held: Any = generator.get_state()  # type: ignore[union-attr]
        return digest_memory(held.data_ptr(), held.nbytes)
    if isinstance(generator, random.Random):
        packed = _PYTHON_STATE.pack(*generator.getstate()[1])
        return _digest(packed[-4:] + packed[:-4])
    state = get_state(generator)
    if state["bit_generator"] == "MT19937":
        return _digest(state["state"]["key"].tobytes() + int(state["state"]["pos"]).to_bytes(4, "little"))
    return _digest(repr({name: value for name, value in state.items() if "gauss" not in name}).encode())


def _digest(data: bytes) -> int:
    return xxh3_64_intdigest(data) & MASK
