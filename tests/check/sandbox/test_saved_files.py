"""One sandbox begins from what was written and deleted in another, and no real or saved file changes."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.sandboxing import driving, inside, state_of

from instep.check.sandbox import Sandbox, plan

pytestmark = [pytest.mark.slow, pytest.mark.ci]


def change(elsewhere):
    Path("changed").write_text("new")
    subprocess.run(["rm", "deleted"], check=True)
    shutil.rmtree("gone")
    shutil.rmtree("emptied")
    os.makedirs("emptied/made/empty")
    os.rename("moved", "renamed")
    os.symlink(elsewhere, "link")
    shutil.rmtree("now-a-link")
    os.symlink(elsewhere, "now-a-link")
    Path("large").touch()
    os.truncate("large", plan.LARGEST_COPY + 1)


def look():
    found = {}
    for folder, folders, names in os.walk("."):
        found |= {f"{folder}/{name}": os.path.islink(f"{folder}/{name}") for name in folders}
        found |= {f"{folder}/{name}": Path(folder, name).read_bytes()[:3] for name in names}
    return found


def overwrite():
    for name in "changed", "large":
        Path(name).write_text("bad")


@pytest.mark.parametrize("unprivileged", [False, True])
@pytest.mark.parametrize("methods", [("overlay", "landlock"), ("landlock", "overlay"), ("overlay-in-memory",) * 2])
def test_a_sandbox_begins_from_anothers_files(tmp_path, methods, unprivileged):
    work, elsewhere = tmp_path / "work", tmp_path / "elsewhere"
    for name in "changed", "deleted", "gone/a", "emptied/old", "moved/inner/file", "now-a-link/a", "../elsewhere/a":
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("old")

    def test():
        os.chdir(work)
        real = state_of(work), state_of(elsewhere)
        with Sandbox(methods=methods[:1]) as box:
            inside(box, change, elsewhere)
            expected, saved = inside(box, look), box.files.save(tmp_path / "saved")
            assert box.files.save(tmp_path / "again") is saved
        assert expected["./renamed/inner/file"] == b"old" and "./emptied/old" not in expected
        for _ in range(2):
            with Sandbox(methods=methods[1:]) as box:
                box.files.restore(saved)
                assert inside(box, look) == expected
                inside(box, overwrite)
        assert (state_of(work), state_of(elsewhere)) == real

    driving(test, tmp_path, unprivileged)


@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_a_data_set_is_not_copied_for_each_launch_and_stays_as_it_was_saved(tmp_path, method):
    def extract():
        os.makedirs("data/images")
        for number in range(600):
            Path(f"data/images/{number}").write_text("old")

    def use():
        found = len(os.listdir("data/images")), Path("data/images/0").read_text()
        Path("data/images/0").write_text("new")
        os.remove("data/images/1")
        return *found, os.path.islink("data"), os.path.islink("data/images")

    def test():
        with Sandbox(methods=[method]) as box:
            inside(box, extract)
            saved = box.files.save(tmp_path / "saved")
        for _ in range(2):
            with Sandbox(methods=[method]) as box:
                box.files.restore(saved)
                assert inside(box, use) == (600, "old", False, True)

    driving(test, tmp_path)
