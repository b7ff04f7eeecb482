import pytest
from support import gpu_like


@pytest.fixture(autouse=True)
def on_simulated_gpus(request, monkeypatch):
    """Under --gpu-like, the ranks of a test that is marked `gpu_like` train on simulated GPUs, over simulated NCCL."""
    if gpu_like.is_on() and request.node.get_closest_marker("gpu_like"):
        from support import exact_on_gpus, forked_ranks

        monkeypatch.setattr(forked_ranks, "join_group", exact_on_gpus.join_simulated_group)
