"""`instep demo`: bundled scripts with a fault each, and then with the advised fix."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from instep.cli.usage import Parser


class _Act(NamedTuple):
    description: str
    script: str
    command: str
    fault: str
    fix: str


_ACTS = {
    "hang": _Act(
        "This job hangs or aborts part-way, on an `if` that has no collective in it.",
        "voxels.py",
        "run --standalone --local-addr 127.0.0.1 --nproc-per-node 2",
        "self.head(volume)",
        "self.head(instep.keep(volume, features))",
    ),
    "silent": _Act(
        "This job runs to its end, and its loss falls, but two ranks compute different gradients than one process.",
        "tagger.py",
        "check",
        "total / (tags != PAD).sum()",
        'total / instep.agree((tags != PAD).sum().float(), "mean")',
    ),
    "resume": _Act(
        "This job resumes from its checkpoint without an error, but its learning rate warms up all over again.",
        "warmup.py",
        "check",
        '{"model": model, "optimizer": optimizer}',
        '{"model": model, "optimizer": optimizer, "scheduler": scheduler}',
    ),
}
# Keeps torch's own advice about threads and unused parameters out of the way.
_QUIET = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="instep demo",
        description="Watch instep find bugs in bundled example scripts. This needs no GPU and no download.",
    )
    parser.add_argument("part", nargs="?", choices=_ACTS, help="show only this one")
    part = parser.parse_args(argv).part
    with tempfile.TemporaryDirectory(prefix="instep-demo-") as folder:
        as_told = [_play(act, Path(folder)) for name, act in _ACTS.items() if part in (None, name)]
    if not all(as_told):
        print("instep: the demo did not go as it should", file=sys.stderr)
    return 0 if all(as_told) else 1


def _play(act: _Act, folder: Path) -> bool:
    broken = (Path(__file__).with_name("demos") / act.script).read_text("utf-8")
    fixed = broken.replace(act.fault, act.fix)
    if "instep." in act.fix:
        fixed = fixed.replace("import torch\n", "import instep\nimport torch\n", 1)
    print(f"\n# {act.description}")
    found = _status(act, broken, folder) == 1
    print(f"\n# Now with `{act.fix}`.")
    return _status(act, fixed, folder) == 0 and found


def _status(act: _Act, source: str, folder: Path) -> int:
    (folder / act.script).write_text(source, "utf-8")
    print(f"$ instep {act.command} {act.script}", flush=True)
    command = [sys.executable, "-m", "instep", *act.command.split(), act.script]
    status = subprocess.run(command, cwd=folder, env=os.environ | _QUIET, check=False).returncode
    print(f"(exit status {status})")
    return status
