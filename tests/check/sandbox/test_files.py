"""No way of writing reaches a real file, and the script reads back what it wrote."""

import ctypes
import importlib
import mmap
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash
from support.container import refuse_namespaces
from support.sandboxing import driving, inside, launch, state_of

from instep.check.sandbox import Sandbox, Unavailable, plan
from instep.check.sandbox.layer import Layer
from instep.instrument.environment import injecting

METHODS = [
    "overlay",
    "overlay-in-memory",
    "landlock",
    pytest.param("read-only", marks=[pytest.mark.slow, pytest.mark.ci]),
]
OLD, NEW = b"old!", b"new!"
WAYS = {}


def way(function):
    WAYS[function.__name__] = function


@way
def overwrite(file):
    file.write_bytes(NEW)
    assert file.read_bytes() == NEW


@way
def append(file):
    with open(file, "ab") as opened:
        opened.write(NEW)
    assert file.read_bytes() == OLD + NEW


@way
def by_descriptor(file):
    os.write(os.open(file.name, os.O_WRONLY, dir_fd=os.open(file.parent, os.O_RDONLY)), NEW)
    assert file.read_bytes() == NEW


@way
def by_mapping(file):
    with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as memory:
        memory[:] = NEW
    assert file.read_bytes() == NEW


@way
def truncate(file):
    os.truncate(file, 1)
    assert file.read_bytes() == OLD[:1]


@way
def delete(file):
    file.unlink()
    assert not file.exists() and file.name not in os.listdir(file.parent)


@way
def replace_atomically(file):
    file.with_suffix(".tmp").write_bytes(NEW)
    os.replace(file.with_suffix(".tmp"), file)
    assert file.read_bytes() == NEW


@way
def delete_the_folder_and_make_it_again(file):
    shutil.rmtree(file.parent)
    file.parent.mkdir()
    assert not list(file.parent.iterdir())


@way
def rename_the_folder(file):
    moved = file.parent.rename(f"{file.parent}.old")
    assert (moved / file.name).read_bytes() == OLD and not file.exists()


@way
def add_folders(file):
    (file.parent / "a" / "b").mkdir(parents=True)
    shutil.copy2(file, file.parent / "a" / "b")
    assert [each.read_bytes() for each in file.parent.glob("a/*/*")] == [OLD]


@way
def through_links(file):
    file.with_name("latest").symlink_to(file.name)
    file.with_name("twin").hardlink_to(file)
    file.with_name("latest").write_bytes(NEW)
    assert file.read_bytes() == NEW


@way
def change_mode_and_times(file):
    os.chmod(file, 0o600)
    os.utime(file, (0, 0))
    assert (file.stat().st_mode & 0o777, file.stat().st_mtime) == (0o600, 0)
    shell(file, 'touch -d @5 "$0"; chmod 400 "$0"; chmod 700 "$1"; touch "$1"')
    assert (file.stat().st_mode & 0o777, file.stat().st_mtime) == (0o400, 5)


@way
def change_mode_and_times_from_c(file):
    libc, handle = ctypes.CDLL(None), os.open(file, os.O_RDONLY)
    assert libc.fchmod(handle, 0o600) == libc.futimens(handle, None) == libc.chmod(os.fsencode(file), 0o400) == 0
    assert file.stat().st_mode & 0o777 == 0o400 and file.read_bytes() == OLD


@way
def torch_save(file):
    torch.save(torch.ones(1), str(file))
    assert torch.load(file).item() == 1


@way
def safetensors_save(file):
    safetensors.torch.save_file({"x": torch.ones(1)}, file)
    assert safetensors.torch.load_file(file)["x"].item() == 1


@way
def numpy_memmap(file):
    memory = np.memmap(file)
    memory[:] = list(NEW)
    memory.flush()
    assert np.fromfile(file, np.uint8).tobytes() == NEW


@way
def sqlite(file):
    with closing(sqlite3.connect(file.with_name("runs.db"))) as database, database:
        database.execute("insert into runs values (1)")
    with closing(sqlite3.connect(file.with_name("runs.db"))) as database:
        assert database.execute("select * from runs").fetchall() == [(1,)]


@way
def from_a_thread(file):
    thread = threading.Thread(target=file.write_bytes, args=[NEW])
    thread.start()
    thread.join()
    assert file.read_bytes() == NEW


@way
def from_another_python(file):
    code = "import sys; open(sys.argv[1], 'wb').write(b'new!')"
    subprocess.run(
        [sys.executable, "-c", code, file], env=os.environ | injecting("instep.check.sandbox.inside"), check=True
    )
    assert file.read_bytes() == NEW


@way
def from_c(file):
    os.write(ctypes.CDLL(None).open(os.fsencode(file), os.O_WRONLY), NEW)
    assert file.read_bytes() == NEW


