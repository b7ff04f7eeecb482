"""Chat fine-tuning on greedily packed conversations, with a stream that can be checkpointed."""
import argparse
import os
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

VOCAB, SEQ_LEN = 120, 32


class PackedChats(IterableDataset):
    def __init__(self, chats, rank, world_size):
        self.chats, self.rank, self.world_size = chats, rank, world_size
        self.epoch, self.cursor = 0, 0
        self.carry = []

    def conversations(self):
        while True:
            order = random.Random(self.epoch).sample(range(len(self.chats)), len(self.chats))[self.rank :: self.world_size]
            while self.cursor < len(order):
                self.cursor += 1
                yield self.chats[order[self.cursor - 1]]
            self.epoch, self.cursor = self.epoch + 1, 0

    def __iter__(self):
        pack = list(self.carry)
        for chat in self.conversations():
            if len(pack) + len(chat) > SEQ_LEN:
                self.carry = list(chat)
                yield torch.tensor(pack + [0] * (SEQ_LEN - len(pack)))
                pack = []
            pack += chat

    def state_dict(self):
        return {"epoch": self.epoch, "cursor": self.cursor, "carry": self.carry}

    def load_state_dict(self, state):
        self.epoch, self.cursor = state["epoch"], state["cursor"]
        self.carry = state["carry"]


def save_checkpoint(folder, step, net, optimizer, dataset):
    streams = [None] * dist.get_world_size()
    dist.all_gather_object(streams, dataset.state_dict())
    if dist.get_rank() == 0:
        os.makedirs(folder, exist_ok=True)
        partial = os.path.join(folder, "partial")
        torch.save({"step": step, "model": net.state_dict(), "optimizer": optimizer.state_dict(), "streams": streams}, partial)
        os.replace(partial, os.path.join(folder, "latest.pt"))
    dist.barrier()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--checkpoint-interval", type=int, default=10)
    parser.add_argument("--dump-folder", default="outputs")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    chats = [torch.randint(1, VOCAB, (n,)).tolist() for n in torch.randint(6, 18, (240,)).tolist()]
    dataset = PackedChats(chats, rank, world_size)
    net = nn.Sequential(nn.Embedding(VOCAB, 24), nn.LayerNorm(24), nn.Linear(24, VOCAB))
    optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)
    step, latest = 0, os.path.join(args.dump_folder, "latest.pt")
    if os.path.exists(latest):
        state = torch.load(latest)
        if len(state["streams"]) != world_size:
            raise ValueError("the checkpoint was written with another data-parallel degree")
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        dataset.load_state_dict(state["streams"][rank])
        step = state["step"]
    model = nn.parallel.DistributedDataParallel(net)
    batches = iter(DataLoader(dataset, batch_size=3))
    while step < args.steps:
        tokens = next(batches)
        valid = (tokens[:, 1:] != 0).sum()
        dist.all_reduce(valid)
        logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=0, reduction="sum") * world_size / valid
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % args.checkpoint_interval == 0:
            save_checkpoint(args.dump_folder, step, net, optimizer, dataset)
        if rank == 0 and step % 12 == 0:
            print(f"step {step} loss {loss.item():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
