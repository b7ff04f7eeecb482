"""What scripts do with GPUs, and what they may count on. Each habit must hold in a rehearsal and on real GPUs.

`torchrun cuda_usage.py STAGE` runs them all; STAGE is "real" for no rehearsal, or else the rehearsal's device.
"""

import copy
import io
import os
import pickle
import sys
import threading

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.nn import attention
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

ALONE, TOGETHER = [], []


def alone(habit):
    ALONE.append(habit)
    return habit


def together(habit):
    """For two ranks in an NCCL group, each with its device set."""
    TOGETHER.append(habit)
    return habit


def join(init_method="env://"):
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=init_method, rank=rank, world_size=2)


def _mask():
    return F.dropout(torch.ones(256, device="cuda"))


@alone
def every_way_onto_the_device():
    host, device = torch.ones(2), torch.device("cuda", torch.cuda.current_device())
    there = host.cuda()
    with torch.device("cuda"):
        by_default = torch.ones(2)
    with torch.device("meta"):
        empty = nn.Linear(2, 2)
    ways = [
        host.to("cuda"),
        host.to(device.index),
        host.to(device=device, dtype=torch.half, non_blocking=True),
        host.to(there),
        host.type_as(there),
        host.type(there.type()),
        host.pin_memory().cuda(non_blocking=True),
        torch.tensor([1.0], pin_memory=True).cuda(),
        torch.as_tensor(np.ones(2), device="cuda"),
        torch.zeros(2, device=there.device),
        torch.cuda.FloatTensor([1.0]),
        by_default,
        nn.Linear(2, 2).cuda().weight,
        nn.Linear(2, 2).to(device).weight,
        nn.Linear(2, 2, device="cuda").weight,
        empty.to_empty(device="cuda").weight,
    ]
    assert [each.device for each in ways] == [device] * len(ways)
    assert not host.is_cuda and not there.cpu().is_cuda and there.cuda() is there


@alone
def results_stay_on_the_device():
    model, x = nn.Linear(4, 4).cuda(), torch.ones(3, 4, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    results = [
        *(x.T, x.new_zeros(2), x.max(0).values, x[torch.tensor([0])], torch.tensor(2.0) * x, torch.cat([x, x])),
        *(torch.as_tensor(x, dtype=torch.float64), copy.deepcopy(model).weight, pickle.loads(pickle.dumps(x))),
        *(model.weight.grad, optimizer.state[model.weight]["exp_avg"]),
    ]
    assert [each.is_cuda for each in results] == [True] * len(results)
    assert not torch.ones(3, 4).copy_(x).is_cuda


@alone
def a_move_is_a_copy():
    host = torch.zeros(2)
    host.cuda().add_(1)
    there = host.cuda()
    there.cpu().add_(1)
    assert host.sum() == 0 and there.sum() == 0


@alone
def checkpoints_remember_their_device():
    file = io.BytesIO()
    torch.save(torch.ones(2).cuda(), file)
    places = [None, "cuda:0", lambda storage, _: storage.cuda(0), "cpu"]
    loaded = [torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in places]
    assert [each.is_cuda for each in loaded] == [True, True, True, False]


@alone
def the_device_draws_apart_from_the_host():
    torch.manual_seed(0)
    host, x = torch.get_rng_state(), torch.ones(4, 1, 4, device="cuda")
    _mask()
    torch.randn_like(x)
    torch.distributions.Uniform(x, x + 1).sample()
    nn.init.trunc_normal_(x)
    F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), host)
    device = torch.cuda.get_rng_state()
    torch.rand(4)
    assert torch.equal(torch.cuda.get_rng_state(), device)
    torch.manual_seed(0)
    assert not torch.equal(torch.rand(8), torch.rand(8, device="cuda").cpu())


@alone
def seeds_and_states_reach_the_device():
    torch.manual_seed(1)
    first, state, second = _mask(), torch.cuda.get_rng_state(), _mask()
    assert not torch.equal(first, second)
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        _mask()
    assert torch.equal(_mask(), second)
    torch.cuda.manual_seed(1)
    assert torch.equal(_mask(), first) and torch.cuda.initial_seed() == 1
    torch.cuda.manual_seed(2)
    assert not torch.equal(_mask(), first) and torch.initial_seed() == 1


@alone
def a_generator_of_ones_own():
    own = torch.Generator("cuda").manual_seed(1)
    twin, state = copy.deepcopy(own), torch.cuda.get_rng_state()
    assert isinstance(own, torch.Generator) and twin.device.type == "cuda"
    assert torch.equal(*(torch.rand(4, device="cuda", generator=each) for each in (own, twin)))
    assert torch.equal(torch.cuda.get_rng_state(), state)


