"""Jobs that look odd and are right. None may be ended or reported."""

import pytest

TRAIN = """
def train(model, optimizer, steps=6, width=4):
    data = torch.Generator().manual_seed(rank)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, width, generator=data)).square().mean().backward()
        optimizer.step()
def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
"""

SCRIPTS = {
    "same call from other lines": """
x = torch.ones(3)
for step in range(4):
    if rank == step % world:
        dist.broadcast(x, step % world)
        dist.all_reduce(x)
    else:
        dist.broadcast(torch.empty(3), step % world)
        dist.all_reduce(torch.zeros(3))
""",
    "rank 0 goes first": """
if rank:
    dist.barrier()
time.sleep(0.4)
if not rank:
    dist.barrier()
""",
    "objects of other sizes": """
gathered = [None] * world
dist.all_gather_object(gathered, "x" * 100 * rank)
dist.gather_object(list(range(rank * 9)), gathered if rank == 0 else None)
dist.broadcast_object_list(gathered)
dist.scatter_object_list([None], gathered if rank == 1 else None, src=1)
dist.all_to_all_single(torch.empty(world * (rank + 1)), torch.ones(sum(range(1, world + 1))),
                       [rank + 1] * world, list(range(1, world + 1)))
""",
    "asynchronous calls on two groups in either order": """
groups = [dist.new_group(), dist.new_group()]
works = []
for group in groups[:: 1 if rank else -1]:
    works.append(dist.all_reduce(torch.ones(2), group=group, async_op=True))
    time.sleep(0.3)
for work in works:
    work.wait()
""",
    "subgroups with different work": """
groups = [dist.new_group([0, 1]), dist.new_group([2]), dist.new_group([1, 2])]
for index, group in enumerate(groups):
    for _ in range(index + 2):
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(torch.ones(index + 1), group=group)
            time.sleep(0.05 * rank)
""",
    "tags out of order, and any source": """
if rank == 0:
    for work in [dist.isend(torch.ones(tag), 1, tag=tag) for tag in (1, 2)]:
        work.wait()
    for _ in range(world - 1):
        dist.recv(torch.empty(1), tag=7)
else:
    for tag in (2, 1) if rank == 1 else ():
        dist.recv(torch.empty(tag), 0, tag=tag)
    time.sleep(0.3)
    dist.send(torch.ones(1), 0, tag=7)
""",
    "a thread serves while the main one waits": """
import threading
side = dist.new_group()
def serve():
    time.sleep(1.0)
    dist.all_reduce(torch.ones(1), group=side)
if rank == 0:
    thread = threading.Thread(target=serve)
    thread.start()
    dist.barrier()
    thread.join()
else:
    dist.all_reduce(torch.ones(1), group=side)
    dist.barrier()
""",
    "rank 0 works on after the others have left": """
train(model := DDP(net()), optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
dist.destroy_process_group()
if rank == 0:
    train(model.module, optimizer)
    time.sleep(0.5)
""",
    "a collective in an exit hook": """
import atexit
if rank == 0:
    atexit.register(lambda: (time.sleep(0.5), dist.barrier()))
else:
    dist.barrier()
""",
    "a second job in the same processes": """
train(model := DDP(net()), torch.optim.SGD(model.parameters(), lr=0.1))
dist.destroy_process_group()
time.sleep(0.3 * rank)
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=world - 1 - rank, world_size=world)
train(model := DDP(net()), torch.optim.SGD(model.parameters(), lr=0.1))
""",
    "zero redundancy": """
from torch.distributed.optim import ZeroRedundancyOptimizer
train(model := DDP(net()), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1))
""",
    "local SGD by hand": """
model = DDP(net(), broadcast_buffers=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    with model.no_sync():
        train(model, optimizer, 4)
    time.sleep(0.15)
    for p in model.parameters():
        dist.all_reduce(p.data.div_(world))
""",
    "local SGD from torch": """
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
model = DDP(net())
model.register_comm_hook(PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), post_localSGD_hook)
train(model, PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), PeriodicModelAverager(4, 2)), 12)
""",
    "gradients averaged by hand": """
model = net()
for p in model.parameters():
    p.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
train(model, torch.optim.AdamW(model.parameters()))
""",
    "compressed gradients": """
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
for state, hook in (None, default_hooks.fp16_compress_hook), (
    powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1), powerSGD_hook.powerSGD_hook
):
    model = DDP(net())
    model.register_comm_hook(state, hook)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1))
""",
    "a static graph with checkpointing": """
from torch.utils.checkpoint import checkpoint
class Twice(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, checkpoint(super().forward, x.requires_grad_(), use_reentrant=True),
                          use_reentrant=True)
train(model := DDP(Twice(4, 4), static_graph=True), torch.optim.SGD(model.parameters(), lr=0.1))
""",
    "an attack on each rank's own batch": """
model = DDP(net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    x, delta = torch.randn(4, 4) + rank, torch.zeros(4, 4, requires_grad=True)
    inner = torch.optim.Adam([delta], lr=0.1)
    for _ in range(3):
        delta.grad, = torch.autograd.grad(-model.module(x + delta).square().mean(), delta)
        inner.step()
    train(model, optimizer, 1)
""",
    "two networks and a closure": """
maker, judge = DDP(nn.Linear(4, 4)), DDP(nn.Linear(4, 1))
first, second = torch.optim.Adam(maker.parameters()), torch.optim.SGD(judge.parameters(), lr=0.1)
for step in range(6):
    second.zero_grad()
    second.step(lambda: judge(torch.randn(3, 4) + rank).mean().backward())
    if step % 2:
        first.zero_grad()
        judge(maker(torch.randn(3, 4) + rank)).mean().backward()
        first.step()
""",
    "experts that DDP is told to ignore": """
model = net()
DDP._set_params_and_buffers_to_ignore_for_model(model, ["3.weight", "3.bias"])
train(model := DDP(model), torch.optim.SGD(model.parameters(), lr=0.1))
""",
    "hybrid sharding and a checkpoint": """
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh("cpu", (world, 1), mesh_dim_names=("replicate", "shard"))
train(model := fully_shard(net(), mesh=mesh), torch.optim.Adam(model.parameters()))
dcp.save(dict(model.named_parameters()), checkpoint_id="saved")
""",
    "pipeline stages with equal shapes and seeds": """
stage = nn.Linear(4, 4)
optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
for _ in range(6):
    x, gradient = torch.randn(2, 4), torch.ones(2, 4)
    if rank:
        dist.recv(x, rank - 1)
    y = stage(x.requires_grad_())
    if rank < world - 1:
        dist.send(y.detach(), rank + 1)
        dist.recv(gradient, rank + 1)
    y.backward(gradient)
    if rank:
        dist.send(x.grad, rank - 1)
    optimizer.step()
""",
    "a wait that the script gives up": """
from datetime import timedelta
group = dist.new_group()
if rank == 0:
    try:
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(timedelta(seconds=0.6))
    except RuntimeError:
        print("gave up")
dist.barrier()
""",
    "a monitored barrier that the script expects to fail": """
from datetime import timedelta
group = dist.new_group()
if rank == 0:
    try:
        dist.monitored_barrier(group, timedelta(seconds=0.6))
    except RuntimeError:
        print("gave up")
dist.barrier()
""",
    "dicts in another order, with one value reduced": """
tasks = {"a": 1, "b": 2} if rank else {"b": 2, "a": 1}
totals = {name: torch.tensor(float(value)) for name, value in tasks.items()}
for name in sorted(totals):
    dist.all_reduce(totals[name])
for name in tasks:
    dist.barrier()
""",
    "a group with another name on each member, as `split_group` may give": """
from torch.distributed.distributed_c10d import _world
group = dist.ProcessGroup(dist.group.WORLD.get_group_store(), rank, world)
group._register_backend(torch.device("cpu"), group.BackendType.GLOO, dist.new_group()._get_backend(torch.device("cpu")))
group._set_default_backend(group.BackendType.GLOO)
group._set_group_name(f"split{rank}")
_world.pg_group_ranks[group], _world.pg_backend_config[group] = {each: each for each in range(world)}, "cpu:gloo"
dist.all_reduce(torch.ones(1), group=group)
if rank:
    time.sleep(0.5)
dist.all_reduce(torch.ones(1), group=group)
""",
    "one reduction through two interfaces": """
import torch.distributed._functional_collectives as functional
if rank:
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX)
else:
    functional.all_reduce(torch.ones(2), "max", dist.group.WORLD).wait()
""",
    "values that travel with their names": """
metrics = {"loss": 1.0, "accuracy": 2.0} if rank else {"accuracy": 2.0, "loss": 1.0}
for name in metrics:
    dist.all_gather_object([None] * world, (name, metrics[name]))
for name in metrics:
    dist.broadcast_object_list(announced := [name])
    dist.broadcast(torch.tensor(metrics[announced[0]]), 0)
""",
    "rank 0 loads its best weights after training": """
train(model := DDP(net()), optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
if rank == 0:
    model.module.load_state_dict(net().state_dict())
""",
    "rank 0 changes one layer after training": """
model = DDP(nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))))
train(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), steps=70)
if rank == 0:
    model.module[7].weight.data.mul_(2)
""",
    "weights broadcast after each step, and then loaded on rank 0": """
model = DDP(net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (rank == 0))
for _ in range(4):
    train(model, optimizer, 1)
    for p in model.parameters():
        dist.broadcast(p.data, 0)
if rank == 0:
    model.module.load_state_dict(net().state_dict())
""",
    "rank 0 trains on by itself": """
train(model := DDP(net()), optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
if rank == 0:
    train(model.module, optimizer)
""",
    "local SGD for long, on many tensors": """
model = DDP(nn.Sequential(*(nn.Linear(4, 4) for _ in range(10))))
train(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), steps=66)
for round in range(8):
    with model.no_sync():
        train(model, optimizer, 4)
    for p in model.parameters() if round < 7 else ():
        dist.all_reduce(p.data.div_(world))
""",
    "buffers that are a rank's own, or are averaged after each epoch": """
class Net(nn.Sequential):
    def forward(self, x):
        self.cache, self.centre = x.detach().clone(), 0.9 * self.centre + 0.1 * x.mean(0)
        return super().forward(x - self.centre)
model = Net(net())
model.register_buffer("cache", torch.zeros(4, 4), persistent=False)
model.register_buffer("centre", torch.zeros(4))
model = DDP(model, broadcast_buffers=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    train(model, optimizer)
    dist.all_reduce(model.module.centre.div_(world))
""",
    "loader workers": """
model = DDP(nn.Linear(4, 1))
for x in torch.utils.data.DataLoader(torch.randn(12, 4), 4, num_workers=1):
    model(x).sum().backward()
""",
}


GLOO_ONLY = {
    "asynchronous calls on two groups in either order": "the first call on each group waits for all members",
    "a thread serves while the main one waits": "both threads share the default stream",
    "tags out of order, and any source": "NCCL has neither",
    "a wait that the script gives up": "NCCL aborts",
    "a monitored barrier that the script expects to fail": "NCCL has none",
    "a group with another name on each member, as `split_group` may give": "it is made by hand",
}


def case(name):
    return pytest.param(name, marks=[pytest.mark.not_gpu_like(GLOO_ONLY[name])] if name in GLOO_ONLY else [])


@pytest.mark.parametrize("name", [*map(case, SCRIPTS)])
def test_is_left_alone(guarded, name):
    outcome = guarded(TRAIN + SCRIPTS[name], world=3)
    outcome.report.findings = outcome.report.errors
    outcome.assert_clean(passed=["hang"] * (name != "tags out of order, and any source"))  # which cannot be counted
