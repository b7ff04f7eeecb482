"""Loads tests/corpus: training scripts with a known fault, each with its fixed twin.

A case is a folder with `case.json`, whose keys are the fields of `Case`, and `broken.py` and `fixed.py`. A healthy case
has only `fixed.py`. If the program has more files, they are in `project/`. All are model-written and model-labelled.
"""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "corpus"


@dataclass(frozen=True)
class Case:
    folder: Path
    summary: str
    command: str  # "run" or "check"
    kinds: list[str]  # of finding that may be reported; none for a healthy case
    lines: list[int | str]  # that may be blamed: a line of broken.py, or "path:line" in the project
    stock: str = ""  # what happens to broken.py without instep
    source: str = ""  # a public report of such a fault
    mild: bool = False  # the fault is a warning; a healthy case may have warnings
    nproc: int = 2
    flags: list[str] = field(default_factory=list)  # for instep
    file: str = "train.py"  # where broken.py or fixed.py goes in the project
    entry: list[str] = field(default_factory=lambda: ["train.py"])  # or ["-m", module]
    args: list[str] = field(default_factory=list)  # for the script

    @property
    def name(self):
        return self.folder.name

    @property
    def is_project(self):
        return (self.folder / "project").is_dir()

    @property
    def versions(self):
        return [version for version in ("broken", "fixed") if self.path(version).exists()]

    @property
    def places(self):
        """The file and the number of each line that may be blamed."""
        parts = [str(line).rpartition(":") for line in self.lines]
        return [(file or self.file, int(number)) for file, _, number in parts]

    def path(self, version):
        return self.folder / f"{version}.py"

    def text(self, version):
        return self.path(version).read_text()

    def write(self, version, folder):
        """Put the whole program into a folder."""
        if self.is_project:
            shutil.copytree(self.folder / "project", folder, dirs_exist_ok=True)
        (folder / self.file).parent.mkdir(parents=True, exist_ok=True)
        (folder / self.file).write_text(self.text(version))


CASES = {
    path.parent.name: Case(path.parent, **json.loads(path.read_text())) for path in sorted(FOLDER.glob("*/case.json"))
}
