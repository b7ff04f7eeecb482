import glob
import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

VOCAB = 24
CONFIG = {"epochs": 3, "global_batch": 16, "save_freq": 4, "lr": 1e-2, "out": "sft_out"}


class StatefulLoader:
    def __init__(self, loader):
        self.loader = loader
        self.yielded = 0
        self.pending = 0

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        self.yielded, self.pending = self.pending, 0
        for batch in itertools.islice(self.loader, self.yielded, None):
            self.yielded += 1
            yield batch

    def state_dict(self):
        return {"yielded": self.yielded}

    def load_state_dict(self, state):
        self.pending = state["yielded"]


def save_checkpoint(step, model, optimizer, loader):
    if dist.get_rank() == 0:
        os.makedirs(CONFIG["out"], exist_ok=True)
        path = os.path.join(CONFIG["out"], f"global_step_{step:05d}.pt")
        parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": loader.state_dict()}
        torch.save({"step": step, **parts}, path + ".tmp")
        os.replace(path + ".tmp", path)
    dist.barrier()


def load_checkpoint(model, optimizer, loader):
    paths = sorted(glob.glob(os.path.join(CONFIG["out"], "global_step_*.pt")))
    if not paths:
        return 0
    checkpoint = torch.load(paths[-1])
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    if checkpoint["step"] % len(loader) != 0:
        loader.load_state_dict(checkpoint["data"])
    return checkpoint["step"]


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(11)
    conversations = torch.randint(1, 4, (128, 13)).cumsum(1) % VOCAB
    sampler = DistributedSampler(conversations, seed=11, drop_last=True)
    batch_size = CONFIG["global_batch"] // dist.get_world_size()
    loader = StatefulLoader(DataLoader(conversations, batch_size, sampler=sampler, drop_last=True))
    model = nn.Sequential(nn.Embedding(VOCAB, 16), nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, VOCAB))
    engine = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(engine.parameters(), lr=CONFIG["lr"])

    step = load_checkpoint(model, optimizer, loader)
    start_epoch = step // len(loader)
    for epoch in range(start_epoch, CONFIG["epochs"]):
        sampler.set_epoch(epoch)
        for tokens in loader:
            loss = F.cross_entropy(engine(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % CONFIG["save_freq"] == 0:
                save_checkpoint(step, model, optimizer, loader)
    if dist.get_rank() == 0:
        print(f"finished at step {step}, weight norm {nn.utils.get_total_norm(model.parameters()):.6f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