@alone
def recomputation_draws_the_same_mask():
    for reentrant in True, False:
        x = torch.ones(256, device="cuda", requires_grad=True)
        output = checkpoint(lambda x: F.dropout(x) * torch.ones(1, device=x.device), x, use_reentrant=reentrant)
        output.sum().backward()
        assert torch.equal(x.grad, output)


@alone
def threads_see_the_device():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda")))
    thread.start()
    thread.join()
    assert made[0].is_cuda


@alone
def mixed_precision_with_a_scaler():
    model, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler("cuda", init_scale=8.0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
    with torch.autocast("cuda"):
        output = model(torch.ones(2, 4, device="cuda", dtype=torch.half))
        buffer = torch.zeros(2, 4, device="cuda", dtype=torch.half)
        buffer[torch.arange(2)] = output
    scaler.scale(buffer.float().sum()).backward()
    assert model.bias.grad.tolist() == [16.0] * 4
    before = model.bias.detach().clone()
    scaler.step(optimizer)
    assert not torch.equal(model.bias, before)


@alone
def fused_attention_only():
    x = torch.ones(1, 2, 8, 8, device="cuda", dtype=torch.half)
    with attention.sdpa_kernel(attention.SDPBackend.EFFICIENT_ATTENTION):
        assert F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).is_cuda


@alone
def queries_streams_and_events():
    assert torch.cuda.is_available() and torch.accelerator.current_accelerator().type == "cuda"
    assert torch.cuda.device_count() == torch.accelerator.device_count() >= 2
    assert torch.cuda.get_device_properties(0).total_memory > 0 and torch.backends.cudnn.version() > 0
    stream, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("step"):
        x = torch.ones(1).cuda()
    torch.cuda.current_stream().wait_stream(stream)
    x.record_stream(stream)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 0
    assert len(list(torch.utils.data.DataLoader(range(4), pin_memory=True))) == 4


@alone
def half_precision_matrices_give_a_wider_product():
    half, total = torch.full((2, 2), 17.0, dtype=torch.bfloat16, device="cuda"), torch.ones(2, 2, device="cuda")
    torch.addmm(total, half, half, out_dtype=torch.float32, out=total)
    product = torch.mm(half, half, torch.float32)
    assert product.is_cuda and product.dtype == torch.float32 and (product[0, 0], total[0, 0]) == (578, 579)


@alone
def a_compiled_model_keeps_its_wrapper():
    model = nn.Linear(2, 2).cuda()
    compiled = torch.compile(model)
    assert compiled._orig_mod is model and compiled(torch.ones(2).cuda()).is_cuda


@together
def collectives_that_only_nccl_takes():
    rank = dist.get_rank()
    own = torch.full((2,), rank + 1.0, device="cuda")
    stacked, mean = torch.empty(2, 2, device="cuda"), torch.empty(2, device="cuda")
    dist.all_gather_into_tensor(stacked, own)
    dist.reduce_scatter_tensor(mean, stacked, dist.ReduceOp.AVG, async_op=True).get_future().wait()
    assert stacked.tolist() == [[1, 1], [2, 2]] and torch.equal(mean, own)
    dist.all_reduce(count := own.long() * 3, dist.ReduceOp.AVG)
    assert count.tolist() == [4, 4]
    uneven = [torch.empty(size, device="cuda") for size in (1, 2)]
    dist.all_gather(uneven, own[: rank + 1])
    assert torch.cat(uneven).tolist() == [1, 2, 2]
    received = [torch.empty(rank + 1, device="cuda") for _ in range(2)]
    dist.all_to_all(received, [own[:1], own])
    assert [each.tolist() for each in received] == [[1] * (rank + 1), [2] * (rank + 1)]


@together
def sums_that_multiply_first():
    rank, half = dist.get_rank(), dist._make_nccl_premul_sum(0.5)
    own, part = torch.full((2,), 2.0 + 2 * rank, device="cuda"), torch.empty(1, device="cuda")
    dist.reduce_scatter_tensor(part, own, half)
    assert part.item() == 3 and own[0] == 2 + 2 * rank
    dist.reduce_scatter(part.zero_(), list(own.split(1)), half)
    dist.reduce(first := own.clone(), 0, half)
    dist.all_reduce(own, half)
    assert part.item() == 3 and first[0] == 3 + rank and own.tolist() == [3, 3]


@together
def the_groups_of_a_mesh_have_the_default_backend():
    group = dist.device_mesh.init_device_mesh("cuda", (2, 1)).get_group(1)
    dist.all_reduce(own := torch.ones(1, device="cuda"), dist._make_nccl_premul_sum(0.5), group)
    assert own.item() == 0.5 and dist.get_backend(group) == dist.get_backend()