@way
def from_a_shell(file):
    subprocess.run(["sh", "-c", 'printf new! > "$0"', file], check=True, capture_output=True)
    assert file.read_bytes() == NEW


@way
def rm_rf(file):
    subprocess.run(["rm", "-rf", file.parent], check=True, capture_output=True)
    assert not file.parent.exists()


def shell(file, line):
    done = subprocess.run(["sh", "-ec", line, file, file.parent], capture_output=True, text=True, timeout=60)
    assert not done.returncode and not done.stderr, done.stderr
    return done.stdout.split()


@way
def programs_see_what_python_did(file):
    file.write_bytes(NEW)
    file.with_name("added").symlink_to(file.name)
    assert shell(file, 'cat "$1/added"; echo; readlink "$1/added"; ls "$1"') == ["new!", file.name, "added", file.name]
    file.unlink()
    assert shell(file, 'test ! -e "$0"; ls "$1"') == ["added"]


@way
def programs_copy_move_and_link(file):
    shell(file, 'mkdir -p "$1/a/b"; cp "$0" "$1/a/b/x"; cp -r "$1/a" "$1/c"; mv "$0" "$1/c/y"; ln "$1/c/y" "$1/z"')
    found = subprocess.check_output(["find", ".", "-type", "f"], cwd=file.parent / "c", text=True).split()
    assert sorted(found) == ["./b/x", "./y"] and file.with_name("z").read_bytes() == OLD and not file.exists()


@way
def a_long_listing(file):
    names = [f"{number:0200}" for number in range(200)]  # more than one system call returns
    for name in names:
        file.with_name(name).touch()
    assert shell(file, 'ls "$1"') == [*names, file.name]


@way
def import_and_load_what_was_written(file):
    file.with_name("written.py").write_text("value = 1")
    assert PathFinder.find_spec("written", [str(file.parent.absolute())]).loader.get_source("written") == "value = 1"
    assert ctypes.CDLL(shutil.copy(xxhash._xxhash.__file__, file.absolute().with_name("kernel.so"))).PyInit__xxhash


PLACES = ["work, é:1", "elsewhere"]


def _write_in_every_way(root):
    for place in Path(), root / PLACES[1]:
        for name, write in WAYS.items():
            write(place / name / "model.pt")
    return True


@pytest.mark.parametrize("unprivileged", [False, True], ids=["as this user", "unprivileged"])
@pytest.mark.parametrize("method", METHODS)
def test_real_files_are_intact_after_every_way_of_writing(method, unprivileged, tmp_path):
    for place in PLACES:
        for name in WAYS:
            (tmp_path / place / name).mkdir(parents=True)
            (tmp_path / place / name / "model.pt").write_bytes(OLD)
        with closing(sqlite3.connect(tmp_path / place / "sqlite" / "runs.db")) as database:
            database.execute("create table runs (step)")

    def test():
        assert os.geteuid() or not unprivileged
        os.chdir(PLACES[0])
        before = state_of(tmp_path)
        for _ in range(2):  # the second finds nothing of the first, or its assertions would fail
            assert launch(_write_in_every_way, tmp_path, methods=[method])
        assert state_of(tmp_path) == before

    driving(test, tmp_path, unprivileged)


@pytest.mark.parametrize("method", METHODS)
def test_ranks_share_a_layer_and_nothing_is_left_of_it(method, tmp_path):
    def test():
        (tmp_path / "records").mkdir()
        with Sandbox(shared=["records"], methods=[method]) as box:
            inside(box, lambda: [Path(name).write_text("x") for name in ("checkpoint", "records/0")])
            assert inside(box, lambda: Path("checkpoint").read_text()) == "x"
            scratch = plan.decode(box.environment[plan.VARIABLE]).scratch
        assert not os.path.exists(scratch) and not os.path.exists("checkpoint") and os.path.exists("records/0")

    driving(test, tmp_path)


def test_what_landlock_cannot_do_is_refused_and_named(tmp_path):
    shutil.copy(shutil.which("true"), tmp_path / "tool")

    def work():
        shutil.copy(shutil.which("false"), "tool")
        os.mkdir("new")
        return [os.system(line) != 0 for line in ("./tool", "cd new")]

    def test():
        with Sandbox(methods=["landlock"]) as box:
            assert inside(box, work) == [True, True]
            assert box.refused() == [f"run {tmp_path}/tool", f"change into {tmp_path}/new"]

    driving(test, tmp_path)


