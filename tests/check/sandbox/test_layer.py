"""Redirected in Python or held up as system calls, file functions must behave as the real ones do on a copy."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from support.forking import forked
from support.sandboxing import state_of

from instep.check.sandbox import Sandbox, confinement, redirect
from instep.check.sandbox.plan import VARIABLE, SandboxPlan, decode

PATHS = st.sampled_from(["a", "d", "d/b", "d/e", "d/e/c", "new", "d/new", "link/b", "d/../a"])
ACTIONS = {
    "write": lambda path, other: Path(path).write_text(other),
    "append": lambda path, other: open(path, "a", buffering=1).write(other + "\n"),  # noqa: SIM115
    "remove": lambda path, other: os.remove(path),
    "mkdir": lambda path, other: os.mkdir(path),
    "rmdir": lambda path, other: os.rmdir(path),
    "rmtree": lambda path, other: shutil.rmtree(path),
    "rename": lambda path, other: os.rename(path, other),
    "copy": shutil.copyfile,
}


def _fill(folder):
    (folder / "d" / "e").mkdir(parents=True)
    for name in "a", "d/b", "d/e/c":
        (folder / name).write_text(name)
    (folder / "link").symlink_to("d")
    return folder


def _act(folder, steps):
    os.chdir(folder)
    outcomes = []
    for action, *paths in steps:
        if not all(os.path.isdir(os.path.dirname(path).removesuffix("/..") or ".") for path in paths):
            continue  # on purpose, a layer makes the missing folders that a refused `mkdir` program did not
        try:
            ACTIONS[action](*paths)
            outcomes.append("done")
        except OSError:
            outcomes.append("failed")
    files = {f"{parent}/{name}" for parent, _, names in os.walk(".") for name in names}
    folders = sorted(parent for parent, _, _ in os.walk("."))
    return outcomes, folders, {name: Path(name).read_text() for name in files if os.path.exists(name)}


STEPS = st.lists(st.tuples(st.sampled_from(sorted(ACTIONS)), PATHS, PATHS), max_size=8)


@given(STEPS)
def test_any_series_of_changes(steps):
    def redirected(root):
        plan = SandboxPlan(f"{root}/scratch", [], [], False, f"{root}/downloads", time.time(), 0)
        os.makedirs(plan.upper)
        redirect.install(plan)
        return _act(root / "real", steps)

    _compare(steps, lambda root: forked(lambda: redirected(root)))


@settings(max_examples=20)
@given(STEPS)
def test_any_series_of_system_calls(steps):
    def confined(plan, root):
        with confinement.gated(plan):
            confinement.restrict_writes(plan)
        return _act(root / "real", steps)

    def run(root):
        with Sandbox(methods=["landlock"]) as box:
            return forked(lambda: confined(decode(box.environment[VARIABLE]), root))

    _compare(steps, run)


def _compare(steps, run):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve()
        before = state_of(_fill(root / "real"))
        assert run(root) == forked(lambda: _act(_fill(root / "copy"), steps))
        assert state_of(root / "real") == before
