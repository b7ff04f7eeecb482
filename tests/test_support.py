"""The corpus is well formed, and the renamer changes a program's names and nothing else."""

import ast
import re

import pytest
from support import corpus
from support.renaming import renamed

pytestmark = pytest.mark.quick

PROGRAM = """
import textwrap as wrapping
from dataclasses import dataclass

@dataclass
class Settings:
    batch_size: int = 4
    width: int = 9

class Rows(dict):
    def __init__(self, settings):
        self.batch_size = settings.batch_size

    @property
    def num_batches(self):
        return 12 // self.batch_size

    def forward(self, fill):
        return wrapping.fill("é b", width=fill)

def train(loader, scale=1):
    global total
    try:
        total = sum(step * scale for step in range(loader.num_batches))
    except ValueError as failure:
        total = failure
    return (f"é {total} {total}"
        f"{loader.batch_size:>{total}}", getattr(loader, "forward")(1))

fill = Rows(Settings(width=2))
print(train(fill, scale=2), total, train.__code__.co_firstlineno)
"""


def test_a_renamed_program_prints_the_same(capsys):
    text = renamed({"train.py": PROGRAM})["train.py"]
    exec(PROGRAM, {})
    expected = capsys.readouterr().out
    exec(text, {})
    assert capsys.readouterr().out == expected != ""
    assert not re.findall(r"\b(Settings|Rows|batch_size|num_batches|train|loader|total|step|failure)\b", text)


def test_names_are_followed_from_module_to_module():
    files = {
        "tools.py": "def evaluate(): ...\n",
        "train.py": "import tools\nfrom tools import evaluate\ntools.evaluate\n",
    }
    assert renamed(files) == {path: text.replace("evaluate", "zq0") for path, text in files.items()}


def test_names_in_a_configuration_file_stay():
    files = {"train.py": "def build(depth, size): ...\n", "config.yaml": "depth: 2"}
    assert renamed(files) == {"train.py": "def zq0(depth, zq2): ...\n"}


def test_a_renamed_project_keeps_its_lines():
    def lines(text):
        return [node.lineno for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt)]

    text = corpus.CASES["vit-set-epoch-behind-hasattr"].text("broken")
    new = renamed({"main.py": text})["main.py"]
    assert new != text and lines(new) == lines(text)


def test_each_label_points_at_code():
    for case in corpus.CASES.values():
        assert case.versions == (["broken", "fixed"] if case.lines else ["fixed"]), case.name
        for file, line in case.places:
            path = case.path("broken") if file == case.file else case.folder / "project" / file
            assert path.read_text().splitlines()[line - 1].strip(), case.name
