"""Each name that `make_exact` needs of a framework still exists, and each private one is in a list that is checked."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import instep
from instep.torch_compat import frameworks
from instep.torch_compat.frameworks import huggingface, lightning, metrics

PRIVATE = re.compile(r"(?<![\w*])_[a-z]\w*")
TRAINERS = Path(instep.__file__).parent / "exact" / "trainers"
# Those that only some objects have.
OF_TRL = {"_total_train_tokens": "sft", "_metrics": "sft", "_buffered_inputs": "grpo"}


def private_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute) and ast.unparse(each.value) != "self"}
    keywords = {each.arg for each in nodes if isinstance(each, ast.keyword) and each.arg}
    texts = [each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return {name for text in [*attributes, *keywords, *texts] if " " not in text for name in PRIVATE.findall(text)}


@pytest.mark.quick
def test_every_private_name_is_listed():
    listed = [*huggingface.NAMES, *lightning.NAMES, *lightning.MODULE_NAMES, *metrics.NAMES, *OF_TRL]
    listed.append(lightning.SHARE_SIGTERM)
    used = {name for path in Path(frameworks.__file__).parent.glob("*.py") for name in private_names(path)}
    assert used == {name for each in listed for name in PRIVATE.findall(each)}


@pytest.mark.quick
def test_the_adapters_reach_no_private_name_of_a_framework():
    own = {
        "_engine",
        "_getframe",
        "_fields",
        "_replace",
        "_shows_script",
        "_wants_training_data",
        "_batch_start",
        "_batch_end",
        "_due",
        "_value",
        "_allgather",  # how the names of some of torch's collectives begin
    }
    assert {name for path in TRAINERS.glob("*.py") for name in private_names(path)} <= own


@pytest.mark.quick
def test_a_missing_name_is_found_without_calling_a_property():
    class Trainer:
        state = property(lambda self: 1 / 0)

    trainer = Trainer()
    trainer.loop = Trainer()
    assert frameworks.missing(trainer, ["state", "loop.state", "loop._gone", "gone.state"]) == [
        "loop._gone",
        "gone.state",
    ]


@pytest.mark.slow
@pytest.mark.ci
def test_transformers_and_trl(tmp_path):
    from support import huggingface_jobs
    from support.trainer_ranks import result

    assert result(1, lambda: frameworks.missing(huggingface_jobs.language_model(tmp_path), huggingface.NAMES)) == []
    folder = Path(importlib.import_module("trl").__file__).parent / "trainer"
    for name, trainer in OF_TRL.items():
        assert f"self.{name} = " in (folder / f"{trainer}_trainer.py").read_text()


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_and_torchmetrics(name):
    import torchmetrics

    package = importlib.import_module(name)
    trainer = package.Trainer(accelerator="cpu", logger=False)
    assert not frameworks.missing(trainer, [*lightning.NAMES, f"fit_loop.epoch_loop.{lightning.SHARE_SIGTERM}"])
    assert not frameworks.missing(package.LightningModule(), lightning.MODULE_NAMES)
    assert not frameworks.missing(torchmetrics.MeanMetric(), metrics.NAMES)
    assert metrics.reductions(torchmetrics.MaxMetric()) == {"max_value": "max"}
