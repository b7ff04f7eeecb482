"""Writes `stored/` with instep 0.1.0. From the repository's root, with the virtual environment active:

mkdir old && git archive b42ec20 src examples | tar -x -C old
PYTHONPATH=$PWD/old/src:$PWD/tests python tests/release/write.py
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.programs import arithmetic, printed

import instep

HERE = Path(__file__).resolve().parent
ROOT, STORED = HERE.parents[1], HERE / "stored"
OLD = Path(instep.__file__).parents[2]
RUNS = [
    ("tests/release/programs/portable_exact.py", 1, []),
    ("tests/release/programs/portable_helpers.py", 2, []),
    ("tests/release/programs/exact_page.py", 1, []),
    ("tests/release/programs/library_page.py", 2, []),
    ("examples/language_model.py", 1, ["--steps", "2", "--text", "text.txt", "--device", "cpu"]),
]
TWO = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2"
# Python would make the script's path absolute, and a record holds that path.
JOB = "--no-python python -c __import__('runpy').run_path('recorded.py')"
RECORDS = {"step": ("step", 1), "module": ("module", 1), "op": ("op", 1), "op-scaled": ("op", 2)}


def command(line, folder):
    done = subprocess.run([sys.executable, "-m", "instep", *line.split()], cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done.stdout


def write_programs(folder):
    (folder / "text.txt").write_text("".join(f"The square of {n} is {n * n}.\n" for n in range(80)))
    runs = {}
    for program, ranks, arguments in RUNS:
        script = (OLD if program.startswith("examples") else ROOT) / program
        runs[program] = {"ranks": ranks, "arguments": arguments, "printed": printed(script, ranks, folder, *arguments)}
    (STORED / "printed.json").write_text(json.dumps({"arithmetic": arithmetic(), "runs": runs}, indent=1) + "\n")
    for name in "text.txt", "exact.pt", "helpers.pt":
        shutil.copy(folder / name, STORED)


def write_records_and_reports(folder):
    for script in HERE / "programs" / "recorded.py", *OLD.glob("src/instep/**/demos/*.py"):
        shutil.copy(script, folder)
    for name, (depth, scale) in RECORDS.items():
        command(f"run --record records/{name} --depth {depth} {TWO} {JOB} {scale}", folder)
    (folder / "reports").mkdir()
    command(f"run --json reports/run.json {TWO} voxels.py", folder)
    command("check --json reports/check.json tagger.py", folder)
    command("diff --json reports/diff.json records/op records/op-scaled", folder)
    command("doctor --json reports/doctor.json --device cpu", folder)
    for name in "records", "reports":
        shutil.copytree(folder / name, STORED / name)
    (STORED / "slugs.txt").write_text(
        "".join(f"{line.split()[0]}\n" for line in command("explain", folder).splitlines())
    )


if __name__ == "__main__":
    assert not hasattr(instep, "make_exact"), "this is not instep 0.1.0"
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write_programs(Path(scratch))
        write_records_and_reports(Path(scratch))
