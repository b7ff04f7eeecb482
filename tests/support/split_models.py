"""Jobs whose ranks split one model, and a fault of each kind in them."""

from typing import NamedTuple

PRELUDE = """\
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import *

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
part, replica, replicas = rank % 2, rank // 2, world // 2
split = [dist.new_group([first, first + 1]) for first in range(0, world, 2)][replica]
across = [dist.new_group(range(first, world, 2)) for first in range(2)][part]
torch.manual_seed(0)
features = torch.randn(16, 6, 8)
data = TensorDataset(features, features.roll(1, 2))

def total(x, group=split):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x

def swap(x):
    received = torch.empty_like(x, memory_format=torch.contiguous_format)
    dist.all_to_all_single(received, x.contiguous(), group=split)
    return received

def ring(x):
    received = torch.empty_like(x, memory_format=torch.contiguous_format)
    for work in dist.isend(x.contiguous(), rank ^ 1), dist.irecv(received, rank ^ 1):
        work.wait()
    return received

class Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.way_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.way_back(gradient), None, None

def own(make, seed=part):
    with torch.random.fork_rng([]):
        torch.manual_seed(100 + seed)
        return make()

def average(parameters, group):
    for each in parameters:
        each.grad = total(each.grad, group) / dist.get_world_size(group)

def epochs(loader):
    for epoch in range(2):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        yield from loader

def train(loader, reduce, prepare=lambda x, y: (x, y)):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for batch in epochs(loader):
        x, y = prepare(*batch)
        F.mse_loss(model(x), y).backward()
        reduce()
        optimizer.step()
        optimizer.zero_grad()

sampler = DistributedSampler(data, replicas, replica)
"""

TENSOR = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up, self.down = own(lambda: (nn.Linear(8, 8), nn.Linear(8, 8, bias=False)))
        nn.init.zeros_(self.up.bias)
        self.slice_norm = nn.RMSNorm(8)
        self.head_norm = nn.RMSNorm(4)
        self.drop = nn.Dropout(0.2)

    def forward(self, x):
        h = self.slice_norm(self.up(Both.apply(self.norm(x), torch.clone, total)))
        h = self.head_norm(h.unflatten(-1, (2, 4))).flatten(-2)
        return x + self.drop(Both.apply(self.down(h), total, torch.clone))

def reduce():
    average([block.head_norm.weight for block in model[:2]], split)
    average(model.parameters(), across)

model = nn.Sequential(Block(), Block(), nn.Linear(8, 8))
torch.manual_seed(replica + 1)
train(DataLoader(data, 4, sampler=sampler), reduce)
"""

LEADER = TENSOR.replace(
    "train(DataLoader(data, 4, sampler=sampler), reduce)",
    """
def from_leader(*batch):
    for each in batch:
        dist.broadcast(each, rank - part, split)
    return batch
blank = [(torch.empty(4, 6, 8), torch.empty(4, 6, 8))] * (len(sampler) // 4)
class Blank(list):
    sampler = None
apart = torch.Generator().manual_seed(0)  # a loader would otherwise take the leader's dropout out of step
train(Blank(blank) if part else DataLoader(data, 4, sampler=sampler, generator=apart), reduce, from_leader)
""",
)

EXPERTS = """
class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 8)
        self.expert = own(lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)))

    def forward(self, x):
        served = self.expert(Both.apply(x.flatten(0, 1), swap, swap))
        return x + self.router(x).sigmoid() * Both.apply(served, swap, swap).view_as(x)

def reduce():
    average([*model[0].parameters(), *model[1].router.parameters()], None)
    average(model[1].expert.parameters(), across)

model = nn.Sequential(nn.Linear(8, 8), Mixture())
sampler = DistributedSampler(data)
loader = DataLoader(data, 2, sampler=sampler)
train(loader, reduce)
"""

RING = """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        mine = self.inner(x)
        keys = torch.cat([mine, Both.apply(mine, ring, ring)], 1)
        return x + self.drop(F.scaled_dot_product_attention(mine, keys, keys))

def own_positions(*batch):
    return [each.chunk(2, 1)[part] for each in batch]

