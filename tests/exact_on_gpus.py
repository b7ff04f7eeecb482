"""Exact and the helpers on CUDA. Run by torchrun it prints its results; a rehearsal calls `results` on a CPU."""

import json
from contextlib import contextmanager
from dataclasses import replace

import exact_workloads as workloads
import torch
import torch.distributed as dist
import torch.nn.functional as F

import instep
from instep.training.exact import pool


def on_gpu(build):
    def moved():
        work = build()

        def loss(model, batch):
            return work.loss(model, batch.cuda() if torch.is_tensor(batch) else [each.cuda() for each in batch])

        return replace(work, loss=loss)

    return moved


def half():
    loss = torch.autocast("cuda", torch.float16)(workloads.classify)
    return replace(workloads.mlp(), loss=loss, scaler=torch.amp.GradScaler(init_scale=2.0**21, growth_interval=2))


def helpers():
    instep.seed(0, per_rank=True)
    with instep.RngState.capture():
        mask = F.dropout(torch.ones(256, device="cuda"))
    assert torch.equal(mask, F.dropout(torch.ones(256, device="cuda")))
    assert instep.fingerprint(mask) == instep.fingerprint(mask.cpu())
    assert instep.agree(torch.tensor(dist.get_rank(), device="cuda"), "max") == dist.get_world_size() - 1
    assert list(instep.distribute(range(12))) == list(range(12))[dist.get_rank() :: dist.get_world_size()]


@contextmanager
def host_never_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def masked_shards(strictly):
    """Weights are on the device, and some shards have nothing to average."""
    instep.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4))
    with instep.Exact(model, device="cuda") as run:
        for step in run.loader(torch.randn(112, 8).cuda(), 16):
            with strictly() if run.step in (2, 4, 5, 6) else torch.enable_grad():  # the others compare weights
                for x in step:
                    counts = (x[:, :1] > 0).float()
                    run.backward((model(x).square() * counts).sum() / counts.sum(), counts.sum())
        gradients = [parameter.grad for parameter in model.parameters()]
        assert all(gradient.isfinite().all() for gradient in gradients)
        model.eval()
        return instep.fingerprint(gradients, step.loss, run.map(lambda x: model(x.cuda()), torch.ones(9, 8), 4))


def results(strictly=torch.enable_grad):
    pool._LARGEST_BUCKET = 2048  # several buckets, so that some travel during backward
    found = {"masked": masked_shards(strictly)}
    for build in (workloads.resnet, workloads.experts, workloads.checkpointed, workloads.diffusion, half):
        found[build.__name__] = list(workloads.train(on_gpu(build), device="cuda"))
    return found


if __name__ == "__main__":
    found = results(host_never_waits)
    with instep.Exact(torch.nn.Linear(1, 1), device="cuda") as run:
        helpers()
    if run.rank == 0:
        print(json.dumps(found))
