import argparse
import json
from pathlib import Path

import torch
import utils
from engine import evaluate, train_one_epoch
from torch import nn
from torch.utils import data


class Images(data.Dataset):
    def __init__(self, count, train):
        g = torch.Generator().manual_seed(int(train))
        self.data = torch.randint(256, (count, 3, 8, 8), generator=g, dtype=torch.uint8)
        self.targets, self.train = torch.randint(10, (count,), generator=g).tolist(), train

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image = self.data[index] / 255
        if self.train and torch.rand(1) < 0.5:
            image = image.flip(-1)
        return image, self.targets[index]


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch = nn.Conv2d(3, 16, 4, 4)
        self.pos = nn.Parameter(torch.empty(1, 4, 16))
        nn.init.trunc_normal_(self.pos, std=0.02)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.patch(x).flatten(2).transpose(1, 2) + self.pos
        branch = self.block(x)
        if self.training:
            branch = branch * x.new_empty(len(x), 1, 1).bernoulli_(0.9).div_(0.9)
        return self.head((x + branch).mean(1))


def main(args):
    utils.init_distributed_mode(args)
    torch.manual_seed(args.seed + args.rank)
    dataset_train, dataset_val = Images(5000, True), Images(501, False)
    sampler_train = data.DistributedSampler(dataset_train, args.world_size, args.rank, shuffle=True)
    batches = data.BatchSampler(sampler_train, args.batch_size, drop_last=True)
    loader_train = data.DataLoader(dataset_train, batch_sampler=batches, num_workers=2, pin_memory=True)
    loader_val = data.DataLoader(dataset_val, int(1.5 * args.batch_size), sampler=data.SequentialSampler(dataset_val))
    model = nn.parallel.DistributedDataParallel(ViT().cuda(), device_ids=[args.gpu])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    scaler = torch.amp.GradScaler()
    Path(args.output_dir).mkdir(exist_ok=True)
    for epoch in range(args.epochs):
        sampler = loader_train.sampler
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        stats = train_one_epoch(model, loader_train, optimizer, scaler, epoch) | evaluate(loader_val, model)
        if args.rank == 0:
            torch.save(model.module.state_dict(), Path(args.output_dir, "checkpoint.pth"))
            with Path(args.output_dir, "log.txt").open("a") as f:
                f.write(json.dumps(stats) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", default=32, type=int)
    parser.add_argument("--epochs", default=3, type=int)
    parser.add_argument("--seed", default=0, type=int)
    parser.add_argument("--output_dir", default="out")
    main(parser.parse_args())
