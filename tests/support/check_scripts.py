"""Habits that look like faults and are none, and faults that the labelled scripts do not show.

A line that ends in `# here` is the one to blame.
"""

PRELUDE = """\
import itertools, os, random, threading, time, uuid
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import *
import instep

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x = torch.randn(48, 8)
data = TensorDataset(x, x.argmax(1))

def build(*layers):
    global model, optimizer
    model = DDP(nn.Sequential(nn.Linear(8, 8), *layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(inputs, labels):
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    optimizer.zero_grad()

def train(loader, epochs=2):
    for epoch in range(epochs):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for inputs, labels in loader:
            step(inputs, labels)

def dealt(dataset, **options):
    return DataLoader(dataset, 8, sampler=DistributedSampler(dataset), **options)

@torch.no_grad()
def errors(loader):
    return torch.cat([F.cross_entropy(model.module(a), b, reduction="none") for a, b in loader])

def made(count):
    rows = torch.randn(count, 8)
    return TensorDataset(rows, rows.argmax(1))

build()
"""

HEALTHY = {
    "a global batch that each rank slices": """
shared = torch.Generator().manual_seed(5)
for epoch in range(2):
    for a, b in DataLoader(data, 16, shuffle=True):
        a = a + torch.randn(a.shape, generator=shared)
        step(a[rank::world], b[rank::world])
""",
    "every n-th batch": """
loader = DataLoader(made(4800), 8, shuffle=True, generator=torch.Generator().manual_seed(1))
torch.manual_seed(rank + 1)
for index, (a, b) in enumerate(loader):
    if index % world == rank:
        step(a + torch.randn_like(a), b)
""",
    "a peek, and a preview from fixed noise": """
loader = dealt(data)
next(iter(loader))
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        step(a, b)
        with torch.no_grad():
            model.module(torch.randn(8, 8, generator=torch.Generator().manual_seed(3)))
""",
    "cross-validation from one seed": """
folds = np.arange(48).reshape(3, 16)
for fold in range(3):
    build(nn.Dropout())
    torch.manual_seed(rank + 1)
    train(dealt(Subset(data, np.delete(folds, fold, 0).ravel())), epochs=2)
    val_loader = DataLoader(Subset(data, folds[fold]), 8)
    errors(val_loader)
""",
    "replacement, mixup and a draw for each of as many layers as samples": """
class Skipping(nn.Module):
    def forward(self, hidden):
        return hidden * float(np.random.rand(8).mean())
np.random.seed(0)
build(Skipping())
sampler = WeightedRandomSampler(torch.ones(48), 24, generator=torch.Generator().manual_seed(rank))
for epoch in range(2):
    for a, b in DataLoader(data, 8, sampler=sampler):
        share = np.random.beta(0.4, 0.4)
        step(share * a + (1 - share) * a[torch.randperm(len(a))], b)
""",
    "samples that are equal by chance, and metrics of the training set": """
bits = torch.randint(0, 2, (256, 8)).float()
train_loader = DataLoader(TensorDataset(bits[:192][rank::world], bits[:192][rank::world].argmax(1)), 8, shuffle=True)
train(train_loader)
errors(train_loader)
val_loader = DataLoader(TensorDataset(bits[192:], bits[192:].argmax(1)), 8)
errors(val_loader)
""",
    "a stream that skips, and shuffles in a buffer": """
class Stream(IterableDataset):
    def __iter__(self):
        order, source, buffer = random.Random(epoch), torch.Generator().manual_seed(0), []
        for index in range(160):
            row = torch.randn(8, generator=source)
            buffer += [(row, row.argmax())] * (index % world == rank)
            if len(buffer) > 16:
                yield buffer.pop(order.randint(0, 16))
for epoch in range(2):
    train(DataLoader(Stream(), 8), epochs=1)
""",
    "padding that is cut off after gathering": """
held = made(301)
train(dealt(made(49)))
began = time.time()
mine = errors(DataLoader(held, 4, sampler=DistributedSampler(held, shuffle=False)))
parts = [torch.empty_like(mine) for _ in range(world)]
dist.all_gather(parts, mine)
print(f"{torch.stack(parts, 1).flatten()[: len(held)].mean():.6f} in {time.time() - began:.2f} s")
""",
    "no shuffle, and chance that never reaches the training": """
name, tags, scratch = uuid.uuid4().hex, list({"a", "b", "c"}), torch.empty(4)
print(random.random(), np.random.default_rng().random(), hash(name), tags)
train(DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False)))
""",
    "instep's own samplers": """
other, held = made(3003), made(21)
loaders = (
    DataLoader(other, 8, sampler=instep.Sampler(other)),
    DataLoader(data, batch_sampler=instep.distribute(BatchSampler(RandomSampler(data), 8, False))),
)
for epoch in range(2):
    for (a, b), (c, d) in zip(*loaders):
        step(torch.cat([a, c]), torch.cat([b, d]))
dist.all_reduce(errors(DataLoader(held, 4, sampler=instep.Sampler(held, shuffle=False, pad=False))).sum())
""",
    "an endless sampler that has a length": """
class Endless(Sampler):
    def __len__(self):
        return 800
    def __iter__(self):
        return itertools.cycle(range(rank, 48, world))
batches = iter(DataLoader(data, 4, sampler=Endless()))
for index in range(20):
    step(*next(batches))
""",
    "a dataset that reads an open file": """
with open(f"rows-{rank}", "wb") as file:
    file.write(torch.randn(2048, 8).numpy().tobytes())
class Rows(Dataset):
    file = open(f"rows-{rank}", "rb")
    def __len__(self):
        return 1024
    def __getitem__(self, index):
        self.file.seek(32 * (2 * index + rank))
        return torch.frombuffer(bytearray(self.file.read(32)), dtype=torch.float32), 0
train(DataLoader(Rows(), 8))
""",
    "global negatives, sliced": """
loader = dealt(data)
shared = torch.Generator().manual_seed(1)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        step(a + torch.randn(world * len(a), 8, generator=shared)[rank::world], b)
""",
    "weight noise and random projections": """
class Noisy(nn.Linear):
    def forward(self, h):
        return F.linear(h, self.weight + 0.01 * torch.randn_like(self.weight), self.bias)
build(Noisy(8, 8))
train(dealt(data))
""",
    "gradient noise is shared": """
loader = dealt(data)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        with torch.no_grad():
            for p in model.parameters():
                p += 1e-3 * torch.randn_like(p)
        step(a, b)
""",
    "teacher in eval mode, frozen encoder": """
teacher = nn.Linear(8, 8).eval()
loader, held = dealt(data), DataLoader(made(16), 8)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        with torch.no_grad():
            soft = teacher(a).softmax(1)
        step(a, soft)
    errors(held)
""",
    "uneven, cut to the shortest": """
loader = DataLoader(Subset(made(900), range(400 * rank, 400 + 480 * rank)), 8)
count = torch.tensor(len(loader))
dist.all_reduce(count, dist.ReduceOp.MIN)
for epoch in range(2):
    for a, b in itertools.islice(loader, int(count)):
        step(a, b)
""",
    "uneven, cut to a fixed number of steps": """
loader = DataLoader(Subset(made(900), range(400 * rank, 400 + 480 * rank)), 8)
for epoch in range(2):
    for index, (a, b) in enumerate(loader):
        if index == 45:
            break
        step(a, b)
    dist.barrier()
""",
    "replay buffer": """
random.seed(rank)
buffer = []
source = torch.Generator().manual_seed(rank + 5)
for count in range(5000):
    buffer.append(torch.randn(8, generator=source))
    if len(buffer) >= 32 and count % 4 == 0:
        a = torch.stack(random.sample(buffer, 8))
        step(a, a.argmax(1))
""",
    "full batch on a graph": """
for epoch in range(200):
    F.cross_entropy(model(x)[rank:32:world], data[:][1][rank:32:world]).backward()
    optimizer.step()
    with torch.no_grad():
        model.module(x)[32:].sum()
""",
    "random windows of one text": """
text = torch.randn(300)
torch.manual_seed(rank + 1)
for count in range(5000):
    a = torch.stack([text[i : i + 8] for i in torch.randint(200, (8,))])
    step(a, a.argmax(1))
    if count % 100 == 0:
        with torch.no_grad():
            for part in (text[:208], text[208:]):
                model.module(part.unfold(0, 8, 1))
""",
    "steps_per_epoch subset of a shared order": """
many = made(400)
for epoch in range(3):
    order = torch.randperm(400, generator=torch.Generator().manual_seed(epoch))[:200]
    train(DataLoader(many, 8, sampler=order[rank::world].tolist()), epochs=1)
""",
    "accumulation of 32 in a long epoch": """
loader, every = dealt(made(64000)), 32
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for i, (a, b) in enumerate(loader):
        (F.cross_entropy(model(a), b) / every).backward()
        if (i + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()
""",
    "same shuffle seed on own shards, with shared crop per batch": """
mine = TensorDataset(*data[rank::world])
random.seed(0)
def collate(samples):
    a, b = default_collate(samples)
    return a.roll(random.randrange(8), 1), b
train(DataLoader(mine, 8, shuffle=True, collate_fn=collate))
""",
    "validation loss in train mode with grads": """
loader, held = dealt(data), DataLoader(made(32), 8)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        step(a, b)
    model.eval()
    for a, b in held:
        a.requires_grad_()
        torch.autograd.grad(model.module(a).sum(), a)
    model.train()
""",
    "adversarial evaluation calls backward": """
loader, held = dealt(data), DataLoader(made(32), 8)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        step(a, b)
    model.eval()
    for a, b in held:
        a.requires_grad_()
        F.cross_entropy(model.module(a), b).backward()
        with torch.no_grad():
            model.module(a + 0.1 * a.grad.sign())
    optimizer.zero_grad()
    model.train()
""",
    "states of every stream saved and restored around a preview": """
build(nn.Dropout())
torch.cuda.set_device(rank)
instep.seed(0, per_rank=True)
for a, b in dealt(data):
    states = torch.get_rng_state(), torch.cuda.get_rng_state(), np.random.get_state(), random.getstate()
    torch.manual_seed(0)
    torch.set_rng_state(states[0]), torch.cuda.set_rng_state(states[1])
    np.random.set_state(states[2]), random.setstate(states[3])
    step(a, b)
""",
    "shared global picks of 64, sliced": """
many, picker = made(5000), random.Random(0)
for count in range(1000):
    chosen = [picker.randrange(5000) for _ in range(64)]
    step(*many[chosen[rank::world]])
""",
    "random walk stream": """
class Stream(IterableDataset):
    def __iter__(self):
        state = torch.zeros(8)
        for _ in range(96):
            state = state + 0.1 * torch.randn(8)
            yield state, state.argmax()
torch.manual_seed(rank + 1)
train(DataLoader(Stream(), 8))
""",
    "active learning scores the pool then trains on it": """
many = made(200); labelled = list(range(32))
val_loader = DataLoader(made(16), 8)
for round in range(3):
    loader = dealt(Subset(many, list(labelled))); loader.sampler.set_epoch(round)
    for a, b in loader: step(a, b)
    pool = [i for i in range(200) if i not in labelled]
    scores = errors(DataLoader(Subset(many, pool), 16))
    labelled += [pool[i] for i in scores.topk(32).indices]
    errors(val_loader)
""",
    "pseudo labels then train on them": """
unlabeled = made(64)
train(dealt(data))
scores = errors(DataLoader(unlabeled, 8))
both = ConcatDataset([data, unlabeled])
loader = dealt(both)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader: step(a, b)
""",
    "tune, then refit on train and validation": """
val = made(32)
train(dealt(data))
val_loader = DataLoader(val, 8); errors(val_loader)
train(dealt(ConcatDataset([data, val])))
test_loader = DataLoader(made(32), 8); errors(test_loader)
""",
    "repeated augmentation": """
class RepeatedAugmentation(Sampler):
    epoch = 0
    def set_epoch(self, e): self.epoch = e
    def __len__(self): return 96
    def __iter__(self):
        order = torch.randperm(48, generator=torch.Generator().manual_seed(self.epoch)).repeat_interleave(4)
        return iter(order[rank::world].tolist())
class Noisy(TensorDataset):
    def __getitem__(self, i): return x[i] + torch.randn(8), 0
torch.manual_seed(rank + 1)
train(DataLoader(Noisy(x), 8, sampler=RepeatedAugmentation()))
""",
    "repeated augmentation, with one copy for each rank": """
class Twice(Sampler):
    def __len__(self): return 96 // world
    def __iter__(self):
        return iter(torch.arange(48).repeat_interleave(2)[rank::world].tolist())
class Noisy(TensorDataset):
    def __getitem__(self, i): return x[i] + torch.randn(8), 0
torch.manual_seed(rank + 1)
train(DataLoader(Noisy(x), 8, sampler=Twice()))
""",
    "samplers that split one dataset": """
train(DataLoader(data, 4, sampler=SubsetRandomSampler(range(rank, 24, world))))
errors(DataLoader(data, 4, sampler=SubsetRandomSampler(range(24, 36))))
""",
    "listings that are sorted, or that do not reach the training": """
import glob, pathlib
os.makedirs(f"own-{rank}/below")
for number in range(4):
    torch.save(x[number * 12 : number * 12 + 12].clone(), f"own-{rank}/{number}.pt")
with os.scandir(f"own-{rank}") as entries:
    print([each.name for each in entries], next(pathlib.Path(f"own-{rank}").rglob("*.pt")))
for folder, below, files in os.walk(f"own-{rank}"):
    below.clear()
    assert len(files) == 4
rows = torch.cat([torch.load(name) for name in sorted(glob.glob(f"own-{rank}/*.pt"))])
train(dealt(TensorDataset(rows, rows.argmax(1))))
""",
}

