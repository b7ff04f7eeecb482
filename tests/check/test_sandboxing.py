"""Whole checks, with namespaces and as in a container: what works in them, and what they leave behind."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import xxhash
from support.container import IN_A_CONTAINER
from support.launching import INSTEP, Launch, until
from support.sandboxing import driving

import instep
from instep.check.sandbox import box, plan, space

pytestmark = pytest.mark.ci

FIXED = (Path(__file__).parents[1] / "corpus" / "missing-set-epoch" / "fixed.py").read_text()
PREFIXES = {"an overlay": [], "Landlock": IN_A_CONTAINER}
each_method = pytest.mark.parametrize("method", PREFIXES)


@pytest.fixture(params=["overlay", "landlock"])
def by_each_method(request, monkeypatch):
    monkeypatch.setattr(box, "_methods", lambda: [request.param])


@each_method
def test_a_whole_check(method, tmp_path):
    (tmp_path / "model.pt").write_text("precious")
    (tmp_path / "train.py").write_text(f"""
import ctypes, os, shutil
os.makedirs(cache := os.environ["TRITON_CACHE_DIR"], exist_ok=True)
ctypes.CDLL(shutil.copy({xxhash._xxhash.__file__!r}, f"{{cache}}/{{os.getpid()}}.so"))
assert os.system("echo > model.pt") == 0
{FIXED}""")
    # A rank that looks for the store on another port than its own waits for longer than this limit.
    launch = Launch(tmp_path, *PREFIXES[method], *INSTEP, "check", "--timeout=29", "--json=report.json", "train.py")
    assert {"hang", "drift", "unrepeatable", "data", "rng", "scaling"} <= set(launch.wait(0).report["passed"])
    assert f"temporary folder ({method})" in launch.out and (tmp_path / "model.pt").read_text() == "precious"


@pytest.mark.slow
@each_method
def test_an_unprivileged_check_with_loader_workers(method, tmp_path):
    script = FIXED.replace("sampler=sampler", "sampler=sampler, num_workers=1")
    assert script != FIXED
    (tmp_path / "train.py").write_text(script)

    def test():
        launch = Launch(tmp_path, *PREFIXES[method], *INSTEP, "check", "--skip=scaling", "train.py").wait(0)
        assert f"temporary folder ({method})" in launch.out and not os.listdir("/dev/shm")

    driving(test, tmp_path, unprivileged=True, memory_at=["/dev/shm"])


@pytest.mark.parametrize(
    ("method", "number", "moment"),
    [
        ("an overlay", signal.SIGINT, "training"),
        ("Landlock", signal.SIGKILL, "training"),
        pytest.param("an overlay", signal.SIGKILL, "training", marks=pytest.mark.slow),
        pytest.param("Landlock", signal.SIGTERM, "training", marks=pytest.mark.slow),
        pytest.param("an overlay", signal.SIGKILL, "loading", marks=pytest.mark.slow),
    ],
)
def test_a_check_that_is_ended_leaves_no_process_and_no_file(tmp_path, method, number, moment):
    busy = """
import itertools, multiprocessing, os, time
kept = multiprocessing.get_context("spawn").Lock()
os.system("setsid sleep 200 &")
open("/dev/shm/staged", "w").close()
open(os.environ["INSTEP_CHECK"] + "/training", "w").close()
for count in range(20_000):
    open(f"log-{count}", "w").close()
    time.sleep(0.005)
"""
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "train.py").write_text(FIXED.replace("del model", busy))

    def test():
        launch = Launch(tmp_path, *PREFIXES[method], *INSTEP, "check", "train.py", TMPDIR=str(scratch))
        try:
            until(lambda: [*scratch.glob("*/launch-0/training" if moment == "training" else "*/parents.log")])
        finally:
            launch.process.send_signal(number)
        launch.wait(-number if number == signal.SIGKILL else 128 + number)
        assert "Traceback" not in launch.err and not os.listdir(scratch) and not os.listdir("/dev/shm")

    driving(test, tmp_path, memory_at=["/dev/shm"])


@pytest.mark.parametrize(
    ("method", "path", "reason"),
    [
        ("Landlock", "model.pt", "the disk for temporary files is full"),
        pytest.param("an overlay", "model.pt", "the disk for temporary files is full", marks=pytest.mark.slow),
        pytest.param("Landlock", None, "/dev/shm is full", marks=pytest.mark.slow),
    ],
)
def test_a_full_disk_is_named(tmp_path, method, path, reason):
    (scratch := tmp_path / "scratch").mkdir()
    filling = f"torch.save(torch.ones(2**23), {path!r})" if path else "torch.ones(2**23).share_memory_()"
    (tmp_path / "train.py").write_text(FIXED.replace("del model", filling))

    def test():
        words = *PREFIXES[method], *INSTEP, "check", "--json=report.json", "train.py"
        report = Launch(tmp_path, *words, TMPDIR=str(scratch)).wait(3).report
        assert not report["passed"] and all(reason in each["reason"] for each in report["not_checked"])
        assert not os.listdir(scratch)

    driving(test, tmp_path, memory_at=[scratch, "/dev/shm"])


def test_a_disk_that_is_full_from_the_start(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "train.py").write_text(FIXED)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))

    def test():
        subprocess.run(["sh", "-c", "cat /dev/zero > scratch/zeros"], capture_output=True)
        with pytest.raises(ValueError, match=f"disk for temporary files is full.*{scratch}"):
            instep.check("train.py")

    driving(test, tmp_path, memory_at=[scratch])


def test_only_a_lack_of_space_is_called_so():
    assert space.shortage_in("ZeroDivisionError\nunshare: No space left on device") is None
    assert "TMPDIR" in space.shortage_in("OSError: [Errno 122] Disk quota exceeded")


def test_ranks_see_one_anothers_writes_to_a_large_memmap(audit, tmp_path, by_each_method):
    with open(path := tmp_path / "features.bin", "wb") as file:
        file.truncate(plan.LARGEST_COPY + 1)
    os.utime(path, (0, 0))
    sharing = f"""
import numpy
features = numpy.memmap({str(path)!r})
features[dist.get_rank()] = 1
dist.barrier()
assert features[: dist.get_world_size()].all()
del model"""
    report = audit(FIXED.replace("del model", sharing), skip=["unrepeatable", "scaling"])
    assert report.exit_status == 0, report
    assert not any(path.read_bytes()[:2])


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("c++") and shutil.which("ninja")), reason="needs a compiler and ninja")
def test_an_extension_is_compiled_once_and_loads(audit, by_each_method):
    report = audit(f"""
import ctypes, os
from torch.utils import cpp_extension
source = os.environ["TORCH_EXTENSIONS_DIR"] + ".cpp"
is_first = os.environ["INSTEP_CHECK"].endswith("-0")
assert is_first or os.path.exists(os.environ["TORCH_EXTENSIONS_DIR"] + "/two/two.so")
if not os.path.exists(source):
    open(source, "w").write('extern "C" int two() {{ return 2; }}')
assert ctypes.CDLL(cpp_extension.load("two", [source], is_python_module=False)).two() == 2
{FIXED}""")
    assert report.exit_status == 0, report
