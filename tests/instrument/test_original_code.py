"""Which readers of a function's code take its markers away."""

import inspect

import pytest

from instep.instrument.original_code import registry

SOURCE = "def train():\n    return 'original'\n"


@pytest.fixture
def train(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(SOURCE)
    original, rewritten = (compile(text, path, "exec") for text in (SOURCE, SOURCE.replace("original", "rewritten")))
    registry.add(rewritten, original)
    exec(rewritten, names := {})
    return names["train"]


@pytest.mark.parametrize("read", [inspect.signature, inspect.getfile, inspect.getsourcefile, inspect.getsource])
def test_a_function_keeps_its_markers_when_a_launcher_looks_up_its_source(train, read):
    read(train)
    assert train() == "rewritten"


def test_any_other_reader_gets_the_original(train):
    assert "original" in train.__code__.co_consts
