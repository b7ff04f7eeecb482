"""A Sampler and an RngState that instep 0.1.0 pickled still load.

`format-1/objects.pickle` holds a sampler of `range(12)` with seed 3 after one epoch, and the state after `seed(5)`.
"""

import pickle
import random
from pathlib import Path

import instep


def test_pickled_objects_go_on_where_they_were():
    stored = pickle.loads((Path(__file__).parent / "format-1" / "objects.pickle").read_bytes())
    assert type(stored["sampler"]) is instep.Sampler
    assert list(stored["sampler"]) == [4, 3, 11, 7, 1, 8, 10, 2, 9, 6, 5, 0]
    with instep.RngState.capture():
        stored["rng"].restore()
        assert random.random() == 0.6229016948897019
