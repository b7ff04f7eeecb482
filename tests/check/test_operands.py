"""What the probes learn from the user's code follows from its values, and not from its names."""

import itertools
import sys
from itertools import count as numbers

import numpy as np
import pytest
import torch
from torch import nn

from instep.check.probes import datasets, endless
from instep.check.rng.probes import sizes
from instep.report.places import Place
from instep.torch_compat import numpy_methods

pytestmark = pytest.mark.quick


def again(values):
    while True:
        yield from values


class Stream(torch.utils.data.IterableDataset):
    image = torch.zeros(1)


class Repeats(Stream):
    def __iter__(self):
        yield self.image.repeat(3), "a".count("a"), *itertools.repeat(0, 2)


class Counts(Stream):
    def __iter__(self):
        return (self.image + each for each in numbers())


class Delegates(Stream):
    def __iter__(self):
        return self.samples()

    def samples(self):
        yield from again([self.image])


class Wraps(Stream):
    def __init__(self, inner):
        self.anything = inner

    def __iter__(self):
        return iter(self.anything)


@pytest.mark.parametrize(("kind", "is_endless"), [(Repeats, False), (Counts, True), (Delegates, True)])
def test_endless_streams(kind, is_endless):
    assert endless.looks_endless(kind()) == endless.looks_endless(Wraps(kind())) == is_endless


def test_a_wrapped_dataset_is_found_under_any_name():
    rows = torch.zeros(20, 2)
    subset = torch.utils.data.Subset(inner := torch.utils.data.TensorDataset(rows), range(20))
    assert [*datasets.layers(outer := Wraps(subset))] == [outer, subset, inner]


@pytest.mark.parametrize(
    ("call", "shape", "expected"),
    [
        ("randn_like(a.weight)", (8, 8), (True, ())),
        ("randn_like(weight)", (8, 8), (False, ())),
        ("randn(5 * len(weight))", (40,), (False, (5, 8))),
        ("randn(40, weight.shape[1])", (40, 8), (False, ())),
    ],
)
def test_where_a_shape_comes_from(call, shape, expected):
    def draws(unused=None, a=nn.Linear(8, 8), weight=torch.zeros(8, 8)):  # noqa: B008
        return sizes.of_call(Place("train.py", 1, source=call), sys._getframe(), shape)

    assert draws() == expected


def test_numpy_still_adds_through_this_function(monkeypatch):
    [(module, name)] = numpy_methods.sum_function()
    monkeypatch.setattr(module, name, lambda *args, **kwargs: np.float64(6))
    assert np.zeros(3).mean() == 2