model = DDP(nn.Sequential(Attention(), nn.Linear(8, 8)))
torch.manual_seed(replica + 1)
train(DataLoader(data, 4, sampler=sampler), lambda: None, own_positions)
"""

DRAWN_RING = RING.replace(
    "train(DataLoader(data, 4, sampler=sampler), lambda: None, own_positions)",
    """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    x, y = own_positions(*data[torch.randint(16, (4,))])
    F.mse_loss(model(x), y).backward()
    optimizer.step()
""",
)

STAGES = """
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
model = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.1)) for _ in range(2))
stages = [PipelineStage(each, part + 2 * at, 4, torch.device("cpu"), group=split) for at, each in enumerate(model)]
schedule = ScheduleInterleaved1F1B(stages, 2, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(replica + 1)
loader = DataLoader(data, 4, sampler=sampler)
for x, y in epochs(loader):
    schedule.step(target=y) if part else schedule.step(x)
    average(model.parameters(), across)
    optimizer.step()
    optimizer.zero_grad()
"""

TIED_STAGES = """
words = nn.Embedding(12, 8)
model = nn.Sequential(nn.Tanh(), nn.Linear(8, 12, bias=False)) if part else nn.Sequential(words, nn.Linear(8, 8))
tied = model[part].weight
tied.data.copy_(words.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(5)
for step in range(6):
    tokens, passed = torch.randint(12, (4, 6)), torch.empty(4, 6, 8)
    if part:
        dist.recv(passed, rank - 1)
        F.cross_entropy(model(passed.requires_grad_()).flatten(0, 1), tokens.flatten()).backward()
        dist.send(passed.grad, rank - 1)
    else:
        dist.send((hidden := model(tokens)).detach(), rank + 1)
        dist.recv(passed, rank + 1)
        hidden.backward(passed)
    average([tied], split)
    optimizer.step()
    optimizer.zero_grad()
"""

MESH = """
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.head_norm = nn.RMSNorm(4)

    def forward(self, x):
        return x + self.down(self.head_norm(self.up(x).unflatten(-1, (2, 4))).flatten(-2))

def reduce():
    dist.all_reduce(model[0].head_norm.weight.grad.to_local(), group=split)

mesh = dist.device_mesh.init_device_mesh("cpu", (replicas, 2), mesh_dim_names=("dp", "tp"))
model = nn.Sequential(Block(), nn.Linear(8, 8))
parallelize_module(model[0], mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
train(DataLoader(data, 4, sampler=sampler), reduce)
"""


class Job(NamedTuple):
    source: str
    world: int = 2
    slug: str = ""
    blamed: str = ""  # a part of the line

    def but(self, old, new, slug="", blamed=""):
        assert old in self.source, old
        return Job(self.source.replace(old, new), self.world, slug, blamed or new)


tensor, leader, experts, ring, drawn_ring, stages, tied, mesh = (
    Job(PRELUDE + each) for each in (TENSOR, LEADER, EXPERTS, RING, DRAWN_RING, STAGES, TIED_STAGES, MESH)
)
tensor4, leader4, experts4, ring4, stages4, mesh4 = (
    each._replace(world=4) for each in (tensor, leader, experts, ring, stages, mesh)
)
BY_REPLICA, BY_RANK = "DistributedSampler(data, replicas, replica)", "DistributedSampler(data, world, rank)"
UNDIVIDED, SAME_SEED = "DistributedSampler(data, 1, 0)", ("torch.manual_seed(100 + seed)", "torch.manual_seed(100)")
SUM_HEADS = "average([block.head_norm.weight for block in model[:2]], split)"

POSITIONS = """
class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = nn.Parameter(torch.zeros(3, 8))

    def forward(self, x):
        return x + self.own
model = nn.Sequential(Positions(), Attention(), nn.Linear(8, 8))
"""

HEALTHY = {
    "tensor": tensor,
    "tensor and data": tensor4,
    "a leader reads": leader4,
    "a leader overwrites what the others read": leader.but(
        "Blank(blank)", "DataLoader(data, 4, shuffle=True, generator=apart)"
    ),
    "experts": experts4,
    "experts from one seed": experts.but(*SAME_SEED),
    "ring attention": ring4,
    "ring attention without a loader": drawn_ring,
    "virtual stages": stages,
    "virtual stages and data": stages4,
    "tied stages": tied,
    "mesh": mesh4,
    "tensor with checkpointing": tensor.but(
        "self.down(h)", "torch.utils.checkpoint.checkpoint(self.down, h, use_reentrant=False)"
    ),
    "tensor under DDP": tensor4.but("    average(model.parameters(), across)", "")
    .but("model[:2]", "model.module[:2]")
    .but("torch.manual_seed(replica + 1)", "model = DDP(model, process_group=across)\ntorch.manual_seed(replica + 1)"),
    "zeros for each slice of a sequence": ring.but(
        "model = DDP(nn.Sequential(Attention(), nn.Linear(8, 8)))", POSITIONS
    ).but("lambda: None", "lambda: average(model[1:].parameters(), None)"),
    "labels that the first stage sends": tied.but("manual_seed(5)", "manual_seed(rank)").but(
        "    if part:\n", "    dist.recv(tokens, rank - 1) if part else dist.send(tokens, rank + 1)\n    if part:\n"
    ),
}

DRIFT = {
    "a norm of each head": tensor4.but(SUM_HEADS, "", "unreduced-gradient", "self.head_norm ="),
    "a norm of each head on a mesh": mesh4.but(
        "dist.all_reduce(model[0].head", "(model[0].head", "unreduced-gradient", "self.head_norm ="
    ).but(", group=split)\n\nmesh", ")\n\nmesh", "unreduced-gradient", "self.head_norm ="),
    "shards that replicas do not reduce": tensor4.but(
        "average(model.parameters(), across)",
        "average([p for n, p in model.named_parameters() if 'down' not in n], across)",
        "unreduced-gradient",
        "self.down =",
    ),
    "a router": experts.but(", *model[1].router.parameters()", "", "unreduced-gradient", "self.router ="),
    "other masks on a shared residual": tensor.but(
        "manual_seed(replica + 1)", "manual_seed(rank)", "unreduced-gradient", "self.norm ="
    ),
    "each rank clips by its own norm": tensor.but(
        "    average(model.parameters(), across)",
        "    nn.utils.clip_grad_norm_(model.parameters(), 0.01)",
        "gradients-differ",
        "clip_grad_norm_",
    ),
    "one rank changes a copy": tensor.but(
        "        optimizer.zero_grad()\n",
        "        optimizer.zero_grad()\n        if part and optimizer.state[model[2].bias]['step'] == 4:\n"
        "            model[2].bias.data.add_(1)\n",
        "weights-changed",
        "add_(1)",
    ),
    "copies from other seeds": experts.but(
        "model = nn.Sequential(nn.Linear(8, 8), Mixture())",
        "model = nn.Sequential(own(lambda: nn.Linear(8, 8)), Mixture())",
        "initial-weights-differ",
    ),
    "tied stages": tied.but("average([tied], split)", "", "unreduced-gradient", "nn.Embedding"),
}

DATA = {
    "tensor by the global rank": tensor4.but(BY_REPLICA, BY_RANK, "batches-differ"),
    "tensor with replicas on the same data": tensor4.but(BY_REPLICA, UNDIVIDED, "same-batches"),
    "tensor with noise of its own": tensor.but(
        "sampler=sampler), reduce)",
        "sampler=sampler), reduce, lambda x, y: (x + torch.randn(x.shape, generator=noise), y))",
    ).but("torch.manual_seed(replica + 1)", "noise = torch.Generator().manual_seed(rank)", "batches-differ"),
    "leaders on the same data": leader4.but(BY_REPLICA, UNDIVIDED, "same-batches"),
    "experts on the same data": experts.but("DistributedSampler(data)", UNDIVIDED, "same-batches"),
    "ring by the global rank": ring.but(BY_REPLICA, BY_RANK, "batches-differ"),
    "stages by the global rank": stages4.but(BY_REPLICA, BY_RANK, "batches-differ"),
    "stages with replicas on the same data": stages4.but(BY_REPLICA, UNDIVIDED, "same-batches"),
    "stages that shuffle apart": stages.but("manual_seed(replica + 1)", "manual_seed(rank)").but(
        "4, sampler=sampler)", "4, shuffle=True)", "batches-differ"
    ),
    "stages that draw apart": tied.but("manual_seed(5)", "manual_seed(rank)", "batches-differ"),
    "replicas with the same masks": tensor4.but(
        "torch.manual_seed(replica + 1)", "torch.manual_seed(1)", "shared-by-ranks"
    ),
}