def test_an_installed_module_that_the_script_changes_is_imported_as_changed(tmp_path, monkeypatch):
    (tmp_path / "installed.py").write_text("value = 1")
    monkeypatch.setattr("site.getusersitepackages", lambda: str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def work():
        before = (module := importlib.import_module("installed")).value
        Path("installed.py").write_text("value = 22")
        return before, importlib.reload(module).value

    def test():
        assert launch(work, methods=["landlock"]) == (1, 22)

    driving(test, tmp_path)


def test_real_files_are_safe_from_a_fault_in_the_layer(tmp_path, monkeypatch):
    (tmp_path / "model.pt").write_bytes(OLD)
    monkeypatch.setattr(Layer, "writable", lambda self, spot, keep=True: spot.path)

    def test():
        before = state_of(tmp_path)
        assert launch(os.system, "chmod 0 model.pt; echo > model.pt || rm model.pt", methods=["landlock"]) != 0
        assert state_of(tmp_path) == before

    driving(test, tmp_path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a folder for another user")
def test_a_folder_of_ones_own_beneath_another_users(tmp_path):
    """As /scratch/users/me is on a cluster."""
    (tmp_path / "foreign" / "me").mkdir(parents=True)
    target = tmp_path / "foreign" / "me" / "model.pt"

    def write():
        try:
            return str(target.write_bytes(NEW))
        except OSError as error:
            return str(error)

    def test():
        assert launch(write, methods=["overlay"], arguments=[f"--out={target}"]) == "4"
        with Sandbox(methods=["overlay"]) as box:
            methods = box.better_methods(inside(box, write))
        assert launch(write, methods=methods or ["overlay"]) == "4"
        os.environ["SCRATCH"] = str(target.parent)
        assert launch(write, methods=["overlay"]) == "4" and not target.exists()

    driving(test, tmp_path, unprivileged=True)


@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_a_large_data_set_is_copied_only_if_it_is_written(method, tmp_path):
    with open(tmp_path / "tokens.bin", "wb") as file:
        file.truncate(plan.LARGEST_COPY + 1)
    os.utime(tmp_path / "tokens.bin", (0, 0))

    def read():
        return np.memmap("tokens.bin", offset=5000)[:2].tolist()

    def in_a_child_that_nobody_asks(write):
        tokens = np.memmap("tokens.bin", offset=5000)
        if not (child := os.fork()):
            write(tokens)
            os._exit(0)
        os.waitpid(child, 0)

    def by_the_file(tokens):
        os.pwrite(os.open("tokens.bin", os.O_WRONLY), b"\1", 5000)

    def test():
        with Sandbox(methods=[method]) as box:
            assert inside(box, read) == [0, 0] and not box.must_copy_mapped_files("")
            assert not os.path.exists(plan.decode(box.environment[plan.VARIABLE]).in_layer(f"{tmp_path}/tokens.bin"))
        for write in lambda tokens: tokens.put(0, 1), lambda tokens: torch.from_numpy(tokens)[:1].add_(1), by_the_file:
            with Sandbox(methods=[method]) as box:
                inside(box, in_a_child_that_nobody_asks, write)
                assert box.must_copy_mapped_files("")
        with Sandbox(methods=[method], copies_mapped_files=True) as box:
            inside(box, in_a_child_that_nobody_asks, lambda tokens: tokens.put(0, 1))
            assert inside(box, read) == [1, 0] and not box.must_copy_mapped_files("")
        assert read() == [0, 0]

    driving(test, tmp_path)


def test_a_machine_with_no_method_is_refused_unless_the_user_accepts(tmp_path):
    def test():
        refuse_namespaces()
        with pytest.raises(Unavailable, match="--no-sandbox"):
            launch(print, methods=["overlay"])
        with Sandbox(methods=["overlay"], unprotected=True) as box:
            assert inside(box, lambda: Path("log").write_text("x")) and "nothing to stop" in box.method
        assert not os.path.exists("log")

    driving(test, tmp_path)


@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_only_a_checkpoint_that_was_there_counts_as_resumed(method, tmp_path):
    model = torch.nn.Linear(1, 1)
    (tmp_path / "cache/torch/hub").mkdir(parents=True)
    files = {"old.pt": {"model": model.state_dict()}, "data.pt": {"x": torch.ones(1)}}
    for name, content in (files | {"cache/torch/hub/pretrained.pt": model.state_dict()}).items():
        torch.save(content, tmp_path / name)
        os.utime(tmp_path / name, (0, 0))

    def fresh():
        torch.save(model.state_dict(), "new.pt")
        state = torch.load("new.pt")
        torch.load("data.pt")
        model.load_state_dict(state)
        model.load_state_dict(torch.load("cache/torch/hub/pretrained.pt"))

    def resume():
        model.load_state_dict(torch.load("old.pt")["model"])

    def test():
        with Sandbox(methods=[method]) as box:
            inside(box, fresh)
            assert box.resumed() == []
            inside(box, resume, ranks=2)
            [resumed] = box.resumed()
        assert resumed.path == str(tmp_path / "old.pt") and "torch.load" in resumed.place.source

    driving(test, tmp_path)
