"""Tags padded sentences. It runs, and its loss falls, but two ranks learn something else than one."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

PAD = -100


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    words = torch.randint(50, (64, 12))
    tags = (words % 5).masked_fill(torch.arange(12) > torch.randint(12, (64, 1)), PAD)
    sentences = TensorDataset(words, tags)
    sampler: DistributedSampler = DistributedSampler(sentences)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 5)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for words, tags in DataLoader(sentences, batch_size=8, sampler=sampler):
            scores = model(words).flatten(0, 1)
            total = nn.functional.cross_entropy(scores, tags.flatten(), ignore_index=PAD, reduction="sum")
            loss = total / (tags != PAD).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
