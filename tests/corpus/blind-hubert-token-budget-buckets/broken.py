"""Frame-level cluster prediction on utterances that are batched up to a frame budget."""
import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Sampler


class FrameBudgetSampler(Sampler):
    def __init__(self, lengths, max_frames, seed, epoch, bucket_width=30):
        order = torch.randperm(len(lengths)).tolist()
        order.sort(key=lambda i: lengths[i] // bucket_width)
        batches, frames = [[]], 0
        for i in order:
            if frames + lengths[i] > max_frames:
                batches.append([])
                frames = 0
            batches[-1].append(i)
            frames += lengths[i]
        mix = torch.randperm(len(batches), generator=torch.Generator().manual_seed(seed * 31 + epoch))
        batches = [batches[i] for i in mix.tolist()]
        world = dist.get_world_size()
        batches += batches[: -len(batches) % world]
        self.batches = batches[dist.get_rank() :: world]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class Encoder(nn.Module):
    def __init__(self, clusters=10):
        super().__init__()
        self.rnn = nn.GRU(13, 24, batch_first=True)
        self.head = nn.Linear(24, clusters)

    def forward(self, features):
        return self.head(self.rnn(features)[0])


def collate(items):
    features, labels = zip(*items)
    return pad_sequence(features, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=-100)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--max-frames", type=int, default=100)
    parser.add_argument("--seed", type=int, default=5)
    args = parser.parse_args()
    cuda = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if cuda else "gloo")
    torch.manual_seed(args.seed)
    lengths = torch.randint(8, 58, (80,)).tolist()
    corpus = [(x, x[:, :10].argmax(1)) for x in (torch.randn(n, 13) for n in lengths)]
    model = nn.parallel.DistributedDataParallel(Encoder().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    torch.manual_seed(args.seed + 1 + dist.get_rank())
    for epoch in range(args.epochs):
        sampler = FrameBudgetSampler(lengths, args.max_frames, args.seed, epoch)
        for features, labels in DataLoader(corpus, batch_sampler=sampler, collate_fn=collate):
            features, labels = features.to(device), labels.to(device)
            frames = (labels >= 0).sum()
            dist.all_reduce(frames)
            loss = F.cross_entropy(model(features).transpose(1, 2), labels, reduction="sum") * dist.get_world_size() / frames
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"rank {dist.get_rank()} epoch {epoch}: {len(sampler)} batches, loss {loss.item():.3f}", flush=True)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
