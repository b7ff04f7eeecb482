import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Sampler

max_steps = 40
save_interval = 5
micro_batch = 8
out_dir = Path("out")


class ShardOrder(Sampler):
    def __init__(self, size, rank, world):
        self.size, self.rank, self.world = size, rank, world
        self.epoch = 0
        self.offset = 0
        self.consumed = 0

    def __iter__(self):
        g = torch.Generator().manual_seed(900 + self.epoch)
        mine = torch.randperm(self.size, generator=g)[self.rank::self.world].tolist()
        self.consumed = self.offset
        for index in mine[self.offset:]:
            self.consumed += 1
            yield index
        self.epoch += 1
        self.offset = 0

    def state_dict(self):
        return {"epoch": self.epoch, "consumed": self.consumed}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]
        self.offset = state["consumed"]


def forever(loader):
    while True:
        yield from loader


def pretrain(resume):
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(3)
    blocks = (torch.randint(30, (128, 1)) + torch.randint(1, 4, (128, 9)).cumsum(1)) % 30
    net = nn.Sequential(nn.Embedding(30, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 30))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    order = ShardOrder(len(blocks), rank, world)
    stateful = {"model": net, "optimizer": optimizer, "order": order}

    step = 0
    if resume:
        state = torch.load(resume)
        for name, thing in stateful.items():
            thing.load_state_dict(state[name])
        step = state["step"]

    batches = forever(DataLoader(blocks, batch_size=micro_batch, sampler=order))
    while step < max_steps:
        block = next(batches)
        loss = nn.functional.cross_entropy(model(block[:, :-1]).transpose(1, 2), block[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % save_interval == 0 and rank == 0:
            print(f"step {step}, epoch {order.epoch}, loss {loss.item():.3f}")
            os.makedirs(out_dir, exist_ok=True)
            torch.save({"step": step, **{name: thing.state_dict() for name, thing in stateful.items()}}, out_dir / f"step-{step:08d}.pth")
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    pretrain(sys.argv[2] if sys.argv[1:2] == ["--resume"] else None)
    dist.destroy_process_group()
