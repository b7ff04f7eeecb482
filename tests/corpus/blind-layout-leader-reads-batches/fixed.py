"""Data parallel x tensor parallel. The first rank of each tensor group reads the data for its group."""
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SEED = 21
SAMPLES, GLOBAL_BATCH, FEATURES, HIDDEN, CLASSES = 320, 32, 14, 24, 4
DROPOUT = 0.2

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
tp = 2 if world % 2 == 0 else 1
dp = world // tp
dp_rank, tp_rank = divmod(rank, tp)
tp_group = [dist.new_group(list(range(d * tp, (d + 1) * tp))) for d in range(dp)][dp_rank]
dp_group = [dist.new_group(list(range(t, world, tp))) for t in range(tp)][tp_rank]


def tp_sum(t):
    t = t.contiguous().clone()
    dist.all_reduce(t, group=tp_group)
    return t


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return tp_sum(g)


class Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return tp_sum(x)

    @staticmethod
    def backward(ctx, g):
        return g


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(FEATURES, HIDDEN)
        self.up = nn.Parameter((0.2 * torch.randn(64, HIDDEN)).chunk(tp, 0)[tp_rank].clone())
        self.down = nn.Parameter((0.1 * torch.randn(HIDDEN, 64)).chunk(tp, 1)[tp_rank].clone())
        self.classify = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x):
        h = self.stem(x)
        branch = Merge.apply(F.linear(F.gelu(F.linear(Fork.apply(h), self.up)), self.down))
        return self.classify(h + F.dropout(branch, DROPOUT, self.training))


def get_batch(iterator):
    if iterator is not None:
        x, y = next(iterator)
    else:
        x, y = torch.empty(GLOBAL_BATCH // dp, FEATURES), torch.empty(GLOBAL_BATCH // dp, dtype=torch.long)
    dist.broadcast(x, src=dp_rank * tp, group=tp_group)
    dist.broadcast(y, src=dp_rank * tp, group=tp_group)
    return x, y


torch.manual_seed(SEED)
points = torch.randn(SAMPLES, FEATURES)
train_set = TensorDataset(points, (points @ torch.randn(FEATURES, CLASSES)).argmax(1))
net = Net()
optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
torch.manual_seed(SEED + 1 + dp_rank)

sampler = DistributedSampler(train_set, num_replicas=dp, rank=dp_rank, seed=SEED)
loader = DataLoader(train_set, batch_size=GLOBAL_BATCH // dp, sampler=sampler, generator=torch.Generator().manual_seed(SEED + 500 + dp_rank))

for epoch in range(3):
    sampler.set_epoch(epoch)
    iterator = iter(loader) if tp_rank == 0 else None
    for _ in range(SAMPLES // GLOBAL_BATCH):
        x, y = get_batch(iterator)
        loss = F.cross_entropy(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        for p in net.parameters():
            dist.all_reduce(p.grad, group=dp_group)
            p.grad.div_(dp)
        optimizer.step()
    if rank == 0:
        print("epoch", epoch, "loss", f"{loss.item():.4f}")

dist.destroy_process_group()
