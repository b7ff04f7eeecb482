"""Exact and the helpers on CUDA. Run by torchrun it prints its results; a rehearsal calls `results` on a CPU."""

import copy
import json
import os
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partialmethod
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import exact_workloads as workloads
from support import gpu_like

import instep
from instep.exact import exchange, network, pool
from instep.library import nested


def on_gpu(build):
    def moved():
        work = build()

        def loss(model, batch):
            return work.loss(model, batch.cuda() if torch.is_tensor(batch) else [each.cuda() for each in batch])

        return replace(work, loss=loss)

    return moved


def join_simulated_group(store, rank, count):
    """From here on a test that was written for CPUs has its model and its batches on a simulated GPU."""
    gpu_like.install()
    torch.cuda.set_device(rank)
    dist.distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=1)  # a torch without NCCL has none, and warns
    dist.init_process_group("nccl", store, rank=rank, world_size=count)
    instep.Exact.__init__ = partialmethod(instep.Exact.__init__, device="cuda")
    make_step = instep.exact.Step.__init__
    instep.exact.Step.__init__ = lambda step, loader, label, batches: make_step(
        step, loader, label, nested.map_leaves(lambda _, each: each.cuda() if torch.is_tensor(each) else each, batches)
    )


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


def noise_while_loading():
    """The collate_fn draws on the device, and so does the top of each epoch, which a resume must repeat."""

    def collate(rows):
        return torch.stack(rows) + torch.randn(len(rows), 8, device="cuda")

    def leg(saved):
        instep.seed(0)
        model, data, states = torch.nn.Linear(8, 4), torch.randn(32, 8).cuda(), []
        with instep.Exact(model, device="cuda") as run:
            loader, gradients = run.loader(data, 16, collate_fn=collate), []
            if saved:
                run.load_state_dict(saved)
            for _ in range(loader.epoch, 2):
                scale = torch.rand((), device="cuda")
                for step in loader:
                    model.zero_grad()
                    for x in step:
                        run.backward(model(x * scale).square().mean())
                    gradients.append(instep.fingerprint(model.weight.grad))
                    states.append(run.state_dict())
        return gradients, states

    gradients, states = leg(None)
    assert all(leg(states[done - 1])[0] == gradients[done:] for done in (1, 2, 3))
    return gradients


def graphed():
    """A CUDA graph returns its gradients in static buffers."""
    instep.seed(0)
    model, data = torch.nn.Linear(8, 4).cuda(), torch.randn(32, 8).cuda()
    plain = copy.deepcopy(model)
    plain(data).square().mean().backward()
    model = torch.cuda.make_graphed_callables(model, (data[:4].clone(),))
    with instep.Exact(model) as run:
        for x in next(iter(run.loader(data, 32))):
            run.backward(model(x).square().mean())
        torch.testing.assert_close(model.weight.grad, plain.weight.grad)
        return instep.fingerprint(model.weight.grad)


def share_gpus():
    """With fewer GPUs than ranks, several ranks use one, still over NCCL."""
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > gpus:
        os.environ.update(gpu_like.sharing_one_gpu(rank), LOCAL_RANK=str(rank % gpus))
    torch.cuda.set_device(rank % gpus)


def results(strictly=torch.enable_grad):
    pool._LARGEST_BUCKET = 2048  # several buckets, so that some travel during backward
    found = {"masked": masked_shards(strictly), "loading": noise_while_loading()}
    for build in (workloads.resnet, workloads.experts, workloads.checkpointed, workloads.diffusion, half):
        found[build.__name__] = list(workloads.train(on_gpu(build), device="cuda"))
    # Two hosts, so that three ranks or more sum in two stages, each with both of its rounds.
    with (
        mock.patch.object(network, "host_name", lambda: str(dist.get_rank() % 2)),
        mock.patch.object(exchange, "_SMALL", 0),
    ):
        found["two hosts"] = list(workloads.train(on_gpu(workloads.experts), device="cuda"))
    assert found["two hosts"] == found["experts"]
    with mock.patch.object(exchange, "_SMALL", 0):
        assert list(workloads.train(on_gpu(workloads.experts), device="cuda")) == found["experts"]
    return found


if __name__ == "__main__":
    share_gpus()
    found = results(host_never_waits) | {"graphed": graphed()}
    with instep.Exact(torch.nn.Linear(1, 1), device="cuda") as run:
        helpers()
    if run.rank == 0:
        print(json.dumps(found))
