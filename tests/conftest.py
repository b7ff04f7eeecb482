import os
import signal
from functools import partial

import pytest
from hypothesis import settings
from support import gpu_like

settings.register_profile("instep", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("quick", settings.get_profile("instep"), max_examples=15)
settings.load_profile("instep")

# Each connection to a TCPStore asks the DNS for its own name, and an answer that is lost would stall a test for 5 s.
os.environ["RES_OPTIONS"] = "attempts:0"

# A shell starts a background job with SIGINT ignored, and the commands that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = ["corpus"]


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-like", action="store_true", help="make the jobs' CPUs behave as GPUs; see tests/support/gpu_like"
    )
    parser.addoption("--gpu", action="store_true", help="let the tests see this machine's GPUs")


def pytest_configure(config):
    if config.getoption("gpu_like"):
        os.environ[gpu_like.VARIABLE] = "1"
    # Most tests fork this process, which CUDA and autograd's device threads would not survive.
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """Warnings are errors in the quick tests. The others run scripts and frameworks, whose warnings are not ours."""
    # Garbage from any earlier test can give the last two.
    strict = pytest.mark.filterwarnings("error", "default::ResourceWarning", "default::pytest.PytestWarning")
    for item in items:
        if item.get_closest_marker("quick"):
            item.add_marker(strict, append=False)


def pytest_runtest_setup(item):
    if gpu_like.is_on() and (marker := item.get_closest_marker("not_gpu_like")):
        pytest.skip(f"not so on a GPU: {marker.args[0]}")
    if item.get_closest_marker("gpu") and not (gpu_like.is_on() and item.get_closest_marker("gpu_like")):
        import torch

        if not (item.config.getoption("gpu") and torch.cuda.device_count()):
            pytest.skip("needs a CUDA device, and `make test-gpu`")
    if item.get_closest_marker("torchscript") and not hasattr(pytest.importorskip("torch.jit"), "script"):
        pytest.skip("this torch has no TorchScript")


@pytest.fixture(scope="session")
def jobs():
    from support.guarded_jobs import Jobs

    made = Jobs()
    yield made
    made.close()


@pytest.fixture(scope="session")
def gpu_like_jobs():
    from support.guarded_jobs import Jobs

    made = Jobs(like_gpu=True)
    yield made
    made.close()


@pytest.fixture
def guarded(request, tmp_path):
    return partial(request.getfixturevalue("gpu_like_jobs" if gpu_like.is_on() else "jobs").run, tmp_path)


@pytest.fixture
def guarded_like_gpu(gpu_like_jobs, tmp_path):
    return partial(gpu_like_jobs.run, tmp_path)


@pytest.fixture
def short_grace(monkeypatch):
    """A rank that is not stuck gets a minute before a hung job is ended. Tests of the report need not wait so long."""
    monkeypatch.setattr("instep.guard.launcher.watcher._GRACE_SECONDS", 5.0)
