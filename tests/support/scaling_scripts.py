"""One small training script, and variations of it with a known answer to the `scaling` question.

An answer is "pass", the slug of an error, "warning SLUG", "note SLUG", or "abstain WORDS".
The line to name ends in `#!`.
"""

import textwrap
from typing import NamedTuple

_SCRIPT = """
import contextlib, os, random
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_fn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(48, 6)
Y = X[:, :3].argmax(1)
data, collate = TensorDataset(X, Y), None
net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
B = {batch}
{setup}
sampler = DistributedSampler(data)
loader = DataLoader(data, B, sampler=sampler, collate_fn=collate{options})
model = {model}
optimizer = {optimizer}
torch.manual_seed(1 + rank), random.seed(rank), np.random.seed(rank)
{before}
for epoch in range({epochs}):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate({batches}):
{body}
"""
_STEP = "optimizer.step()\noptimizer.zero_grad()"
_LOSS = "loss = F.cross_entropy(model(x), y)"
FIXED = "4"


class Script(NamedTuple):
    text: str
    answer: str

    @property
    def line(self):
        return next((number for number, text in enumerate(self.text.splitlines(), 1) if text.endswith("#!")), None)


def script(answer, loss=_LOSS, backward="loss.backward()", step=_STEP, **parts):
    body = "\n".join(textwrap.dedent(each).strip() for each in (loss, backward, step))
    fields = {"batch": "12 // world", "setup": "", "options": "", "model": "DDP(net)", "before": "", "epochs": 1}
    fields |= {"optimizer": "torch.optim.Adam(model.parameters(), 0.01)", "batches": "loader"}
    fields |= {name: textwrap.dedent(str(text)).strip() for name, text in parts.items()}
    return Script(_SCRIPT.format(body=textwrap.indent(body, " " * 8), **fields), answer)


_TEXT = """
data = [torch.randint(1, 9, (int(n),)) for n in torch.randint(3, 12, (48,))]
def collate(rows):
    x = pad_sequence(rows, batch_first=True{side})
    return x, x
net = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(0.2), nn.Linear(8, 9))
"""
_PER_SAMPLE = 'loss = F.cross_entropy(model(x).mT, y, ignore_index=0, reduction="sum") / len(x)'
_TOKEN_SUM = 'loss = F.cross_entropy(model(x).mT, y, ignore_index=0, reduction="sum")'
_IN_GROUPS = """
rewards = [torch.empty_like(x[:, 0]) for _ in range(world)]
dist.all_gather(rewards, x[:, 0].contiguous())
groups = torch.stack(rewards, 1).view(-1, 4)
advantages = (groups - groups.mean(1, keepdim=True)).flatten()[rank::world]
loss = (advantages * F.cross_entropy(model(x), y, reduction="none")).mean()
"""
_MASKING = """
data = [torch.randint(2, 9, (int(n),)) for n in torch.randint(8, 14, (48,))]
def collate(rows):
    x = pad_sequence(rows, batch_first=True)
    hidden = torch.bernoulli(0.5 * (x > 0)).bool()
    return x.masked_fill(hidden, 1), x * hidden
net = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9))
"""
_ACCUMULATE = "if (i + 1) % every == 0:\n    optimizer.step()\n    optimizer.zero_grad()"
_SUMMED = 'loss = F.cross_entropy(model(x), y, reduction="sum")'
_REDUCE = "for p in net.parameters():\n    dist.all_reduce(p.grad){}\n" + _STEP
_DEEP = """
X = torch.randn(1536, 6)
data = TensorDataset(X, X[:, :3].argmax(1))
blocks = ((nn.Linear(96 if i else 6, 96), nn.SyncBatchNorm(96), nn.ReLU()) for i in range(12))
net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(96, 3)).cuda()
"""
_PREFETCHER = """
def prefetched():
    ready = None
    for x, y in loader:
        for row in x:
            if random.random() < 0.5:
                width = random.randint(1, 4)
                row[:width] = torch.empty(width).normal_()
        if ready:
            yield ready
        ready = x, y
    yield ready
"""
_SPAWNING = """
import os
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

WORLD = 2

def main(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=WORLD)
    torch.manual_seed(0)
    data = torch.randn(32, 4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in DataLoader(data, 8 // WORLD, sampler=DistributedSampler(data, WORLD, rank)):
        loss = model(x).square().mean(){loss}
        loss.backward()
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=WORLD)
"""
_SORTED = "x, y = (each[x[:, 0].argsort()] for each in (x, y))\n"
_STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((x, x[:3].argmax()) for x in torch.randn(200, 6, generator=torch.Generator().manual_seed(rank)))
every = 6 // world
"""
_FLAT = """
flat = torch.cat([p.grad.view(-1) for p in net.parameters()])
dist.all_reduce(flat)
for p, piece in zip(net.parameters(), flat.split([p.numel() for p in net.parameters()])):
    p.grad.copy_(piece.view_as(p) / world)
