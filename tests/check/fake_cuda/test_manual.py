import json
import re
import subprocess
import sys
from pathlib import Path

from instep.check.fake_cuda import substitutions

PAGE = (Path(__file__).parents[3] / "docs" / "simulated-cuda.md").read_text()


def test_it_lists_every_substitution():
    assert set(substitutions.TEXTS.values()) <= set(re.findall(r"^- (.+)$", PAGE, re.MULTILINE))


def test_its_script_is_checked_and_leaves_the_checkpoint_alone(tmp_path):
    script, command = re.findall(r"```\w*\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "model.pt").write_text("precious")
    program, verb, *arguments = command.split()
    done = subprocess.run([sys.executable, "-m", program, verb, "--json=report.json", *arguments], cwd=tmp_path)
    report = (tmp_path / "report.json").read_text()
    assert done.returncode in (0, 3) and "unrepeatable" in json.loads(report)["passed"]
    assert all(substitutions.TEXTS[key] in report for key in ("cuda", "nccl", "autocast-off"))
    assert (tmp_path / "model.pt").read_text() == "precious"
