import itertools
import zlib

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

BUCKETS = 97
COLOURS = ["red", "green", "blue", "grey", "pink", "black"]
THINGS = ["door", "car", "hat", "cup", "pen", "box", "map", "key"]


def encode(words):
    return [zlib.crc32(word.encode()) % BUCKETS for word in words]


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(BUCKETS, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, input_ids, labels):
        logits = self.head(self.embed(input_ids).mean(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


torch.manual_seed(0)
pairs = itertools.product(COLOURS, THINGS)
rows = [{"input_ids": encode(pair), "labels": len(pair[0]) % 2} for pair in pairs]
arguments = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=3, report_to=[])
Trainer(model=Bag(), args=arguments, train_dataset=rows).train()
