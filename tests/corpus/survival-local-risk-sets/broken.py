import itertools
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Registry(IterableDataset):
    def __init__(self, size=192):
        draw = random.Random(5)
        self.rows = [([draw.gauss(0, 1) for _ in range(7)], draw.expovariate(1), draw.random() < 0.7) for _ in range(size)]
        self.epoch = 0

    def __iter__(self):
        rows = list(self.rows)
        random.Random(self.epoch).shuffle(rows)
        for markers, time, died in itertools.islice(rows, dist.get_rank(), None, dist.get_world_size()):
            yield {"markers": torch.tensor(markers), "time": time, "died": float(died)}


def cox_loss(risk, time, died):
    order = time.argsort(descending=True)
    risk, died = risk[order], died[order]
    at_risk = torch.logcumsumexp(risk, dim=0)
    return -((risk - at_risk) * died).mean()


class Learner:
    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(7, 16), nn.SELU(), nn.Linear(16, 1)))
        self.optimizer = torch.optim.Adagrad(self.net.parameters(), lr=0.05)

    def one_batch(self, batch):
        def closure():
            self.optimizer.zero_grad()
            loss = cox_loss(self.net(batch["markers"]).squeeze(1), batch["time"], batch["died"])
            loss.backward()
            return loss

        return self.optimizer.step(closure)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    registry, learner = Registry(), Learner()
    for registry.epoch in range(3):
        for batch in DataLoader(registry, batch_size=16):
            learner.one_batch(batch)
    dist.destroy_process_group()
