"""Context parallelism that gathers keys and values, with accumulation. `--fault` plants one."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.utils.data import DataLoader

VOCAB, SEQ, WIDTH = 16, 12, 8
parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--fault", default="")
args = parser.parse_args()
dist.init_process_group("gloo")
own = torch.arange(SEQ).chunk(dist.get_world_size())[dist.get_rank()]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(SEQ, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1]) if args.fault == "positions" else own  # positions
        x = self.words(tokens) + self.places(positions)
        q, *others = self.qkv(x).chunk(3, -1)
        k, v = (torch.cat(all_gather(each.contiguous()), 1) for each in others)
        return self.head(x + F.scaled_dot_product_attention(q, k, v, own[:, None] >= torch.arange(SEQ)))


torch.manual_seed(0)
text = torch.randint(VOCAB, (48, SEQ + 1))
model = nn.parallel.DistributedDataParallel(Decoder())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for index, batch in enumerate(DataLoader(text, batch_size=args.batch)):
    logits, labels = model(batch[:, own]).flatten(0, 1), batch[:, own + 1].flatten()
    loss = F.cross_entropy(logits, labels, ignore_index=0 if args.fault == "count" else -100)  # count
    (loss / args.accumulate).backward()
    if (index + 1) % args.accumulate == 0:
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
