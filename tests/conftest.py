import os
from functools import partial

import pytest
from hypothesis import settings

settings.register_profile("instep", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("instep")

# Each connection to a TCPStore asks the DNS for its own name, and an answer that is lost would stall a test for 5 s.
os.environ["RES_OPTIONS"] = "attempts:0"

collect_ignore = ["cases"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("torchscript") and not hasattr(pytest.importorskip("torch.jit"), "script"):
        pytest.skip("this torch has no TorchScript")


@pytest.fixture(scope="session")
def jobs():
    from guarded_jobs import Jobs

    made = Jobs()
    yield made
    made.close()


@pytest.fixture
def guarded(jobs, tmp_path):
    return partial(jobs.run, tmp_path)