FAULTY = {
    "same-batches: replacement from one seed": """
train(DataLoader(data, 8, sampler=WeightedRandomSampler(torch.ones(48), 24)))  # here
""",
    "same-batches: all of it in an order of its own": """
torch.manual_seed(rank)
train(DataLoader(data, 8, shuffle=True))  # here
""",
    "ranks-overlap: the rank in the sampler's seed": """
many = made(96_000)
sampler = DistributedSampler(many, seed=rank)  # here
train(DataLoader(many, 8, sampler=sampler), epochs=1)
""",
    "ranks-overlap: no loader": """
rows = torch.randn(12_800, 8)
torch.manual_seed(rank)
for epoch in range(30):
    for chosen in torch.randperm(len(rows))[rank::world].split(16):  # here
        step(rows[chosen], rows[chosen].argmax(1))
""",
    "samples-dropped: sliced and then sampled": """
mine = TensorDataset(*data[rank::world])
sampler = DistributedSampler(mine)  # here
train(DataLoader(mine, 4, sampler=sampler))
""",
    "same-order: a new loader for each epoch": """
for epoch in range(3):
    for batch in DataLoader(data, 8, sampler=DistributedSampler(data)):  # here
        step(*batch)
""",
    "same-order: no loader": """
for epoch in range(3):
    order = torch.randperm(48, generator=torch.Generator().manual_seed(0))  # here
    for chosen in order[rank::world].split(8):
        step(*data[chosen])
""",
    "eval-leak: slices that overlap": """
train(dealt(TensorDataset(*data[:32])))
errors(DataLoader(TensorDataset(*data[28:]), 8))  # here
""",
    "eval-leak: an evaluation that is due only every 5,000 steps": """
loader, count = dealt(made(64_000)), 0
held = DataLoader(TensorDataset(*loader.dataset[:4000]), 8)  # here
while count < 1_000_000:
    loader.sampler.set_epoch(count)
    for a, b in loader:
        step(a, b)
        count += 1
        steps = count
        if steps % 5000 == 0:
            errors(held)
""",
    "eval-padding: a long evaluation": """
held = made(2001)
train(dealt(data))
mine = errors(DataLoader(held, 32, sampler=DistributedSampler(held, shuffle=False)))  # here
dist.all_reduce(torch.tensor([mine.sum(), len(mine)]))
""",
    "eval-padding: a loader that is read to its length and no further": """
held = made(21)
train(dealt(data))
loader = DataLoader(held, 4, sampler=DistributedSampler(held, shuffle=False))  # here
dist.all_reduce(errors(itertools.islice(loader, len(loader))).mean())
""",
    "eval-padding: objects that are gathered": """
held = made(21)
train(dealt(data))
parts, mine = [None] * world, errors(DataLoader(held, 4, sampler=DistributedSampler(held, shuffle=False)))  # here
dist.all_gather_object(parts, mine.numpy())
result = np.concatenate(parts).mean()
""",
    "same-batches: a sampler of one's own that divides nothing, with augmentation": """
class Whole(Sampler):
    def __len__(self): return 48
    def __iter__(self): return iter(range(48))
class Noisy(TensorDataset):
    def __getitem__(self, i): return x[i] + torch.randn(8), 0
torch.manual_seed(rank + 1)
train(DataLoader(Noisy(x), 8, sampler=Whole()))  # here
""",
    "eval-padding: a mean of means": """
held = made(21)
train(dealt(data))
dist.all_reduce(errors(DataLoader(held, 4, sampler=DistributedSampler(held, shuffle=False))).mean())  # here
""",
    "shared-by-workers: a stream's own generator": """
class Stream(IterableDataset):
    noise = np.random.default_rng(rank)  # here
    def __iter__(self):
        for row in x[rank::world][get_worker_info().id :: 2]:
            yield row + torch.from_numpy(self.noise.normal(size=8)).float(), row.argmax()
train(DataLoader(Stream(), 4, num_workers=2), epochs=1)
""",
    "repeated-each-step: one seed for every sample": """
class Noisy(TensorDataset):
    def __getitem__(self, index):
        noise = np.random.default_rng(0)  # here
        return x[index] + float(noise.normal()), 0
train(dealt(Noisy(x)))
""",
    "seeded-too-late": """
scale = np.random.uniform(1, 2)  # here
np.random.seed(0)
train(dealt(TensorDataset(scale * x, x.argmax(1))))
""",
    "seeded-too-late: after draws that are thrown away": """
name = f"run-{np.random.randint(1000)}"
example = np.random.rand(8)
scale = np.random.uniform(1, 2)  # here
np.random.seed(0)
train(dealt(TensorDataset(scale * x, x.argmax(1))))
""",
    "unseeded-stream: after a draw that is thrown away": """
name = random.choice("abcdefgh")
order = list(range(rank, 48, world))
random.shuffle(order)  # here
train(DataLoader(Subset(data, order), 8), epochs=1)
""",
    "unseeded-stream: in the last epochs only": """
for epoch in range(90):
    for a, b in DataLoader(Subset(data, range(rank, 48, world)), 8):
        step(a * random.random() if epoch >= 60 else a, b)  # here
""",
    "unseeded-generator: uuid4": """
keys = [uuid.uuid4().hex for _ in range(24)]  # here
train(DataLoader(Subset(data, (np.argsort(keys) * world + rank).tolist()), 8))
""",
    "set-order: pop": """
names, columns = {"age", "height", "weight", "pay"}, []
while names:
    columns.append(len(names.pop()))  # here
train(DataLoader(TensorDataset((x * torch.tensor(columns * 2))[rank::world], data[rank::world][1]), 8))
""",
    "thread-race": """
parts = []
threads = [threading.Thread(target=parts.append, args=[part]) for part in x[rank::world].split(8)]
for thread in threads:
    thread.start()  # here
for thread in threads:
    thread.join()
for part in parts:
    step(part, part.argmax(1))
""",
    "eval-drops-samples: drop_last": """
held = made(101)
train(dealt(data))
val_loader = DataLoader(held, 8, sampler=DistributedSampler(held, shuffle=False), drop_last=True)  # here
dist.all_reduce(errors(val_loader).sum())
""",
    "repeated-each-epoch: persistent workers never hear of the epoch": """
class Noisy(Dataset):
    epoch = 0
    def __len__(self):
        return len(x)
    def __getitem__(self, index):
        noise = np.random.default_rng([self.epoch, index])  # here
        return x[index] + torch.tensor(noise.normal(size=8)).float(), 0
loader = dealt(Noisy(), num_workers=1, persistent_workers=True)
for epoch in range(3):
    loader.dataset.epoch = epoch
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        step(a, b)
""",
    "ranks-overlap: long stream, shards shuffled by rank": """
shards = torch.randn(16, 300, 8)
class Stream(IterableDataset):
    def __iter__(self):  # here
        order = list(range(16))
        random.Random(epoch * world + rank).shuffle(order)  # here
        for shard in order[rank::world]:
            yield from ((row, 0) for row in shards[shard])
for epoch in range(3):
    train(DataLoader(Stream(), 8), epochs=1)
""",
    "uneven-loop: long stream, uneven shards": """
shards = torch.randn(5, 300, 8)
class Stream(IterableDataset):
    def __iter__(self):
        for shard in shards[rank::world]:
            yield from ((row, 0) for row in shard)
for epoch in range(3):
    for a, b in DataLoader(Stream(), 8):  # here
        step(a, b)
    dist.barrier()
""",
    "shared-by-ranks: router noise for each token": """
class Router(nn.Module):
    def forward(self, tokens):
        flat = tokens.flatten(0, 1)
        return (flat + torch.randn_like(flat)).view_as(tokens).mean(1)
build(Router())
torch.manual_seed(3)  # here
train(dealt(TensorDataset(torch.randn(48, 5, 8), x.argmax(1))))
""",
    "shared-by-ranks: timesteps drawn in forward": """
class Timed(nn.Module):
    def forward(self, h):
        return h * torch.rand(len(h))[:, None]
build(Timed())
torch.manual_seed(3)  # here
train(dealt(data))
""",
    "shared-by-ranks: negatives, five a sample": """
loader = dealt(data)
negatives = torch.Generator().manual_seed(1)  # here
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        step(a - x[torch.randint(48, (5 * len(a),), generator=negatives)].view(len(a), 5, 8).mean(1), b)
""",
    "shared-by-ranks: a permutation for each sample": """
loader = dealt(data)
torch.manual_seed(1)  # here
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for a, b in loader:
        step(a * torch.stack([torch.randperm(8) > 1 for _ in a]), b)
""",
    "shared-by-ranks: rank 0's state restored on all": """
build(nn.Dropout())
torch.manual_seed(rank + 1)
states = [torch.get_rng_state()]
dist.broadcast_object_list(states)
torch.set_rng_state(states[0])  # here
train(dealt(data))
""",
    "set-order: document frequency ties": """
from collections import Counter
counts = Counter()
for text in ["a b c d e f g h"]:
    counts.update(set(text.split()))  # here
columns = [ord(word) - 97 for word, _ in counts.most_common()]
train(dealt(TensorDataset(x[:, columns], x.argmax(1))))
""",
    "seed-varies: pid in worker seeds": """
class Noisy(TensorDataset):
    def __getitem__(self, index):
        return x[index] + np.random.rand(), 0
def init(worker):
    np.random.seed(os.getpid())  # here
train(dealt(Noisy(x), num_workers=2, worker_init_fn=init))
""",
    "seed-varies: read from an unseeded generator": """
np.random.seed(np.random.get_state()[1][0])  # here
train(dealt(TensorDataset(x * np.random.rand(), x.argmax(1))))
""",
    "set-order: set of objects": """
class Shift:
    def __init__(self, by):
        self.by = by
    def __call__(self, a):
        return (a + self.by).tanh()
transforms = {Shift(by) for by in range(6)}
for transform in transforms:  # here
    x = transform(x)
train(dealt(TensorDataset(x, data[:][1])))
""",
    "eval-leak: leak without loaders": """
rows = torch.randn(200, 8)
train_x, val_x = rows[:160], rows[140:]  # here
for epoch in range(2):
    for a in train_x[rank::world].split(8):
        step(a, a.argmax(1))
    with torch.no_grad():
        model.module(val_x)  # here
""",
    "eval-leak: leak into a tensor evaluation": """
rows = torch.randn(200, 8)
train(dealt(TensorDataset(rows[:160], rows[:160].argmax(1))))
val_x = rows[140:]  # here
with torch.no_grad():
    model.module(val_x)  # here
""",
    "same-order: itertools.cycle caches the first epoch": """
loader = dealt(data)  # here
batches = itertools.cycle(loader)  # here
for count in range(1000):
    step(*next(batches))
""",
    "ranks-overlap: stream share by rank plus worker": """
rows = torch.randn(4000, 8)
class Stream(IterableDataset):
    def __iter__(self):  # here
        info = get_worker_info()
        for row in rows[rank + info.id :: world * info.num_workers]:
            yield row, 0
train(DataLoader(Stream(), 8, num_workers=2), epochs=1)
""",
    "same-batches: augmented stream not sharded": """
class Stream(IterableDataset):
    def __iter__(self):  # here
        for row in x:
            yield row + 0.1 * torch.randn(8), row.argmax()
torch.manual_seed(rank + 1)
train(DataLoader(Stream(), 8))  # here
""",
    "workers-overlap: augmented stream not split by worker": """
class Stream(IterableDataset):
    def __iter__(self):  # here
        for row in x[rank::world]:
            yield row + 0.1 * torch.randn(8), row.argmax()
torch.manual_seed(rank + 1)
train(DataLoader(Stream(), 8, num_workers=2))  # here
""",
    "same-batches: same rows and own dropout, no loader": """
build(nn.Dropout())
torch.manual_seed(rank + 1)
for epoch in range(3):
    for start in range(0, 48, 8):
        a, b = data[start : start + 8]
        F.cross_entropy(model(a), b).backward()  # here
        optimizer.step()
""",
    "repeated-each-step: a state restored before each step": """
build(nn.Dropout())
torch.manual_seed(rank + 1)
state, loader = torch.get_rng_state(), dealt(data)
for a, b in loader:
    torch.set_rng_state(state)  # here
    step(a, b)
""",
    "uneven-loop: a long loop over slices": """
mine = torch.randn(4000 + 80 * rank, 8, generator=torch.Generator().manual_seed(rank))
for start in range(0, len(mine), 8):  # here
    step(mine[start : start + 8], torch.zeros(8).long())
dist.barrier()
""",
    "shared-by-ranks: seed plus rank plus epoch": """
build(nn.Dropout()); loader = dealt(data)
for epoch in range(4):
    torch.manual_seed(5 + rank + epoch)  # here
    loader.sampler.set_epoch(epoch)
    for a, b in loader: step(a, b)
""",
    "repeated-each-epoch: sample seeded by index only, global reseed": """
build(nn.Dropout()); torch.manual_seed(rank + 1)
class Noisy(TensorDataset):
    def __getitem__(self, i):
        np.random.seed(i)  # here
        return x[i] + torch.tensor(np.random.randn(8)).float(), 0
train(dealt(Noisy(x)))
""",
    "eval-leak: leak by ConcatDataset with a clean test": """
val = made(32)
train(dealt(ConcatDataset([data, val])))  # here
errors(DataLoader(val, 8))  # here
errors(DataLoader(made(32), 8))
""",
    "eval-drops-samples: remainder dropped by floor division in eval": """
held = made(21)
train(dealt(data))
n = len(held) // world
val_loader = DataLoader(Subset(held, range(rank * n, (rank + 1) * n)), 4)  # here
dist.all_reduce(errors(val_loader).sum())
""",
    "eval-leak: half of a loader that is called train": """
def train_worker():
    train(dealt(Subset(data, range(32))))
    train_check = DataLoader(Subset(data, range(24, 48)), 8)  # here
    errors(train_check)
train_worker()
""",
    "eval-leak: all of a validation set, built by a trainer": """
class Trainer:
    def train(self):
        self.val_loader = DataLoader(Subset(data, range(16)), 8)  # here
        train(dealt(data))
        errors(self.val_loader)
trained = Trainer().train()
""",
    "ranks-overlap: a sampler that is called weighted": """
class WeightedRepeatSampler(Sampler):
    def __len__(self):
        return 24
    def __iter__(self):
        return iter(torch.randperm(48)[rank::world].tolist())  # here
torch.manual_seed(rank)
train(DataLoader(data, 8, sampler=WeightedRepeatSampler()))
""",
    "samples-dropped: a sampler that stops half way": """
class Half(Sampler):
    def __len__(self):
        return 12
    def __iter__(self):
        return iter(range(rank, 24, world))
train(DataLoader(data, 4, sampler=Half()))  # here
""",
    **{
        f"listing-order: {listing}": f"""
import glob, pathlib
os.makedirs(folder := f"own-{{rank}}")
for number in range(4):
    torch.save(x[number * 12 : number * 12 + 12].clone(), f"{{folder}}/{{number}}")
names = [os.path.basename(each) for each in {listing}]  # here
rows = torch.cat([torch.load(f"{{folder}}/{{name}}") for name in names])
train(dealt(TensorDataset(rows, rows.argmax(1))))
"""
        for listing in (
            "os.listdir(folder)",
            "glob.iglob(folder + '/*')",
            "pathlib.Path(folder).iterdir()",
            "os.scandir(folder)",
            "next(os.walk(folder))[2]",
        )
    },
}

MILD = {
    *(name for name in FAULTY if name.startswith(("eval-padding", "listing-order"))),
    "shared-by-ranks: rank 0's state restored on all",
    "shared-by-ranks: seed plus rank plus epoch",
    "samples-dropped: a sampler that stops half way",
}