@together
def a_gather_takes_a_tensor_with_a_gradient():
    gathered = torch.empty(2, device="cuda")
    dist.all_gather_into_tensor(gathered, torch.ones(1, device="cuda", requires_grad=True) * 2)
    assert gathered.tolist() == [2, 2]


@together
def fsdp1_offloads_its_weights_and_its_checkpoint():
    model = fsdp.FullyShardedDataParallel(nn.Linear(4, 4).cuda(), cpu_offload=fsdp.CPUOffload(True))
    model(torch.ones(4).cuda()).sum().backward()
    with model.summon_full_params(model, writeback=False, offload_to_cpu=True):
        assert model.weight.clone().shape == (4, 4)


@together
def groups_name_the_backend_that_was_asked_for():
    groups = [None, dist.new_group([0, 1]), dist.new_group(backend="gloo")]
    assert [dist.get_backend(group) for group in groups] == ["nccl", "nccl", "gloo"]
    dist.barrier(device_ids=[torch.cuda.current_device()])


@together
def ddp_moves_its_inputs():
    device = torch.cuda.current_device()
    model = DDP(nn.Linear(2, 1).cuda(), device_ids=[device])
    model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    output = model(torch.full((1, 2), float(dist.get_rank())))
    output.sum().backward()
    assert output.is_cuda and model.device.type == "cuda" and model.device_ids == [device]
    assert model.module.weight.grad.tolist() == [[0.5, 0.5]]


@together
def sync_batch_norm_equals_batch_norm_on_the_joined_batch():
    torch.manual_seed(0)
    whole, weights = (torch.randn(7, 3, 5, dtype=torch.float64) for _ in range(2))
    part = slice(0, 3) if dist.get_rank() == 0 else slice(3, 7)
    plain, synced = nn.BatchNorm1d(3).double(), nn.SyncBatchNorm(3).double().cuda()
    x = whole[part].cuda().requires_grad_()
    expected, output = plain(whole.requires_grad_()), synced(x)
    (expected * weights).sum().backward()
    (output * weights[part].cuda()).sum().backward()
    dist.all_reduce(synced.weight.grad)
    pairs = (output, expected[part]), (x.grad, whole.grad[part]), (synced.weight.grad, plain.weight.grad)
    for got, wanted in *pairs, (synced.running_var, plain.running_var):
        torch.testing.assert_close(got.cpu(), wanted)


def _sharded_equals_plain(shard, same_input=False):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
    model, x = shard(copy.deepcopy(plain)), torch.randn(2, 4).cuda()
    own = x if same_input else x[dist.get_rank()][None]
    for each, given in (plain, x), (model, own):
        each(given).square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert model(x).is_cuda
    torch.testing.assert_close(model(x) + 0, plain(x))


@together
def fsdp2():
    _sharded_equals_plain(fsdp.fully_shard)


@together
def uneven_shards_differ_and_leave_the_generators_in_step():
    torch.manual_seed(0)
    layer = fsdp.fully_shard(nn.Linear(4, 3).cuda())
    layer.reset_parameters()
    rows, drawn = layer.weight.full_tensor().cpu(), [None, None]
    dist.all_gather_object(drawn, torch.rand(4, device="cuda").tolist())
    assert drawn[0] == drawn[1] and not torch.equal(rows[0], rows[2])


@together
def fsdp1():
    _sharded_equals_plain(lambda model: fsdp.FullyShardedDataParallel(model, sync_module_states=True))


@together
def tensor_parallelism():
    mesh = init_device_mesh("cuda", (2,))
    assert mesh.device_type == "cuda"
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    _sharded_equals_plain(lambda model: parallel.parallelize_module(model, mesh, plan), same_input=True)


# Gloo lacks some of their collectives for CUDA tensors.
_NEED_A_GPU_EACH = [
    a_gather_takes_a_tensor_with_a_gradient,
    fsdp1_offloads_its_weights_and_its_checkpoint,
    collectives_that_only_nccl_takes,
    sums_that_multiply_first,
    fsdp1,
    fsdp2,
    tensor_parallelism,
]

if __name__ == "__main__":
    sharing = torch.cuda.device_count() == 1 and sys.argv[1] == "cuda"
    if sys.argv[1] != "real":
        from instep.check import fake_cuda

        fake_cuda.install(fake_cuda.DeviceSettings(2, sys.argv[1]))
    join()
    for habit in ALONE + TOGETHER:
        if not (sharing and habit in _NEED_A_GPU_EACH):
            habit()
    dist.barrier()
    print("all habits hold", flush=True)
    os._exit(0)
