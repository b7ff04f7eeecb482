"""Which reads of the user's code give the batch size or the number of ranks. No name in these scripts says so."""

import ast
import os
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest

from instep.check.scaling.analysis import size_reads
from instep.check.scaling.analysis.data_flow import DataFlow
from instep.check.scaling.events import BatchSizes
from instep.check.scaling.probes import overrides
from instep.report.places import Place

pytestmark = pytest.mark.quick

SIZES = BatchSizes(4, 4, 8)


def flow_of(**files):
    return DataFlow({os.path.abspath(f"{name}.py"): text for name, text in files.items()})


def result_of(override, **files):
    """Run the files as modules, in order, and return the last one's `result`."""
    library = {"DataLoader": lambda data, *args, **kwargs: SimpleNamespace(batch_size=4), "lib": mock.MagicMock()}
    with mock.patch.dict(sys.modules):
        for name, text in files.items():
            module = sys.modules[name] = ModuleType(name)
            vars(module).update(library, options=SimpleNamespace(p=4, q=4))
            tree = overrides.rewrite(override, ast.parse(text), text) if override else ast.parse(text)
            exec(compile(tree, name, "exec"), vars(module))
    return module.result


def with_joined_size(sizes=SIZES, **files):
    return result_of(size_reads.BatchSizeReads(flow_of(**files), [sizes]).override(sizes), **files)


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("p = batch_size = 4\nDataLoader(0, p)\nresult = p * 2, batch_size", (16, 4)),
        ("DataLoader(0, batch_size=options.p, num_workers=options.q)\nresult = options.p, options.q", (8, 4)),
        ("c = {'p': 4, 'q': 4}\nDataLoader(0, c.get('p'))\nresult = c['p'], c['q']", (8, 4)),
        ("def f(a, b): DataLoader(0, b)\np = q = 4\nf(p, q)\nresult = p, q", (4, 8)),
        ("def f(p=4): return DataLoader(0, p), p\ndef g(p): return p\nresult = f()[1], g(4)", (8, 4)),
        ("def f(batch_size): pass\np = 4\nf(batch_size=p)\nresult = p", 4),
        ("class A:\n  def __init__(s, n): s.m = n\n  def f(s): DataLoader(0, s.m)\np = 4\nA(p)\nresult = p", 8),
        ("def f(): return options.q\nDataLoader(0, max(1, f() // options.p))\nresult = options.p, options.q", (4, 8)),
        ("p = 4\nk = {'batch_size': p}\nDataLoader(0, **k)\nresult = p", 8),
        ("p = 4\nlib.Arguments(per_device_train_batch_size=p)\nresult = p", 8),
        ("p, q = 16, 4.0\nDataLoader(0, p), DataLoader(0, q)\nresult = p, q", (16, 4.0)),
        ("p = 4\nDataLoader(0, p)\ndef f(x):\n  p = len(x)\n  return p\nresult = f('abcd'), p", (4, 8)),
        ("p = q = 4\nDataLoader(0, batch_sampler=lib.BatchSampler(lib.Data(q), p))\nresult = p, q", (8, 4)),
        ("c = {'batch_size': 4}\nlib.instantiate(c)\nresult = c['batch_size']", 8),
        ("a = DataLoader(0, 4)\nresult = a.batch_size", 8),
        ("DataLoader(0, options.p)\nmatch 4:\n  case options.p:\n    result = f'{options.p}'", "8"),
    ],
)
def test_only_what_flows_into_a_batch_size_changes(text, result):
    assert with_joined_size(train=text) == result


def test_a_size_is_followed_across_files():
    loading = "from first import p as n\nDataLoader(0, n)"
    last = "import first\nfrom first import p, q\nresult = p, q, first.p"
    assert with_joined_size(first="p = q = 4", second=loading, third=last) == (8, 4, 8)


@pytest.mark.parametrize(
    "batch",
    [
        "lib.stack([lib[j : j + q] for j in lib.randint(len(lib) - q, (p,))])",
        "lib[i * p : (i + 1) * p]",
        "lib.randn(p, q)",
    ],
)
def test_without_a_loader_the_size_is_that_of_the_call_that_made_the_batch(batch):
    text = f"p = q = 4\nfor i in range(5):\n  x = {batch}\nresult = p, q, i"
    source = text.splitlines()[2]
    sizes = BatchSizes(4, 4, 8, Place("train.py", 3, "", source, (6, len(source))))
    assert with_joined_size(sizes, train=text) == (8, 4, 4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n = len(a)\nm = p * 2\nt = 3 * n // m", True),
        ("t = len(a) / 4", True),
        ("total_steps = len(dataset) // q", False),
        ("steps = loss / p", False),
    ],
)
def test_a_length_that_is_divided_by_the_batch_size(text, expected):
    flow = flow_of(train=f"p = q0 = 4\nq = 3\nDataLoader(a, p)\n{text}")
    assert size_reads.BatchSizeReads(flow, [SIZES]).divides_a_length(4) is expected


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("p = q = 4\nlib.spawn(0, nprocs=p)\nresult = p, q", (1, 4)),
        ("n = options.p\nlib.spawn(0, nprocs=n)\nresult = options.p, options.q", (1, 4)),
        ("lib.spawn(0, args=(4, 3), nprocs=4)\nresult = lib.spawn.call_args.kwargs", {"args": (1, 3), "nprocs": 1}),
        ("lib.spawn(0, nprocs=4)\nresult = lib.spawn.call_args.kwargs", {"nprocs": 4}),
    ],
)
def test_a_constant_number_of_ranks_becomes_one(text, result):
    assert result_of(size_reads.one_rank(flow_of(train=text), 4), train=text) == result