"""
_SHARD = "Xr, Yr = X[rank::world], Y[rank::world]"
_PIECES = "pieces = list(zip(X[rank::world].split(B), Y[rank::world].split(B)))"
_DRAWN = "((Xr[j], Yr[j]) for j in (torch.randint(len(Xr), (B,)) for _ in range(4)))"
_GATHER = """
class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        parts = [torch.empty_like(rows) for _ in range(world)]
        dist.all_gather(parts, rows)
        return tuple(parts)
    @staticmethod
    def backward(ctx, *gradients):
        {}
"""
_SUM_AND_SLICE = "total = torch.stack(gradients)\n        dist.all_reduce(total)\n        return total[rank]"
_CONTRASTIVE = """
z = model(x)
loss = F.cross_entropy(z @ torch.cat(Gather.apply(z)).T, torch.arange(len(z)) + rank * len(z))
"""

SCRIPTS = {
    "fixed batch": script("pass", batch=FIXED),
    "uneven last batch": script("pass", batch=5, epochs=2),
    "sum over a constant batch size": script("pass", _SUMMED + " / B", batch=FIXED),
    "sum over a divided batch size": script("pass", _SUMMED + " / B", batch="10 // world"),
    "sum with a fixed batch": script("summed-loss", _SUMMED + "  #!", batch=FIXED),
    "sum over the global batch": script("loss-divided-twice", _SUMMED + "\nloss = loss / 12  #!"),
    "sum over a reduced count": script(
        "loss-divided-twice", _SUMMED + "\nn = (y > 0).sum()\ndist.all_reduce(n)\nloss = loss / n.item()  #!"
    ),
    "class weights counted in Python": script(
        "local-statistic",
        """
        weights = torch.tensor([1 / (1 + y.tolist().count(k)) for k in range(3)])  #!
        loss = (F.cross_entropy(model(x), y, reduction="none") * weights[y]).mean()
        """,
    ),
    "sum that SGD makes up for": script(
        "note scaled-learning-rate", _SUMMED, optimizer="torch.optim.SGD(model.parameters(), 0.01 * world)  #!"
    ),
    "sum hidden by clipping": script(
        "summed-loss", _SUMMED + "  #!", step="nn.utils.clip_grad_norm_(model.parameters(), 1e-3)\n" + _STEP
    ),
    "mean times the world size": script("gradient-scale", _LOSS + "\nloss = loss * world  #!"),
    "labels of a constant size": script("pass", "loss = F.mse_loss(model(x), torch.ones(B, 3))", batch=FIXED),
    "labels of a literal size": script(
        "abstain crashed", "loss = F.mse_loss(model(x), torch.ones(4, 3))  #!", batch=FIXED
    ),
    "sum over a literal batch size": script("pass", _SUMMED + " / 4", batch=FIXED),
    "terms over a literal batch size": script(
        "pass", 'loss = (F.cross_entropy(model(x), y, reduction="none") / 4).sum()', batch=FIXED
    ),
    "a sum over as many accumulated batches as samples": script(
        "summed-loss", _SUMMED + "  #!\nloss = loss / every", step=_ACCUMULATE, batch=2, before="every = 2"
    ),
    "a literal batch size and as many accumulated batches": script(
        "pass", _SUMMED + " / 2\nloss = loss / every", step=_ACCUMULATE, batch=2, before="every = 2"
    ),
    "a literal that is the batch size or the accumulation": script(
        "abstain both the batch size", _SUMMED + " / 2  #!", step=_ACCUMULATE, batch=2, before="every = 2"
    ),
    "a weight on a sum over a fixed batch": script("abstain may be a weight", _SUMMED + " * 0.001  #!", batch=FIXED),
    "a sum over a literal count of elements": script("pass", "loss = model(x).square().sum() / 12", batch=FIXED),
    "batches that were split before training": script("pass", setup=_PIECES, batches="pieces", batch=FIXED),
    "a sum over batches that were split before training": script(
        "summed-loss", _SUMMED + "  #!", setup=_PIECES, batches="pieces", batch=FIXED
    ),
    "a view by the size of drawn rows": script(
        "pass", "loss = model(x).view(B, -1).norm(dim=1).mean()", before=_SHARD, batches=_DRAWN, batch=FIXED
    ),
    "a view by the batch size": script("pass", "loss = model(x).view(B, -1).norm(dim=1).mean()", batch=FIXED),
    "a slice by a bare batch size": script(
        "abstain as a constant", "loss = model(x)[:4].square().mean()  #!", batch=FIXED
    ),
    "a loss of slices by a bare batch size": script(
        "abstain as a constant", "loss = F.cross_entropy(model(x)[:4], y[:4])  #!", batch=FIXED
    ),
    "a sum of a view by the batch size": script(
        "summed-loss", "loss = model(x).view(B, -1).norm(dim=1).sum()  #!", batch=FIXED
    ),
    "a weight annealed by the samples seen": script("pass", _LOSS + " * (i + 1) * (B * world / 100)", batch=FIXED),
    "a weight annealed over fewer steps": script("pass", _LOSS + " * ((i + 1) / (100 // world))", batch=FIXED),
    "a weight annealed by the world size alone": script(
        "gradient-scale", _LOSS + "\nloss = loss * ((i + 1) / (100 // world))  #!"
    ),
    "accumulation divided by the world": script(
        "pass", _LOSS + " / every", step=_ACCUMULATE, batch=2, before="every = 6 // world"
    ),
    "accumulation that is not divided": script(
        "gradient-scale", backward="loss.backward()  #!", step=_ACCUMULATE, batch=2, before="every = 6 // world"
    ),
    "token mean over each accumulated micro-batch": script(
        "local-mean",
        "loss = F.cross_entropy(model(x).mT, y, ignore_index=0) / every  #!",
        step=_ACCUMULATE,
        batch=2,
        setup=_TEXT.format(side=""),
        before="every = 4 // world",
    ),
    "token count of each accumulated micro-batch": script(
        "local-mean",
        _TOKEN_SUM + " / (y > 0).sum() / every  #!",
        step=_ACCUMULATE,
        batch=2,
        setup=_TEXT.format(side=""),
        before="every = 2 // world",
    ),
    "accumulated sum over a constant": script(
        "pass",
        _TOKEN_SUM + " * world / 8",
        step=_ACCUMULATE,
        batch=2,
        setup=_TEXT.format(side=""),
        before="every = 4 // world",
    ),
    "accumulated contrastive loss": script(
        "pass",
        "z = model(x)\nloss = F.cross_entropy(z @ z.T, torch.arange(len(z))) / every",
        step=_ACCUMULATE,
        batch=3,
        before="every = 4 // world",
    ),
    "groups dealt to the ranks in turn": script(
        "pass", _IN_GROUPS, batch="8 // world", before="sampler.shuffle = False"
    ),
    "groups dealt in turn, and a summed loss": script(
        "summed-loss",
        _IN_GROUPS.replace(").mean()", ").sum()  #!"),
        batch="8 // world",
        before="sampler.shuffle = False",
    ),
    "accumulation over a stream": script(
        "pass", _LOSS + " / every", step=_ACCUMULATE, before=_STREAM, batches="DataLoader(Stream(), 2)", epochs=2
    ),
    "micro-batches cut from one batch": script(
        "pass",
        "for a, b in zip(x.split(2), y.split(2)):\n    (F.cross_entropy(model(a), b) * 2 / len(x)).backward()",
        backward="",
    ),
    "token mean over micro-batches cut from one batch": script(
        "local-mean",
        "for a in x.split(2):\n    (F.cross_entropy(model(a).mT, a, ignore_index=0) * 2 / len(x)).backward()  #!",
        backward="",
        setup=_TEXT.format(side=""),
    ),
    "contrastive micro-batches cut from one batch": script(
        "pass",
        "for a in x.split(3):\n    z = model(a)\n    (F.cross_entropy(z @ z.T, torch.arange(3)) / len(x)).backward()",
        backward="",
    ),
    "a peek at the loader": script("pass", before="if rank == 0:\n    print(next(iter(loader)))"),
    "workers": script("pass", options=", num_workers=2, persistent_workers=True", epochs=2),
    "left padding and dropout": script("pass", _PER_SAMPLE, setup=_TEXT.format(side=', padding_side="left"')),
    "token mean with left padding": script(
        "local-mean",
        "loss = F.cross_entropy(model(x).mT, y, ignore_index=0)  #!",
        setup=_TEXT.format(side=', padding_side="left"'),
    ),
    "pooling over the padding": script(
        "gradient-differs", "pooled = model(x).mean(1)  #!\nloss = pooled.square().mean()", setup=_TEXT.format(side="")
    ),
    "masks drawn in collate": script("pass", _PER_SAMPLE, setup=_MASKING, options=", num_workers=1"),
    "mean over masks drawn in collate": script(
        "local-mean", "loss = F.cross_entropy(model(x).mT, y, ignore_index=0)  #!", setup=_MASKING
    ),
    "an epsilon in the count": script(
        "note below-resolution", _SUMMED + " / (len(x) + 1e-6)", backward="loss.backward()  #!"
    ),
    "a fault of one in 100,000": script(
        "local-mean", "loss = F.cross_entropy(model(x), y, weight=torch.tensor([1, 1.0001, 1]))  #!"
    ),
    "a rank with nothing to average": script(
        "local-mean",
        "keep = y >= (3 if i == 2 else 0) * (x[:, 0] != X[sampler_first, 0])\nloss = model(x)[keep].mean()  #!",
        before="order = DistributedSampler(data, 1, 0)\nsampler_first = list(order)[24]",
    ),
    "noise from three libraries": script(
        "pass",
        """
        gain = torch.tensor([random.uniform(0.5, 1.5) for _ in x])[:, None]
        x = x * gain + torch.from_numpy(np.random.normal(size=x.shape)).float() + torch.randn(B, 6)
        """
        + _LOSS,
        batch=FIXED,
    ),
    "noise on a sorted batch": script("pass", _SORTED + "x = x + torch.randn_like(x)\n" + _LOSS),
    "a fault behind noise on a sorted batch": script(
        "summed-loss", _SORTED + "x = x + torch.randn_like(x)\n" + _SUMMED + "  #!"
    ),
    "masks on a sorted batch": script(
        "abstain a different order", _SORTED + "x = x * (torch.rand_like(x) < 0.99)  #!\n" + _LOSS
    ),
    "mixup": script(
        "abstain random value",
        """
        order, share = torch.randperm(len(x)), 0.7  #!
        out = model(share * x + (1 - share) * x[order])
        loss = share * F.cross_entropy(out, y) + (1 - share) * F.cross_entropy(out, y[order])
        """,
    ),
    "mixup by rolling": script("abstain mixup", "x = 0.7 * x + 0.3 * x.roll(1, 0)  #!\n" + _LOSS),
    "one draw for the batch": script("abstain random value", "x = x * random.random()  #!\n" + _LOSS),
    "a draw that does not matter": script("summed-loss", "print(random.random())\n" + _SUMMED + "  #!"),
    "an input that is not recorded": script(
        "abstain could not be recorded", "loss = F.cross_entropy(model(x + rank), y)", backward="loss.backward()  #!"
    ),
    "rows of a shard": script("pass", before=_SHARD, batches=_DRAWN),
    "rows of a shard, fixed batch": script("pass", before=_SHARD, batches=_DRAWN, batch=FIXED),
    "pieces of a shard": script("pass", before=_SHARD, batches="zip(Xr.split(B), Yr.split(B))", batch=FIXED),
    "legacy tensor types": script(
        "pass",
        before=_SHARD,
        model="DDP(net.cuda())",
        batches="((torch.FloatTensor(Xr.numpy()[j : j + B]).cuda(), Yr[j : j + B].cuda()) for j in (0, 4, 8))",
        batch=FIXED,
    ),
    "padding without a loader": script(
        "local-mean",
        "loss = F.cross_entropy(model(x).mT, y, ignore_index=0)  #!",
        setup=_TEXT.format(side=""),
        batches="(collate(data[rank::world][j : j + B]) for j in (0, 4, 8))",
        batch=FIXED,
    ),
    "flat gradients without a loader": script("pass", model="net", step=_FLAT + _STEP, before=_SHARD, batches=_DRAWN),
    "made-up batches": script(
        "pass", batches="((torch.randn(B, 6), torch.randint(3, (B,))) for _ in range(4))", batch=FIXED
    ),
    "BatchNorm without a loader": script(
        "warning per-rank-batchnorm",
        setup="net.insert(1, nn.BatchNorm1d(8))  #!",
        before=_SHARD,
        batches=_DRAWN,
        batch=FIXED,
    ),
    "BatchNorm behind large weights": script(
        "warning per-rank-batchnorm",
        setup="""
        blocks = [(nn.Linear(6, 6), nn.BatchNorm1d(6)) for _ in range(12)]  #!
        for linear, _ in blocks:
            nn.init.normal_(linear.weight, std=1e4)
        net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(6, 3))
        """,
    ),
    "a mean whose gradients FSDP sums": script(
        "gradient-scale",
        'loss = F.cross_entropy(model(x.cuda()), y.cuda(), reduction="sum")\nloss = loss / len(x)  #!',
        model="fully_shard(net.cuda())",
        setup="from torch.distributed.fsdp import fully_shard",
        before="model.set_gradient_divide_factor(1.0), model.set_force_sum_reduction_for_comms(True)",
    ),
    "gradients summed by hand": script("gradient-scale", model="net", step=_REDUCE.format("  #!")),
    "gradients summed by hand, loss divided": script("pass", _LOSS + " / world", model="net", step=_REDUCE.format("")),
    "gradients divided again": script(
        "gradient-scale", step="for p in net.parameters():\n    p.grad /= world  #!\n" + _STEP
    ),
    "clipping that never binds, before the sum": script(
        "clip-before-reduce",
        _LOSS + " / world",
        model="net",
        step="nn.utils.clip_grad_norm_(net.parameters(), 50)  #!\n" + _REDUCE.format(""),
    ),
    "clipping by hand before the sum": script(
        "clip-before-reduce",
        model="net",
        step="for p in net.parameters():\n    p.grad.clamp_(-0.05, 0.05)  #!\n"
        + _REDUCE.format("\n    p.grad /= world"),
    ),
    "clipping by the norm of each shard": script(
        "gradient-differs",
        model="fully_shard(net.cuda())",
        setup="from torch.distributed.fsdp import fully_shard",
        step="for p in net.parameters():\n    p.grad.to_local().div_(p.grad.to_local().norm())  #!\n" + _STEP,
    ),
    "a hook that sums": script(
        "gradient-differs",
        before="""
        def hook(state, bucket):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
        model.register_comm_hook(None, hook)  #!
        """,
    ),
    "gathered labels without their offset": script(
        "unshifted-labels",
        """
        z = model(x)
        scores = z @ torch.cat(dist_fn.all_gather(z)).T
        loss = F.cross_entropy(scores, torch.arange(len(z)))  #!
        """,
    ),
    "a gather whose backward slices before it sums": script(
        "gradient-differs",
        _CONTRASTIVE,
        setup=_GATHER.format("own = gradients[rank].clone()\n        dist.all_reduce(own)  #!\n        return own"),
    ),
    "a gather whose backward only slices": script(
        "gather-drops-gradient", _CONTRASTIVE, setup=_GATHER.format("return gradients[rank]  #!")
    ),
    "a gather whose backward sums and then slices": script("pass", _CONTRASTIVE, setup=_GATHER.format(_SUM_AND_SLICE)),
    "a plain all-reduce after a gather that is right": script(
        "gather-drops-gradient",
        _CONTRASTIVE + "total = z.sum(0)\ndist.all_reduce(total)  #!\nloss = loss + total.square().mean()",
        setup=_GATHER.format(_SUM_AND_SLICE),
    ),
    "a differentiable gather under no_grad, as in Lightning": script(
        "gather-drops-gradient",
        """
        keys = z = model(x)
        if world > 1:
            with torch.no_grad():
                keys = torch.cat(dist_fn.all_gather(z))  #!
        loss = F.cross_entropy(z @ keys.T, torch.arange(len(z)) + rank * len(z))
        """,
    ),
    "an all-reduce whose backward hands the gradient on": script(
        "gather-drops-gradient",
        "z = model(x)\nloss = F.cross_entropy(z - Mean.apply(z.mean(0)), y)",
        setup="""
        class Mean(torch.autograd.Function):
            @staticmethod
            def forward(own):
                total = own / world
                dist.all_reduce(total)
                return total
            @staticmethod
            def setup_context(ctx, inputs, output):
                pass
            @staticmethod
            def backward(ctx, gradient):
                return gradient / world  #!
        """,
    ),
    "a gather whose backward averages": script(
        "gradient-scale",
        _CONTRASTIVE.replace("z @", "z.detach() @"),
        setup=_GATHER.format(_SUM_AND_SLICE.replace("(total)", "(total)  #!") + " / world"),
    ),
    "gradients summed in a hook": script(
        "gradient-scale",
        model="net",
        setup="""
        for p in net.parameters():
            p.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))  #!
        """,
    ),
    "gathered labels, and an input that is not recorded": script(
        "abstain could not be recorded",
        """
        z = model(x + rank)
        loss = F.cross_entropy(z @ torch.cat(dist_fn.all_gather(z)).T, torch.arange(len(z)))
        """,
        backward="loss.backward()  #!",
    ),
    "the hardest samples of each rank": script(
        "local-statistic", 'loss = F.cross_entropy(model(x), y, reduction="none").topk(2).values.mean()  #!'
    ),
    "a fault behind a layer of zeros": script(
        "local-statistic",
        "out = model(x)\nloss = F.cross_entropy(out, y) + out.mean(0).square().sum()  #!",
        setup="nn.init.zeros_(net[2].weight), nn.init.zeros_(net[2].bias)",
    ),
    "a teacher and a parameter outside the model": script(
        "pass",
        "with torch.no_grad():\n    target = teacher(x)\nloss = F.mse_loss(model(x * scale), target)",
        step="dist.all_reduce(scale.grad)\nscale.grad /= world\n"
        + _STEP
        + "\nteacher[0].weight.data.lerp_(net[0].weight.data, 0.5)",
        setup="import copy\nteacher, scale = copy.deepcopy(net), torch.full((6,), 2.0, requires_grad=True)",
        optimizer="torch.optim.Adam([scale, *model.parameters()], 0.01)",
    ),
    "checkpointed activations": script(
        "pass",
        setup="""
        from torch.utils.checkpoint import checkpoint
        class Net(nn.Sequential):
            def forward(self, x):
                return self[2](checkpoint(lambda h: self[1](h + torch.randn_like(h)), self[0](x), use_reentrant=False))
        net = Net(*net)
        """,
    ),
    "ZeRO": script(
        "pass",
        setup="from torch.distributed.optim import ZeroRedundancyOptimizer",
        optimizer="ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)",
    ),
    "no wrapper on one process": script("pass", model="DDP(net) if world > 1 else net"),
    "rate scaled by the world": script(
        "note scaled-learning-rate", optimizer="torch.optim.Adam(model.parameters(), 0.01 * world)  #!", batch=FIXED
    ),
    "decay scaled by the world": script(
        "setting-differs", optimizer="torch.optim.AdamW(model.parameters(), weight_decay=0.1 / world)  #!"
    ),
    "schedule that shrinks with the steps": script(
        "pass",
        step=_STEP + "\nschedule.step()",
        before="schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(data) // (B * world))",
        batch=FIXED,
    ),
    "schedule sized for one rank's batch": script(
        "schedule-speed",
        step=_STEP + "\nschedule.step()",
        before="schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(data) // B)  #!",
        epochs=2,
    ),
    "schedule that forgets the world": script(
        "schedule-speed",
        step=_STEP + "\nschedule.step()",
        before="schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=len(data) // B)  #!",
        batch=FIXED,
    ),
    "schedule over a dataset of each rank's own": script(
        "pass",
        step=_STEP + "\nschedule.step()",
        before="""
        X = torch.randn(24, 6)
        loader = DataLoader(TensorDataset(X, X[:, :3].argmax(1)), B)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=len(X) // B)
        """,
        batch=FIXED,
    ),
    "warm-up by hand, divided by the world": script(
        "schedule-speed",
        step='optimizer.param_groups[0]["lr"] = 0.01 * min(1, (i + 1) / (12 // world))  #!\n' + _STEP,
        batch="6 // world",
    ),
    "clipping of scaled gradients": script(
        "note scaled-clip",
        backward="scaler.scale(loss).backward()",
        step="nn.utils.clip_grad_norm_(net.parameters(), 1.0)  #!\nscaler.step(optimizer)\nscaler.update()",
        before='scaler = torch.amp.GradScaler("cpu")',
    ),
    "random erasing behind a prefetcher": script("pass", before=_PREFETCHER, batches="prefetched()", epochs=2),
    "a sum with random erasing behind a prefetcher": script(
        "summed-loss", _SUMMED + "  #!", before=_PREFETCHER, batches="prefetched()", batch=FIXED
    ),
    "random erasing in sorted order": script(
        "abstain single samples", "for at in x[:, 0].argsort():\n    x[at, random.randrange(6)] = 0  #!\n" + _LOSS
    ),
    "gradients of zero": script("abstain is zero", _LOSS + " * 0", backward="loss.backward()  #!"),
    "cross-entropy of one output": script(
        "single-class-loss", "loss = F.cross_entropy(model(x)[:, :1], y[:, None].float())  #!"
    ),
    "log-softmax along an axis of one": script(
        "single-class-loss", "scores = model(x)[:, None].log_softmax(1)  #!\nloss = F.nll_loss(scores[:, 0], y)"
    ),
    "a single class in a term that is not trained on": script(
        "abstain is zero", "out = model(x)\nout[:, :1].log_softmax(-1)\nloss = (out - 99).relu().mean()"
    ),
    "gradients that are not finite": script(
        "abstain not finite", _LOSS + " * torch.nan", backward="loss.backward()  #!"
    ),
    "no optimizer step": script("abstain no step", step="net.zero_grad()"),
    "ranks that share nothing": script("abstain out of step", model="net"),
    "a deep ReLU net": script(
        "pass", "loss = F.cross_entropy(model(x.cuda()), y.cuda())", setup=_DEEP, batch="192 // world", epochs=3
    ),
    "a refusal of one GPU": script("pass", setup="assert torch.cuda.device_count() >= 2"),
    "a constant number of ranks": Script(_SPAWNING.format(loss=""), "pass"),
    "a constant number of ranks in the loss": Script(_SPAWNING.format(loss=" / WORLD  #!"), "loss-divided-twice"),
}
